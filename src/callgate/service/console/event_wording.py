"""How one audit event reads in the log, where it stands apart from the other events of its call."""

from typing import NamedTuple

from callgate.gate.run_endings import Ending
from callgate.gate.states import Cause, State
from callgate.ledger.rows import EventRow
from callgate.service.console import wording
from callgate.service.console.call_history import is_answer

KINDS = {
    "call": "Moves of calls",
    "approval": "Approvals short of the last",
    "note": "Approvers' notes",
    "held": "Approved calls held back",
    "late": "Late results",
    "completion": "Outcomes from outside",
    "observed": "Observing rules",
    "run": "Runs",
    "alert": "Alerts",
    "breaker": "Breakers",
    "pause": "Pauses",
    "untrusted": "Untrusted text",
    "purge": "Purges",
}
OUTCOMES = {
    "Calls": {str(state): state.replace("_", " ") for state in State if state != State.PROPOSED},
    "Others": {
        "given": "approval given",
        "result": "result reported",
        "failure": "failure reported",
        "stopped": "run stopped",
        "ask": wording.would_have("ask"),
        "deny": wording.would_have("deny"),
        "raised": "alert raised",
        "blocked": "user blocked",
        "opened": "breaker opened",
        "paused": "paused",
        "unpaused": "unpaused",
    },
}
"""The choices of the filter, in groups."""

_ENDINGS: dict[str | None, str] = {
    Ending.PROVIDER_UNAVAILABLE: "The model's provider is unavailable",
    Ending.PROVIDER_REFUSED: "The model's provider refused the request",
    Ending.CONTEXT_OVERFLOW: "The conversation is too long for the model",
    Ending.HALTED: "The provider stopped the conversation",
    Ending.REPLY: "The model's reply was cut off or refused",
    Ending.INSTRUCTIONS: "The agent's instructions could not be made",
    Ending.BUDGET: "The run's budget was spent",
    Ending.QUOTA: "A token quota was spent",
    Ending.CANCELLED: "The run was cancelled",
    Ending.LEASE: "The run's process stopped",
    Ending.INTERRUPTED: "The run was interrupted",
}
_LABELS = {
    ("approval", "given"): ("approval given", "open"),
    ("completion", "result"): ("result reported", "done"),
    ("completion", "failure"): ("failure reported", "failed"),
    ("note", "added"): ("note", "not-run"),
    ("alert", "raised"): ("alert", "failed"),
    ("alert", "blocked"): ("user blocked", "failed"),
    ("breaker", "opened"): ("breaker opened", "failed"),
    ("breaker", "closed"): ("breaker closed", "done"),
    ("pause", "paused"): ("paused", "refused"),
    ("pause", "unpaused"): ("unpaused", "done"),
    ("untrusted", "marked"): ("untrusted text", "not-run"),
    ("untrusted", "cleared"): ("started afresh", "not-run"),
}
_ANSWERS: dict[str, str] = {
    State.REJECTED: "Rejected",
    State.REPLACED: "Changed",
    State.DONE: "Resolved",
    State.FAILED: "Resolved",
}
_OWN_ANSWERS: dict[str, str] = {State.REJECTED: "Declined or withdrawn"}


class Wording(NamedTuple):
    label: str
    tone: str
    lead: str | None
    """What stands before the recorded reason. Where there is a `by`, that name follows it."""
    by: str | None
    """The person who caused this very event."""


def describe(event: EventRow) -> Wording:
    return Wording(*_label(event), *_lead(event))


def searched_text(event: EventRow) -> str:
    """Return all that the log shows of an event, for a search to look in."""
    label, _, lead, by = describe(event)
    arguments = str(event.arguments or "")
    unescaped = arguments.replace('\\"', '"').replace("\\\\", "\\") if "\\" in arguments else None
    names = event.tenant, event.user_id, event.tool, event.rule, event.ip, event.kind, event.outcome
    ids = event.request_id, event.conversation, event.run_id, event.call_id
    return " ".join(str(each) for each in (label, lead, by, event.reason, arguments, unescaped, *names, *ids) if each)


def ending(cause: str | None) -> str:
    """Word why a run failed or stopped."""
    return _ENDINGS.get(cause, "The cause is not on record")


def _label(event: EventRow) -> tuple[str, str]:
    outcome = str(event.outcome).replace("_", " ")
    if event.kind == "held":
        return "held", "refused"
    if event.kind == "observed":
        return wording.would_have(event.outcome), "not-run"
    prefix = {"run": "run ", "late": "late: "}.get(event.kind, "")
    return _LABELS.get((event.kind, event.outcome), (prefix + outcome, wording.tone(event.outcome)))


def _lead(event: EventRow) -> tuple[str | None, str | None]:
    if is_answer(event):
        verbs = _ANSWERS | _OWN_ANSWERS if event.approver == event.user_id else _ANSWERS
        return f"{verbs.get(event.outcome, 'Approved')} by", event.approver
    if event.kind == "note":
        return "Noted by", event.approver
    if (event.kind, event.outcome) == ("untrusted", "cleared"):
        return "Cleared by", event.approver
    if event.kind == "completion":
        return ("Reported by", event.approver) if event.approver else ("Reported by the outside system", None)
    if event.cause == Cause.OVERDUE:
        return "Overdue", None
    if event.kind == "pause":
        return (
            f"{str(event.outcome).capitalize()}{' for all tenants' * (event.rule == 'all tenants')} by",
            event.approver,
        )
    if event.kind == "held":
        return "Approved, but can't run yet", None
    if event.kind == "run" and event.cause and not event.reason:  # A purge erases the reason.
        return ending(event.cause), None
    is_decision = event.kind == "call" and event.outcome in (State.DENIED, State.WAITING)
    if event.rule and is_decision and event.cause in (Cause.RULE, Cause.LIMIT):
        return f"{str(event.cause).capitalize()} “{event.rule}”", None
    return (f"“{event.rule}”" if event.kind == "observed" else None), None
