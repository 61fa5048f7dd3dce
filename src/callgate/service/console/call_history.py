"""What happened to one call, in sentences drawn from its audit events. Nothing here does I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from callgate.gate.states import Cause, State, cause_of
from callgate.gate.transitions import EXPIRY_REASONS
from callgate.ledger.rows import CallRow, EventRow
from callgate.policy.asks import read_asks
from callgate.service.console import wording

_MOVES: dict[tuple[str, str | None], str] = {
    (State.WAITING, Cause.CHANGED): "Asked again, because it changed after it was approved.",
    (State.RUNNING, None): "Started.",
    (State.RUNNING, Cause.LEASE): "Started again.",
    (State.RUNNING, Cause.IDEMPOTENT): "Started again.",
    (State.DEFERRED, None): "Handed over to an outside system.",
    (State.DONE, None): "Succeeded.",
    (State.DONE, Cause.VERIFY): "Took effect, as the tool's own check found.",
    (State.DONE, Cause.LATE_SUCCESS): "Succeeded late, after it was recorded as not having happened.",
    (State.FAILED, None): "Failed.",
    (State.FAILED, Cause.OVERDUE): "Failed, because it was overdue.",
    (State.NO_EFFECT, None): "Had no effect.",
    (State.UNKNOWN, None): "Its outcome became unknown.",
    (State.UNKNOWN, Cause.OVERDUE): "Its outcome became unknown, because it was overdue.",
    (State.INVALID, None): "Refused as invalid.",
    (State.DENIED, None): "Denied.",
    (State.DENIED, Cause.FACTS): "Denied when its facts were fetched.",
    (State.REPEAT, None): "Not run, because it repeats another call.",
    (State.REPEAT, Cause.KEY): "Not run, because another call has its business key.",
    (State.SKIPPED, None): "Skipped, so it did not run.",
    (State.SKIPPED, Cause.CANCELLED): "Cancelled before it ran.",
    (State.SKIPPED, Cause.PAUSED): "Skipped, because its tool was paused.",
}
"""The sentence for a move to a state, by its cause. None stands for any other cause."""
_LATE: dict[str, str] = {
    State.DONE: "The tool returned late, with success.",
    State.FAILED: "The tool returned late, with a failure.",
    State.NO_EFFECT: "The tool returned late, and had no effect.",
    State.DEFERRED: "The tool returned late, and had handed its work over.",
}
_NO_NEWS = ("The user withdrew it.", "The run was cancelled.", *EXPIRY_REASONS.values())
"""Recorded reasons that say no more than the sentence before them."""
_ANSWERS = (State.APPROVED, State.REJECTED, State.REPLACED)


@dataclass(frozen=True, slots=True)
class Entry:
    """One event, as it reads on a page."""

    event: EventRow
    text: str
    """A sentence. Where there is a `by`, it goes on from that name."""
    detail: str | None = None
    """The recorded reason or note."""
    by: str | None = None
    """The person who caused this very event."""
    tone: str = "not-run"
    is_viewers: bool = False
    """Whether `by` is the person who reads the page."""

    @property
    def is_move(self) -> bool:
        return self.event.kind == "call"

    @property
    def is_answer(self) -> bool:
        return is_answer(self.event)


def history(call: CallRow, events: Sequence[EventRow], *, for_approvers: bool = True) -> list[Entry]:
    """Word a call's events, which are given oldest first. The events of other calls are passed over.

    Without `for_approvers` this is for the user who caused the call. It then names no rule and no other person, and
    leaves out why the call asked, the approvers' notes, alerts and what observing rules would have done.
    """
    entries, states = [], [str(State.PROPOSED)]
    for event in (event for event in events if event.call_id == call.id):
        if is_answer(event):
            entries.append(_answer(call, event, for_approvers))
        elif event.kind == "call":
            entries.append(_move(event, states, for_approvers))
        elif entry := _other(event, for_approvers):
            entries.append(entry)
        states += [event.outcome] * (event.kind == "call")
    return [replace(entry, detail=None) if entry.detail in _NO_NEWS else entry for entry in entries]


def is_answer(event: EventRow) -> bool:
    """Tell whether the event's `approver` caused it. The later events of an approved call carry that name too."""
    if event.kind != "call":
        return event.kind == "approval"
    is_resolved = event.outcome in (State.DONE, State.FAILED) and cause_of(event) == Cause.RESOLVED
    return bool(event.approver) and (event.outcome in _ANSWERS or is_resolved)


