"""Reading a run's events from the ledger as they come, in any process."""

import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import NamedTuple, Protocol

from callgate.agent.cursor import Cursor, exact_id, not_an_id, placed
from callgate.agent.live import Inbox, hub_of
from callgate.agent.polling import IS_UNDER_WAY, Version, version_of
from callgate.agent.timeline import Changes, Move, Timeline
from callgate.errors import Conflict, LedgerError
from callgate.events import Event
from callgate.gate import history
from callgate.gate.runtime import Runtime
from callgate.gate.states import UNDER_WAY, Door
from callgate.gate.views import Run, run_view
from callgate.ledger import Transaction, queries
from callgate.ledger.rows import CallRow, MessageRow, RunRow
from callgate.ledger.sql import Statement, select

_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 1 / 16, 1 / 2
_DUE_SECONDS = 5.0
"""For how long a follower waits for some process to take up a run that is due."""
_CLAIMS = ("started", "resumed")
_MOVES = "FROM callgate_events WHERE run_id = ? AND position >= ? AND kind = 'call'"
_HAS_ENDED = "(SELECT due_at IS NULL FROM callgate_runs WHERE id = ?)"


class Masking(Protocol):
    """Keeps secrets out of a follower's text."""

    allows_drafts: bool
    scrub: Callable[[str], str]

    def read(self, tx: Transaction, run: RunRow) -> None:
        """Learn the secrets as they are in this snapshot."""


class _Snapshot(NamedTuple):
    run: RunRow
    version: Version
    changes: Changes
    all_calls: list[CallRow] | None
    """It is read only if there is nothing more to wait for."""


