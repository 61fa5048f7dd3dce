"""Work that a tool starts, such as another agent's run. It inherits the untrusted mark of that tool's call."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from callgate.ledger import ConversationKey, LedgerState
from callgate.ledger.rows import CallRow, MessageRow, RunRow, SaidRow


@dataclass(slots=True)
class _Parent:
    """The call whose tool is running."""

    mark: str | None


_parent: ContextVar[_Parent | None] = ContextVar("parent", default=None)


@contextmanager
def started_by(call: CallRow) -> Iterator[None]:
    """Let the tasks and threads that are started in this block pass the call's mark on."""
    token = _parent.set(_Parent(call.untrusted))
    try:
        yield
    finally:
        _parent.reset(token)


def inherited_mark() -> str | None:
    """Return the source of the untrusted text behind the running tool, if there is any."""
    return parent.mark if (parent := _parent.get()) else None


def is_nested() -> bool:
    """Tell whether a tool has started the present work."""
    return _parent.get() is not None


def note_results(calls: Iterable[CallRow]) -> None:
    """Mark the running tool if one of these calls gave it untrusted text, which it may pass on as a message."""
    if (parent := _parent.get()) and parent.mark is None:
        parent.mark = next((call.tool for call in calls if call.taints), None)


def pass_mark_on(state: LedgerState, key: ConversationKey) -> None:
    """Mark a conversation to which a marked call's tool has added something, since a model may read that later.

    A single call with no conversation is marked alone, or it would mark all of its user's later ones.
    """
    kinds = (MessageRow,) if key.is_standing else (MessageRow, RunRow, CallRow, SaidRow)
    if state.inherited_mark and any(isinstance(row, kinds) for row in state.added):
        state.conversation.untrusted = state.conversation.untrusted or state.inherited_mark