def _answer(call: CallRow, event: EventRow, for_approvers: bool) -> Entry:
    is_own, detail, tone = event.approver == event.user_id, event.reason, wording.tone(event.outcome)
    confirms = is_own and any(ask.confirm for ask in read_asks(call.asks))
    if event.outcome == State.REJECTED:
        text = "declined it." if confirms else "withdrew it." if is_own else "rejected it."
    elif event.outcome in (State.DONE, State.FAILED):
        text = "recorded that it took effect." if event.outcome == State.DONE else "recorded that it did not happen."
        detail = (detail or "").partition(". ")[2] or None  # The recorded reason begins with the same finding.
    else:
        text, tone = "confirmed it." if confirms else "approved it.", "open"
        if event.outcome == State.REPLACED:
            text = "changed its arguments, so a new call took its place."
        detail = detail if for_approvers or is_own else None
    if for_approvers or is_own:
        return Entry(event, text, detail, event.approver, tone)
    return Entry(event, f"An approver {text}", detail, None, tone)


def _move(event: EventRow, earlier: Sequence[str], for_approvers: bool) -> Entry:
    """Word a move that no person made. `earlier` holds the states that the call has been in."""
    state, cause, detail = event.outcome, cause_of(event), event.reason
    rule = f"“{event.rule}”" if event.rule and for_approvers else None
    text = _MOVES.get((state, cause)) or _MOVES.get((state, None)) or f"Became {state}."
    if state == State.WAITING:
        detail = detail if for_approvers else None
        if cause != Cause.CHANGED:
            asked = "Asked again" if State.WAITING in earlier else "Asked for approval"
            text = f"{asked}, under {rule}." if rule else f"{asked}."
    elif state == State.EXPIRED:
        was_approved = earlier[-1] == State.APPROVED
        text = "Expired after it was approved, and never ran." if was_approved else "Expired before it was approved."
    elif state == State.DENIED and event.cause in (Cause.RULE, Cause.LIMIT):
        text = f"Denied by the {event.cause} {rule}." if rule else f"Denied by a {event.cause}."
    elif state == State.DENIED and event.cause is None and rule:  # Ledger format 1 doesn't tell rules from limits.
        text = f"Denied by {rule}."
    elif cause == Cause.COMPLETION:  # The event of the completion has said as much.
        detail = None
    elif state == State.RUNNING and earlier[-1] == State.PROPOSED and rule:
        text = f"Started without asking, under {rule}."
    return Entry(event, text, detail, tone=wording.tone(state))


def _other(event: EventRow, for_approvers: bool) -> Entry | None:
    """Word an event that left the call in its state."""
    if event.kind == "held":
        return Entry(event, "Held: it is approved, but could not run yet.", event.reason, tone="refused")
    if event.kind == "late":
        text = _LATE.get(event.outcome, "The tool returned late.")
        return Entry(event, text, event.reason, tone=wording.tone(event.outcome))
    if event.kind == "completion":
        text, tone = (
            ("reported its result.", "done") if event.outcome == "result" else ("reported its failure.", "failed")
        )
        by = event.approver if for_approvers else None
        return Entry(event, text if by else f"The outside system {text}", by=by, tone=tone)
    if not for_approvers:
        return None
    if event.kind == "note":
        return Entry(event, "added a note for the record.", event.reason, event.approver)
    if event.kind == "observed":
        return Entry(event, f"“{event.rule}” {wording.would_have(event.outcome)}, but only observes.", event.reason)
    if event.kind == "alert":
        text = "Raised an alert, and its user was blocked." if event.outcome == "blocked" else "Raised an alert."
        return Entry(event, text, event.reason, tone="failed")
    if event.kind == "breaker":
        return Entry(event, f"The tool's circuit breaker {event.outcome}.", event.reason)
    return Entry(event, f"Recorded: {event.kind} {event.outcome}.", event.reason)
