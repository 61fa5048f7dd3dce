"""What an outside system has said about how a call ended, in the form that the ledger keeps."""

from typing import NamedTuple, Self

from callgate.gate.states import Cause, State
from callgate.jsontext import dumps, loads
from callgate.ledger.rows import CallRow

_MOVES: dict[str, tuple[Cause, str]] = {
    State.DONE: (Cause.COMPLETION, "It was completed."),
    State.FAILED: (Cause.COMPLETION, "It was reported as failed."),
    State.NO_EFFECT: (Cause.VERIFY, "It was completed, but a check found no effect."),
    State.UNKNOWN: (Cause.VERIFY, "It was completed, but its effect could not be checked."),
}


class Completion(NamedTuple):
    """One `complete` or `fail`, read as the call's tool reads its own results."""

    state: str
    """What the call becomes. A result is `no_effect` where `verify` says no, and `unknown` where it gave no answer."""
    output: str | None
    """The text for the model: the reason for a failure, or a result's text where that differs from the result."""
    taints: bool
    result: str | None = None
    files: str | None = None
    trusted: str | None = None

    @classmethod
    def kept_in(cls, call: CallRow) -> Self | None:
        return cls(*loads(call.kept_completion)) if call.kept_completion else None

    def keep_in(self, call: CallRow) -> None:
        call.kept_completion = dumps(list(self))

    @property
    def move(self) -> tuple[State, Cause, str]:
        """Return the call's next state, and the cause and the reason for the audit log."""
        return State(self.state), *_MOVES[self.state]
