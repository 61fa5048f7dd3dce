"""What the model is told about a call in each state."""

from collections.abc import Sequence

from callgate.gate.states import Cause, State, is_error
from callgate.jsontext import loads
from callgate.ledger.rows import CallRow
from callgate.models.wire import Item, WireResult
from callgate.policy.asks import read_approvals, read_asks, unmet

_ERASED = "(The result is no longer on record.)"
_WAITING = (
    "This call is still waiting for approval by a person, and has not run. Tell the user so. "
    "Don't call it again: you will be told the outcome."
)
_TO_CONFIRM = (
    "This call is still waiting for approval: the user must confirm it in the application, and it has not run. "
    "Ask them to. A yes in this chat doesn't confirm it. Don't call it again: you will be told the outcome."
)
_DEFERRED_ELSEWHERE = (
    "That call is under way, but has not finished. Tell the user so. "
    "Its outcome goes to the conversation in which it was made, and you will not be told it here."
)
_TEXTS: dict[str, str] = {
    State.INVALID: "Error: invalid call, so nothing ran. {reason}",
    State.DENIED: "Error: denied by policy, so nothing ran. {reason}",
    State.REJECTED: "Error: a person rejected this call, so it did not run. {reason}",
    State.REPLACED: "A person changed this call's arguments, so it did not run. Another call has taken its place.",
    State.EXPIRED: "Error: the request for approval expired, so this call did not run.",
    State.SKIPPED: "Error: this call was skipped and did not run. {reason}",
    State.FAILED: "Error: the call failed. {reason}",
    State.NO_EFFECT: (
        "Error: the tool reported success, but a check found no effect. "
        "Tell the user that it did not go through, and don't call it again now."
    ),
    State.UNKNOWN: (
        "Error: the outcome is unknown. {reason} It may or may not have happened. "
        "Do not repeat it. Tell the user that a person will check."
    ),
    State.WAITING: _WAITING,
    State.APPROVED: "This call is approved and has not run yet. Don't call it again: you will be told the outcome.",
    State.PROPOSED: f"This call is queued behind an earlier one. {_WAITING}",
    State.RUNNING: "This call is still running. Don't call it again.",
    State.DEFERRED: (
        "This call was handed over and is under way, but has not finished. Tell the user so. "
        "Don't call it again: you will be told the outcome. {reason}"
    ),
}


def output_of(call: CallRow) -> str:
    """Return the text for the model. It says so where the call is not the one that the model made."""
    if call.edits and call.state != State.REPLACED:
        edits = f"A person changed this call. It has these arguments in place of yours: {call.edits}. Tell the user."
        return f"{edits}\n{_outcome_of(call)}"
    return _outcome_of(call)


def _outcome_of(call: CallRow) -> str:
    if call.state == State.WAITING:
        if any(ask.confirm for ask, _ in unmet(read_asks(call.asks), read_approvals(call.approvals), call.requester)):
            return _TO_CONFIRM
    if call.state in _TEXTS:
        return _TEXTS[call.state].format(reason=call.reason or "").rstrip()
    if call.output is not None:
        return call.output
    return call.result or _ERASED


def files_of(call: CallRow) -> list[Item]:
    """Return the references to the images and PDFs in a call's result."""
    return loads(call.files) if call.files else []


def repeat_of(first: CallRow, call: CallRow) -> str:
    repeats = "This repeats an earlier call, so it did not run again."
    if first.state == State.DEFERRED and first.conversation != call.conversation:
        return f"{repeats} {_DEFERRED_ELSEWHERE}"
    return f"{repeats} That call's answer: {output_of(first)}"


def key_taken(reason: str) -> str:
    return f"Error: this call did not happen. {reason}"


def results_of(calls: Sequence[CallRow], provider_ids: Sequence[str] | None = None) -> list[WireResult]:
    """Return the results of one reply's calls, for a codec to write."""
    by_id, results = {call.id: call for call in calls}, []
    for call, provider_id in zip(calls, provider_ids or [call.provider_id or "" for call in calls], strict=True):
        # A repeat of a call in the same reply gets that call's answer as it is by now.
        first = by_id.get(call.repeats or "") if call.cause == Cause.REPEAT else None
        text = repeat_of(first, call) if first else output_of(call)
        results.append(WireResult(provider_id, text, is_error(first or call), files_of(call)))
    return results