class Follower:
    """One reader of a run. Each read of the ledger takes only what the run has gained since the last."""

    def __init__(self, runtime: Runtime, inbox: Inbox, timeline: Timeline, masking: Masking | None = None) -> None:
        self._ledger, self._inbox, self._timeline, self._masking = runtime.ledger, inbox, timeline, masking
        self._latest: _Snapshot | None = None
        self._reports: list[CallRow] = []
        self._due_since: float | None = None
        self._poll_seconds = _SHORTEST_POLL_SECONDS
        self._poll_at = 0.0

    @property
    def ended(self) -> Run | None:
        """Return the run, if the latest read found that nobody will go on with it just now."""
        latest = self._latest
        return run_view(latest.run, latest.all_calls) if latest and latest.all_calls is not None else None

    async def new_events(self) -> list[Event]:
        if not self._inbox.is_behind:
            return list(self._events(None))
        self._inbox.is_behind = False
        self._latest = snapshot = await self._ledger.read(self._read)
        self._due_since = (self._due_since or time.monotonic()) if snapshot.version.is_due else None
        self._poll_in(_SHORTEST_POLL_SECONDS * 2 if self._due_since else _SHORTEST_POLL_SECONDS)
        return list(self._events(snapshot))

    async def wait(self) -> None:
        """Wait for news from this process, or for a poll that looks for that of others."""
        inbox, timeline = self._inbox, self._timeline
        await inbox.wait(self._poll_at - time.monotonic())
        if self._latest and time.monotonic() >= self._poll_at and not inbox.is_behind:
            version = await version_of(self._ledger, timeline.run_id, has_calls_under_way=bool(timeline.under_way))
            if version != self._latest.version or self._due_since:
                inbox.is_behind = True
            self._poll_in(min(2 * self._poll_seconds, _LONGEST_POLL_SECONDS))

    def last_events(self, run: Run) -> list[Event]:
        """Return the run as an event, after one that takes back any text which the run has ended without."""
        row = self._latest and self._latest.run
        taken_back = list(self._timeline.without_draft()) if row and row.owner is None else []
        return [*taken_back, placed(run, self._timeline.cursor, row.events if row else 0)]

    def _poll_in(self, seconds: float) -> None:
        # At a multiple of the interval, so that followers ask together.
        self._poll_seconds, self._poll_at = seconds, (time.monotonic() // seconds + 1) * seconds

    def _read(self, tx: Transaction) -> _Snapshot:
        run_id, cursor = self._timeline.run_id, self._timeline.cursor
        since, steps = [run_id, self._latest.run.events if self._latest else cursor.position], [run_id, cursor.steps]
        has_waited = self._due_since is not None and time.monotonic() > self._due_since + _DUE_SECONDS
        wanted = f"step > ? OR {IS_UNDER_WAY} OR id IN (SELECT call_id {_MOVES}) OR {_HAS_ENDED}"
        wanted_values = [run_id, -1 if has_waited else cursor.steps, *since, run_id]
        found, clock, moves, replies, call_rows = tx.send(
            Statement(select(RunRow, "WHERE id = ?"), [run_id]),
            Statement(f"SELECT {tx.clock}"),
            Statement(f"SELECT position, call_id, outcome, cause, rule, reason {_MOVES} ORDER BY position", since),
            Statement(select(MessageRow, "WHERE run_id = ? AND role = 'assistant' AND step > ?"), steps),
            Statement(select(CallRow, f"WHERE run_id = ? AND ({wanted}) ORDER BY position"), wanted_values),
        )
        run, calls = RunRow(*found.rows[0]), [CallRow(*row) for row in call_rows.rows]
        texts = self._texts(tx, run, [MessageRow(*row) for row in replies.rows])
        is_due = run.due_at is not None and run.due_at <= clock.rows[0][0]
        reports = {call.id: call.progress for call in calls if call.progress and call.state in UNDER_WAY}
        return _Snapshot(
            run=run,
            version=Version(run.events, run.steps, is_due, reports),
            changes=Changes(run.steps, [Move(*row) for row in moves.rows], texts, calls),
            all_calls=calls if run.due_at is None or (is_due and has_waited) else None,
        )

    def _texts(self, tx: Transaction, run: RunRow, replies: list[MessageRow]) -> dict[int, str]:
        texts = {reply.step or 0: history.said_in(reply) for reply in replies}
        if run.text and run.steps > self._timeline.cursor.steps and not texts.get(run.steps, "").endswith(run.text):
            texts[run.steps] = run.text  # A history keeps no refusal and no blank part, and the run's text does.
        if self._masking is None:
            return texts
        if self._latest is None or run.calls != self._latest.run.calls:
            self._masking.read(tx, run)
        return {step: self._masking.scrub(text) for step, text in texts.items()}

    def _events(self, snapshot: _Snapshot | None) -> Iterator[Event]:
        inbox, timeline, reports = self._inbox, self._timeline, self._reports
        reports += [inbox.reports.popleft() for _ in range(len(inbox.reports))]
        drafts = inbox.drafts if self._masking is None or self._masking.allows_drafts else {}
        if snapshot:
            yield from timeline.stored(snapshot.changes, drafts, reports)
        for call in reports:
            yield from timeline.live_report(call) if call.id in timeline.under_way else ()
        reports[:] = [call for call in reports if call.id not in timeline.under_way and inbox.is_behind]
        if snapshot:
            yield from timeline.stored_reports()
        if (draft := drafts.get(timeline.cursor.steps + 1)) and not inbox.is_behind:
            yield from timeline.drafted(draft)


async def follow(
    runtime: Runtime, run_id: str, after: str | None, masking: Masking | None = None
) -> AsyncGenerator[Event, None]:
    run, cursor = await runtime.ledger.read(lambda tx: find_place(tx, run_id, after))
    with hub_of(runtime).inbox(run.id) as inbox:
        follower = Follower(runtime, inbox, Timeline(run.id, cursor), masking)
        while True:
            for event in await follower.new_events():
                yield event
            if ended := follower.ended:
                break
            await follower.wait()
            if runtime.is_closed:
                raise LedgerError(f"This gate was closed while run {run.id} was followed. Go on with a new one.")
    for event in follower.last_events(ended):
        yield event


def find_place(tx: Transaction, run_id: str, after: str | None) -> tuple[RunRow, Cursor]:
    """Return a run and the place in it that `after` names, or raise why it can't be followed from there."""
    run = queries.run(tx, run_id)
    if run.door != Door.AGENT:
        raise Conflict(f"Run {run.id!r} is not an agent's, so it has no events to follow. Read it with get_run.")
    if after is None or after == "":
        return run, Cursor()
    if (after := exact_id(after)) == run.id:
        return run, _last_pause(tx, run)
    cursor = Cursor.read(after, run.id)
    if cursor.position > run.events or cursor.steps > run.steps:
        raise not_an_id(after, run.id)
    return run, cursor


def start_of_work(tx: Transaction, run: RunRow) -> Cursor:
    """Return the place at which `run`, as its row has it, was last claimed. The answers that led to that come after."""
    claims_and_releases = _claims_and_releases(tx, run)
    while claims_and_releases and claims_and_releases[-1][1] not in _CLAIMS:
        claims_and_releases.pop()
    if len(claims_and_releases) < 2:
        return Cursor()
    (before, outcome, _), (claim, _, claimed_at) = claims_and_releases[-2:]
    replies = "SELECT max(step) FROM callgate_messages WHERE run_id = ? AND role = 'assistant' AND created_at < ?"
    return Cursor(claim if outcome in _CLAIMS else before, steps=tx.value(replies, run.id, claimed_at) or 0)


def _last_pause(tx: Transaction, run: RunRow) -> Cursor:
    """Return the place for a reader who names only the run: the last pause from which it has gone on or is about to."""
    found = _claims_and_releases(tx, run)
    was_resumed = any(outcome == "resumed" for _, outcome, _ in found)
    if found and found[-1][1] not in _CLAIMS and (run.due_at is not None or not was_resumed):
        return Cursor(found[-1][0], steps=run.steps)
    return start_of_work(tx, run)


def _claims_and_releases(tx: Transaction, run: RunRow) -> list[tuple[int, str, float]]:
    sql = "SELECT position, outcome, time FROM callgate_events WHERE run_id = ? AND position < ? AND kind = 'run'"
    return tx.tuples(f"{sql} ORDER BY position", run.id, run.events)
