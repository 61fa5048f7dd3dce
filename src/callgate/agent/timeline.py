"""Making a run's events from its audit log, its replies and its calls. Nothing here does I/O.

Every stream and every follower gets its events here, so an id means the same wherever it was made.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from callgate import events
from callgate.agent.cursor import Cursor, checksum_of
from callgate.agent.live import Draft
from callgate.events import Event
from callgate.gate.states import UNDER_WAY, Cause, State
from callgate.gate.views import call_view, in_order
from callgate.ledger.rows import CallRow

_INTRODUCTION, _DECISION, _OUTCOME, _REPLACEMENT = 1, 2, 3, 4
"""The parts of one audit event."""
_RECENT_REPORTS = 24
"""An id names this many live reports, which is more than one call's stored report can lag behind."""
_AFTER_RUNNING = (State.DEFERRED, State.DONE, State.FAILED, State.NO_EFFECT, State.UNKNOWN)
_OUTCOMES: dict[str, Callable[..., Event]] = {State.WAITING: events.CallWaiting, State.DEFERRED: events.CallDeferred}


class Move(NamedTuple):
    """The columns of an audit event that say how a call moved."""

    position: int
    call_id: str
    outcome: str
    cause: str | None
    rule: str | None
    reason: str | None


class Changes(NamedTuple):
    """What the ledger has gained, from one snapshot."""

    steps: int
    moves: Sequence[Move]
    texts: Mapping[int, str]
    """The text of each new reply, by its step."""
    calls: Sequence[CallRow]
    """At least those that are new, have moved or are under way."""


