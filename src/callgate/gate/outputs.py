"""What the model is told about a call in each state."""

from callgate.ledger.rows import CallRow

_ERASED = "(The result is no longer on record.)"
_WAITING = (
    "This call is still waiting for approval by a person, and has not run. Tell the user so. "
    "Don't call it again: you will be told the outcome."
)
_TEXTS = {
    "invalid": "Error: invalid call, so nothing ran. {reason}",
    "denied": "Error: denied by policy, so nothing ran. {reason}",
    "rejected": "Error: a person rejected this call, so it did not run. {reason}",
    "expired": "Error: the request for approval expired, so this call did not run.",
    "skipped": "Error: this call was skipped and did not run. {reason}",
    "failed": "Error: the call failed. {reason}",
    "no_effect": (
        "Error: the tool reported success, but a check found no effect. "
        "Tell the user that it did not go through, and don't call it again now."
    ),
    "unknown": (
        "Error: the outcome is unknown. {reason} It may or may not have happened. "
        "Do not repeat it. Tell the user that a person will check."
    ),
    "waiting": _WAITING,
    "approved": "This call is approved and has not run yet. Don't call it again: you will be told the outcome.",
    "proposed": f"This call is queued behind an earlier one. {_WAITING}",
    "running": "This call is still running. Don't call it again.",
}


def output_of(call: CallRow) -> str:
    if call.state in _TEXTS:
        return _TEXTS[call.state].format(reason=call.reason or "").rstrip()
    if call.output is not None:
        return call.output
    return call.result or _ERASED


def repeat_of(first: CallRow) -> str:
    return f"This repeats an earlier call, so it did not run again. That call's answer: {output_of(first)}"
