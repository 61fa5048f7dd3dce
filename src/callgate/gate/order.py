"""The order of a reply's writes: what those before a write mean for it."""

from typing import NamedTuple

from callgate.gate.states import OPEN, Cause, State
from callgate.ledger import LedgerState
from callgate.ledger.rows import CallRow


class Ahead(NamedTuple):
    """What became of the writes before a call in its reply."""

    waiting: CallRow | None = None
    """The first that waits for a person, or is approved and has yet to run. No later write may start."""
    refused: CallRow | None = None
    """The first that needed a person's approval and will not run here. Later writes may depend on it."""

    def after(self, write: CallRow, state: LedgerState) -> "Ahead":
        """Return what is ahead of the call that follows this write."""
        if write.state in (State.WAITING, State.APPROVED):
            return self._replace(waiting=self.waiting or write)
        first = state.calls.get(write.repeats or "")
        if first and write.cause != Cause.APPROVAL and not are_of_one_reply(first, write):
            # A model that asks for both again gets no further than it did the first time.
            return self._replace(refused=self.refused or first) if _asked_and_has_not_run(first) else self
        if write.state not in OPEN and _asked_and_has_not_run(write):
            return self._replace(refused=self.refused or write)
        return self


FIRST = Ahead()
"""What is ahead of a reply's first write, and of any read: nothing."""


def are_of_one_reply(one: CallRow, other: CallRow) -> bool:
    return one.reply is not None and (one.run_id, one.reply) == (other.run_id, other.reply)


def _asked_and_has_not_run(call: CallRow) -> bool:
    return call.expires_at is not None and call.started_at is None