class Timeline:
    """Gives one reader each event after its cursor once. With `introduces`, earlier calls are proposed again."""

    def __init__(self, run_id: str, cursor: Cursor, *, introduces: bool = False) -> None:
        self.cursor = cursor
        self.under_way: dict[str, CallRow] = {}
        self.run_id = run_id
        self._introduces, self._proposed = introduces, set[str]()
        self._draft: Draft | None = None
        self._pieces = self._characters = 0
        """How much of the draft has been read."""
        self._is_on_draft = False
        """Whether the reader's text is all that has been read of the draft."""
        self._live_reports: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)

    def stored(self, changes: Changes, drafts: dict[int, Draft], reports: list[CallRow]) -> Iterator[Event]:
        """Yield what the ledger has gained. Take the drafts and the reports that come before some of that."""
        calls = {call.id: call for call in changes.calls}
        by_step = defaultdict[int, list[CallRow]](list)
        for call in in_order(changes.calls):
            by_step[call.step] += [] if call.replaces else [call]

        def replies_up_to(last: int) -> Iterator[Event]:
            for step in range(self.cursor.steps + 1, last + 1):
                yield from self._reply(changes.texts.get(step, ""), by_step[step], drafts.pop(step, None))

        for move in changes.moves:
            call = calls[move.call_id]
            yield from replies_up_to(call.step)
            if move.outcome in _AFTER_RUNNING and reports:
                for report in (each for each in reports if each.id == call.id):
                    yield from self.live_report(report)
                reports[:] = [each for each in reports if each.id != call.id]
            yield from self._move(move, call, changes.calls)
        yield from replies_up_to(changes.steps)
        self.under_way = {call.id: call for call in changes.calls if call.state in UNDER_WAY}

    def drafted(self, draft: Draft) -> Iterator[Event]:
        """Yield the new text of the reply that is being written."""
        if draft is not self._draft:
            self._draft, self._pieces, self._characters, self._is_on_draft = draft, 0, 0, False
        for piece in draft.pieces[self._pieces :]:
            self._pieces, self._characters = self._pieces + 1, self._characters + len(piece)
            if self._is_on_draft:
                checksum = checksum_of(piece, self.cursor.checksum)
                self.cursor = self.cursor._replace(characters=self._characters, checksum=checksum)
                yield events.Text(piece, self._id, draft.step, replaces=False)
            elif self._characters >= self.cursor.characters:  # Only now can it be compared with the reader's text.
                self._is_on_draft, text = True, "".join(draft.pieces[: self._pieces])
                yield from self._text(text, self.cursor._replace(characters=len(text), checksum=checksum_of(text)))

    def without_draft(self) -> Iterator[Event]:
        """Take back the text of a reply that was never stored."""
        return self._text("", self.cursor._replace(characters=0, checksum=0))

    def live_report(self, call: CallRow) -> Iterator[Event]:
        had, report = self.cursor.reports, (call.position, checksum_of(call.progress or ""))
        self._live_reports[call.id].add(report)
        if report not in dict(had).items():
            older, recent = had[:-_RECENT_REPORTS], (*had[-_RECENT_REPORTS:], report)
            positions = {position for position, _ in recent}
            last_of_others = {position: checksum for position, checksum in older if position not in positions}
            yield self._report(call, (*last_of_others.items(), *recent))

    def stored_reports(self) -> Iterator[Event]:
        """Yield the new reports. The ledger lags behind live ones, and must not take the reader back to an earlier."""
        for call in self.under_way.values():
            had, report = self.cursor.reports, (call.position, checksum_of(call.progress or ""))
            if call.progress and report not in had and report not in self._live_reports.get(call.id, ()):
                yield self._report(call, (*(each for each in had if each[0] != call.position), report))

    @property
    def _id(self) -> str:
        return self.cursor.id_in(self.run_id)

    def _reply(self, text: str, calls: Sequence[CallRow], draft: Draft | None) -> Iterator[Event]:
        def after(part: int) -> Cursor:
            is_whole = part > len(calls)
            steps, reply_part = self.cursor.steps + is_whole, 0 if is_whole else part
            return self.cursor._replace(steps=steps, reply_part=reply_part, characters=0, checksum=0)

        if self.cursor.reply_part == 0:
            yield from self.drafted(draft) if draft else ()
            # A provider refuses blank parts in a history, so a stored reply may lack some blanks that were streamed.
            if draft and self._is_on_draft and "".join("".join(draft.pieces).split()) == "".join(text.split()):
                self.cursor = after(1)
            else:
                yield from self._text(text, after(1))
        for part, call in enumerate(calls, 2):
            if part > self.cursor.reply_part:
                self.cursor = after(part)
                yield self._proposal(call)

    def _text(self, text: str, cursor: Cursor) -> Iterator[Event]:
        """Bring the reader's text of the next reply to `text`, and move on to `cursor`."""
        had, self.cursor = self.cursor, cursor
        goes_on = len(text) >= had.characters and checksum_of(text[: had.characters]) == had.checksum
        if not goes_on:
            yield events.Text(text, self._id, had.steps + 1, replaces=True)
        elif rest := text[had.characters :]:
            yield events.Text(rest, self._id, had.steps + 1, replaces=False)

    def _move(self, move: Move, now: CallRow, calls: Sequence[CallRow]) -> Iterator[Event]:
        def takes(part: int) -> bool:
            is_new = (move.position, part) > (self.cursor.position, self.cursor.part)
            if is_new:
                self.cursor = self.cursor._replace(position=move.position, part=part)
            return is_new

        is_read_again = move.outcome == State.RUNNING and (move.cause or move.rule) == Cause.LEASE
        if move.outcome == State.APPROVED or is_read_again:
            return
        if move.outcome not in UNDER_WAY:
            self._live_reports.pop(now.id, None)
            self.cursor = self.cursor._replace(reports=tuple(r for r in self.cursor.reports if r[0] != now.position))
        call = call_view(_as_it_was(now, move))
        if self._introduces and now.id not in self._proposed and takes(_INTRODUCTION):
            yield self._proposal(now)
        if move.outcome not in _AFTER_RUNNING and takes(_DECISION):
            yield events.CallDecided(call, self._id)
        if move.outcome != State.RUNNING and takes(_OUTCOME):
            yield _OUTCOMES.get(move.outcome, events.CallFinished)(call, self._id)
        if move.outcome == State.REPLACED and takes(_REPLACEMENT):
            yield self._proposal(next(each for each in calls if each.replaces == now.id))

    def _proposal(self, call: CallRow) -> Event:
        self._proposed.add(call.id)
        proposed = _as_it_was(call, Move(0, call.id, State.PROPOSED.value, None, None, None))
        return events.CallProposed(replace(call_view(proposed), output=""), self._id)

    def _report(self, call: CallRow, reports: tuple[tuple[int, int], ...]) -> Event:
        self.cursor = self.cursor._replace(reports=reports)
        return events.CallProgress(call_view(call), self._id)


def _as_it_was(call: CallRow, move: Move) -> CallRow:
    """Return a call as a move left it, without what has become of it since."""
    if call.state == move.outcome:
        return replace(call, progress=None) if call.state == State.RUNNING else call
    was = replace(call, state=move.outcome, cause=move.cause, rule=move.rule, reason=move.reason)
    was.result = was.output = was.files = was.progress = was.repeats = None
    if move.outcome not in _AFTER_RUNNING:
        was.seconds = was.reference = None
    if move.outcome in (State.PROPOSED, State.WAITING):
        was.approvals = was.approver = None
    return was
