"""What a gate's doors share: the catalogue, the policy, and transactions on one conversation."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from callgate import telemetry
from callgate.blocking import call_hook
from callgate.errors import NotPermitted
from callgate.gate.catalogue import Catalogue
from callgate.gate.clerk import Clerk
from callgate.gate.limits import Meter
from callgate.ledger import Book, Ledger, Transaction
from callgate.ledger.rows import CallRow, EventRow, RunRow
from callgate.policy import Policy
from callgate.user import User, check_name

T = TypeVar("T")
log = logging.getLogger("callgate")
_STANDING = "~"


class Place(NamedTuple):
    """A conversation and whose it is."""

    tenant: str
    user_id: str
    conversation: str

    @classmethod
    def of(cls, user: User, conversation: str | None) -> "Place":
        """With no conversation, the user's standing one."""
        standing = _STANDING + user.id
        if conversation in (None, standing):
            return cls(user.tenant or "", user.id, standing)
        if (name := check_name("A conversation's id", conversation)).startswith(_STANDING):
            raise NotPermitted(f"The conversation {name!r} is another user's: ids that start with ~ are reserved.")
        return cls(user.tenant or "", user.id, name)

    @classmethod
    def holding(cls, row: RunRow | CallRow) -> "Place":
        return cls(row.tenant, row.user_id, row.conversation)


@dataclass(slots=True, eq=False, repr=False)
class Core:
    catalogue: Catalogue
    policy: Policy
    ledger: Ledger
    deps: Any
    load_user: Callable[[User], Any] | None
    on_alert: Callable[[dict[str, Any]], Any] | None
    meter: Meter = field(default_factory=Meter)

    async def write(self, place: Place, work: Callable[[Clerk], T], *, durable: bool = False) -> T:
        def in_book(tx: Transaction) -> tuple[T, list[EventRow]]:
            book = Book(tx, self.ledger.keys, *place)
            result = work(Clerk(book, self.policy))
            book.close()
            return result, tx.events

        result, events = await self.ledger.write(in_book, durable=durable)
        telemetry.count(events, self.catalogue)
        for event in events:
            if event.kind == "alert":
                await self._alert(event)
        return result

    async def present_user(self, run: RunRow) -> tuple[User, str | None]:
        """The run's user as they are now, and why nothing may run for them, if so."""
        stored = User(**json.loads(run.actor))
        if self.load_user is None:
            return stored, None
        try:
            user = await call_hook(self.load_user, stored)
        except Exception as error:
            log.error("load_user raised %s for run %s.", type(error).__name__, run.id)
            return stored, f"The user could not be looked up again: load_user raised {type(error).__name__}."
        if not isinstance(user, User) or user.id != stored.id or user.tenant not in (None, stored.tenant):
            return stored, "The user could not be looked up again: load_user did not give the same user."
        return User(user.id, user.roles, stored.tenant, **(stored.attributes | user.attributes)), None

    async def _alert(self, event: EventRow) -> None:
        from callgate.ledger import audit

        log.warning("Alert for user %r: %s", event.user_id, event.reason)
        if self.on_alert:
            try:
                await call_hook(self.on_alert, audit.as_dict(event))
            except Exception:
                log.exception("on_alert failed.")
