"""Who is at the client, and the terms on which the proxy serves them."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from callgate.gate.runtime import Runtime
from callgate.jsontext import digest
from callgate.ledger import ConversationKey
from callgate.user import User


@dataclass(frozen=True, slots=True)
class Terms:
    """What the stdio proxy and the gateway do differently."""

    hold: float = 0.0
    """The seconds for which a call holds on for its approval or its completion."""
    confirms: bool = False
    """Whether the user is asked in the client where a rule wants their confirmation, even with no `approver`."""
    max_tools: int | None = None
    """A user who has more tools than this is offered a search in their place."""
    public_url: str | None = None
    """Where the console is."""
    is_stopping: Callable[[], bool] = bool
    outlast: Callable[[Coroutine[Any, Any, Any]], Awaitable[Any]] = lambda waiting: waiting
    """Waits for a call in such a way that a shutdown waits too, or raises a `CallgateError` if one has begun."""


@dataclass(frozen=True, slots=True)
class Caller:
    runtime: Runtime
    user: User
    key: ConversationKey
    approver: User | None
    """In whose name the person at the client answers asks that name no roles. With None, they answer none."""
    terms: Terms
    receipt: str | None = None
    """Stands for the request being served, where its cancel comes apart from it."""
    at_work: set[asyncio.Task[Any]] = field(default_factory=set)
    """The tasks that go on after a cancel until a write that has started is recorded."""

    @property
    def may_be_asked(self) -> bool:
        return self.terms.confirms or self.approver is not None

    def own(self, *parts: object) -> str:
        """Return a key for the relay that nobody else's requests can come by."""
        return digest([*self.key, self.approver and self.approver.id, *parts])


def is_modern(ctx: Any) -> bool:
    return ctx.protocol_version in MODERN_PROTOCOL_VERSIONS
