"""Reading a run's events from the ledger as they come, in any process."""

import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import NamedTuple, Protocol

from callgate.agent.cursor import Cursor, exact_id, not_an_id, placed
from callgate.agent.live import Inbox, hub_of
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

_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.05, 0.5
_DUE_SECONDS = 5.0
"""For how long a follower waits for some process to take up a run that is due."""
_CLAIMS = ("started", "resumed")
_UNDER_WAY = f"state IN {tuple(map(str, UNDER_WAY))}"
_MOVES = "FROM callgate_events WHERE run_id = ? AND position >= ? AND kind = 'call'"


class Masking(Protocol):
    """Keeps secrets out of a follower's text."""

    allows_drafts: bool
    scrub: Callable[[str], str]

    def read(self, tx: Transaction, run: RunRow) -> None:
        """Learn the secrets as they are in this snapshot."""


class _Snapshot(NamedTuple):
    run: RunRow
    is_due: bool
    changes: Changes | None
    reports: list[tuple[str, str]]
    all_calls: list[CallRow] | None
    """It is read only if there is nothing more to wait for."""


class Follower:
    """One reader of a run. It reads the run's row at each poll, and more only when that has changed."""

    def __init__(self, runtime: Runtime, inbox: Inbox, run: RunRow, timeline: Timeline, masking: Masking | None = None):
        self.ended: Run | None = None
        """The run, if the latest read found that nobody will go on with it just now."""
        self._runtime, self._inbox, self._timeline, self._masking = runtime, inbox, timeline, masking
        self._run, self._has_read = run, False
        self._reports: list[CallRow] = []
        self._due_since: float | None = None
        self._poll_seconds, self._poll_at = _SHORTEST_POLL_SECONDS, 0.0

    async def new_events(self) -> list[Event]:
        snapshot = None
        if self._inbox.is_behind or time.monotonic() >= self._poll_at:
            self._inbox.is_behind = False
            self._poll_seconds = min(1.5 * self._poll_seconds, _LONGEST_POLL_SECONDS)
            self._poll_at = time.monotonic() + self._poll_seconds
            snapshot = await self._runtime.ledger.read(self._read)
            self._note(snapshot)
        return list(self._events(snapshot))

    async def wait(self) -> None:
        await self._inbox.wait(self._poll_at - time.monotonic())

    def last_events(self, run: Run) -> list[Event]:
        """Return the run as an event, after one that takes back any text which the run has ended without."""
        taken_back = list(self._timeline.without_draft()) if self._run.owner is None and self.ended else []
        return [*taken_back, placed(run, self._timeline.cursor, self._run.events)]

    def _read(self, tx: Transaction) -> _Snapshot:
        run_id, timeline = self._run.id, self._timeline
        progress = f"SELECT id, progress FROM callgate_calls WHERE run_id = ? AND progress IS NOT NULL AND {_UNDER_WAY}"
        statements = [Statement(select(RunRow, "WHERE id = ?"), [run_id]), Statement(f"SELECT {tx.clock}")]
        found, clock, *reports = tx.send(*statements, *[Statement(progress, [run_id])] * bool(timeline.under_way))
        run, changes = RunRow(*found.rows[0]), None
        if not self._has_read or (run.events, run.steps) != (self._run.events, self._run.steps):
            changes = self._read_changes(tx, run)
            under_way = [(call.id, call.progress) for call in changes.calls if call.progress]
        else:
            under_way = reports[0].rows if reports else []
        is_due = run.due_at is not None and run.due_at <= clock.rows[0][0]
        is_left = is_due and self._due_since is not None and time.monotonic() > self._due_since + _DUE_SECONDS
        all_calls = queries.calls_of(tx, run_id) if run.due_at is None or is_left else None
        return _Snapshot(run, is_due, changes, under_way, all_calls)

    def _read_changes(self, tx: Transaction, run: RunRow) -> Changes:
        cursor = self._timeline.cursor
        since = [run.id, self._run.events if self._has_read else cursor.position]
        wanted = f"step > ? OR {_UNDER_WAY} OR id IN (SELECT call_id {_MOVES})"
        moves, replies, calls = tx.send(
            Statement(f"SELECT position, call_id, outcome, cause, rule, reason {_MOVES} ORDER BY position", since),
            Statement(
                select(MessageRow, "WHERE run_id = ? AND role = 'assistant' AND step > ?"), [run.id, cursor.steps]
            ),
            Statement(select(CallRow, f"WHERE run_id = ? AND ({wanted})"), [run.id, cursor.steps, *since]),
        )
        texts = {reply.step or 0: history.said_in(reply) for reply in (MessageRow(*row) for row in replies.rows)}
        if run.text and not texts.get(run.steps, "").endswith(run.text):
            texts[run.steps] = run.text  # A history keeps no refusal and no blank part, and the run's text does.
        if self._masking:
            self._masking.read(tx, run)
            texts = {step: self._masking.scrub(text) for step, text in texts.items() if step > cursor.steps}
        return Changes(run.steps, [Move(*row) for row in moves.rows], texts, [CallRow(*row) for row in calls.rows])

    def _note(self, snapshot: _Snapshot) -> None:
        self._run, self._has_read = snapshot.run, True
        self._due_since = (self._due_since or time.monotonic()) if snapshot.is_due else None
        self.ended = None if snapshot.all_calls is None else run_view(snapshot.run, snapshot.all_calls)
        if snapshot.changes:
            self._poll_seconds, self._poll_at = _SHORTEST_POLL_SECONDS, time.monotonic() + _SHORTEST_POLL_SECONDS

    def _events(self, snapshot: _Snapshot | None) -> Iterator[Event]:
        inbox, timeline, reports = self._inbox, self._timeline, self._reports
        reports += [inbox.reports.popleft() for _ in range(len(inbox.reports))]
        drafts = inbox.drafts if self._masking is None or self._masking.allows_drafts else {}
        if snapshot and snapshot.changes:
            yield from timeline.stored(snapshot.changes, drafts, reports)
        for call in reports:
            yield from timeline.live_report(call) if call.id in timeline.under_way else ()
        reports[:] = [call for call in reports if call.id not in timeline.under_way and inbox.is_behind]
        for call_id, progress in snapshot.reports if snapshot else ():
            yield from timeline.stored_report(call_id, progress)
        if (draft := drafts.get(timeline.cursor.steps + 1)) and not inbox.is_behind:
            yield from timeline.drafted(draft)


async def follow(
    runtime: Runtime, run_id: str, after: str | None, masking: Masking | None = None
) -> AsyncGenerator[Event, None]:
    run, cursor = await runtime.ledger.read(lambda tx: find_place(tx, run_id, after))
    with hub_of(runtime).inbox(run.id) as inbox:
        follower = Follower(runtime, inbox, run, Timeline(run.id, cursor), masking)
        while True:
            for event in await follower.new_events():
                yield event
            if follower.ended:
                break
            await follower.wait()
            if runtime.is_closed:
                raise LedgerError(f"This gate was closed while run {run.id} was followed. Go on with a new one.")
    for event in follower.last_events(follower.ended):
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
