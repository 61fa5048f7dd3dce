"""Work that a tool starts, such as another agent's run. It inherits the untrusted mark of that tool's call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from callgate.ledger import ConversationKey, LedgerState
from callgate.ledger.rows import CallRow, MessageRow, RunRow

_mark: ContextVar[str | None] = ContextVar("untrusted", default=None)


@contextmanager
def started_by(call: CallRow) -> Iterator[None]:
    """Let the tasks and threads that are started in this block pass the call's mark on."""
    token = _mark.set(call.untrusted)
    try:
        yield
    finally:
        _mark.reset(token)


def inherited_mark() -> str | None:
    """Return the source of the untrusted text behind the call whose tool is running, if there is any."""
    return _mark.get()


def pass_mark_on(state: LedgerState, key: ConversationKey) -> None:
    """Mark a conversation to which a marked call's tool has added something, since a model may read that later.

    A single call with no conversation is marked alone, or it would mark all of its user's later ones.
    """
    kinds = (MessageRow,) if key.is_standing else (MessageRow, RunRow, CallRow)
    if state.inherited_mark and any(isinstance(row, kinds) for row in state.added):
        state.conversation.untrusted = state.conversation.untrusted or state.inherited_mark
