"""The gate's public face."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any, Self, TypedDict

from callgate.blocking import blocking, in_thread
from callgate.errors import ConfigError, LedgerError, NotPermitted
from callgate.gate import answers, direct, own_loop
from callgate.gate.catalogue import Catalogue
from callgate.gate.clerk import Clerk
from callgate.gate.core import Core, Place
from callgate.gate.own_loop import Handled
from callgate.gate.recover import recover_calls
from callgate.gate.views import Call, Run, call_view, run_view
from callgate.ledger import Ledger, Transaction, queries
from callgate.ledger.rows import MessageRow, new_id
from callgate.models import CODECS
from callgate.models.wire import Api, Item
from callgate.policy import Policy, PolicySource
from callgate.policy.entries import one_of
from callgate.tools import Tool
from callgate.user import User, check_name


class Message(TypedDict):
    role: str
    """`user`, `assistant`, `tool` (results) or `note` (what callgate told the model)."""
    text: str
    run_id: str
    time: str
    items: list[Item]
    """The provider's own items."""


class Gate:
    """Validates, decides, runs at most once and records each call of its tools."""

    def __init__(
        self,
        tools: Iterable[Tool | Iterable[Tool]],
        policy: PolicySource = None,
        ledger: str | os.PathLike[str] | None = None,
        *,
        deps: Any = None,
        load_user: Callable[[User], Any] | None = None,
        on_alert: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        catalogue, rules = Catalogue(tools), Policy(policy)
        rules.check(catalogue.now().tools, catalogue.may_offer)
        self._core = Core(catalogue, rules, Ledger(ledger), deps, load_user, on_alert)
        self._closed = False

    @property
    def tools(self) -> Mapping[str, Tool]:
        """The catalogue as it is now, by name."""
        return MappingProxyType(self._core.catalogue.now().tools)

    async def call(
        self,
        name: str,
        arguments: str | dict[str, Any],
        *,
        user: User | str,
        conversation: str | None = None,
        run_id: str | None = None,
        ref: str | None = None,
    ) -> Call:
        """Take one call through every stage. A refusal is a `Call`, not an exception.

        `ref` is the caller's own name for this call. Asking again with the same one and the same arguments
        goes on with that call, or gives its outcome, and never makes a second.
        """
        user = User.of(user)
        return await direct.call(core_of(self), name, arguments, user, Place.of(user, conversation), run_id, ref)

    def definitions(self, api: Api, user: User | str | None = None) -> list[Item]:
        """The `tools` of a request in that API's format, less those that `user` is always denied."""
        codec = CODECS[one_of("api", api, list(CODECS))]
        catalogue, policy = self._core.catalogue.now(), self._core.policy
        names = catalogue.tools if user is None else policy.offered(catalogue.tools, User.of(user))
        definitions: list[Item] = json.loads(json.dumps(codec.definitions(catalogue.definitions(names))))
        return definitions  # A copy: the caller may edit it.

    async def handle(self, response: Any, *, user: User | str, conversation: str, run_id: str | None = None) -> Handled:
        """Gate the calls in a provider's response. Handling it again is safe, and goes on after an approval."""
        user = User.of(user)
        return await own_loop.handle(core_of(self), response, user, Place.of(user, conversation), run_id)

    async def mark_untrusted(
        self, conversation: str | None, *, user: User | str, source: str = "the application"
    ) -> None:
        """Say that the model has been shown outside text, such as an email, by other means than a tool."""
        acting, source = User.of(user), check_name("source", source)

        def mark(clerk: Clerk) -> None:
            if clerk.book.conversation.untrusted is None:
                clerk.taint(source)
                run = clerk.book.add_run(new_id("run"), acting, "call")
                run.status = "done"
                clerk.book.record(run, "untrusted", "marked", reason=source)

        await core_of(self).write(Place.of(acting, conversation), mark, durable=True)

    async def pending(self, by: User | str | None = None) -> list[Call]:
        """Waiting and unknown calls, oldest first: those that `by` may answer, or else every tenant's."""
        return await answers.pending(core_of(self), None if by is None else User.of(by))

    async def approve(self, call_id: str, by: User | str, reason: str | None = None) -> Call:
        """Let a waiting call run once. It runs when its run is resumed, or the same call is made again."""
        return await answers.approve(core_of(self), call_id, User.of(by), reason)

    async def reject(self, call_id: str, by: User | str, reason: str | None = None) -> Call:
        """Refuse or withdraw a waiting call. The model is told `reason`."""
        return await answers.reject(core_of(self), call_id, User.of(by), reason)

    async def resolve(self, call_id: str, by: User | str, happened: bool, reason: str | None = None) -> Call:
        """Say what became of an unknown call, after looking at the real system."""
        return await answers.resolve(core_of(self), call_id, User.of(by), happened, reason)

    async def recover(self) -> list[Call]:
        """Expire old approvals, and settle the unknown calls that `verify` or an idempotent retry can."""
        return await recover_calls(core_of(self))

    async def get_run(self, run_id: str) -> Run:
        return run_view(
            *await core_of(self).ledger.read(lambda tx: (queries.run(tx, run_id), queries.calls_of(tx, run_id)))
        )

    async def get_call(self, call_id: str) -> Call:
        return call_view(await core_of(self).ledger.read(lambda tx: queries.call(tx, call_id)))

    async def history(self, conversation: str, user: User | str) -> list[Message]:
        """All that an agent's conversation holds, oldest first, less what was purged."""
        place = Place.of(User.of(user), conversation)

        def load(tx: Transaction) -> list[MessageRow]:
            found = queries.conversation(tx, place.tenant, place.conversation)
            if found and found.user_id != place.user_id:
                raise NotPermitted(f"The conversation {conversation!r} belongs to another user.")
            return queries.messages(tx, place.tenant, place.conversation)

        rows = await core_of(self).ledger.read(load)
        return [message_view(row) for row in rows if row.items and row.role not in ("prefix", "offer")]

    call_sync = blocking(call)
    handle_sync = blocking(handle)
    mark_untrusted_sync = blocking(mark_untrusted)
    pending_sync = blocking(pending)
    approve_sync = blocking(approve)
    reject_sync = blocking(reject)
    resolve_sync = blocking(resolve)
    recover_sync = blocking(recover)
    get_run_sync = blocking(get_run)
    get_call_sync = blocking(get_call)
    history_sync = blocking(history)

    def close(self) -> None:
        """Release the ledger's connections and stop the tools' servers."""
        self._closed = True
        for toolset in self._core.catalogue.toolsets:
            toolset.close()
        self._core.ledger.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await in_thread(self.close)


def core_of(gate: Gate) -> Core:
    """A gate's insides, for callgate's own doors."""
    if not isinstance(gate, Gate):
        raise ConfigError(f"Expected a Gate, not a {type(gate).__name__}. Wrap the tools: Gate([...]).")
    if gate._closed:
        raise LedgerError("This gate is closed. Make a new one.")
    return gate._core


def message_view(row: MessageRow) -> Message:
    items = json.loads(f"[{row.items}]")
    time = datetime.fromtimestamp(row.created_at, UTC).isoformat(timespec="milliseconds")
    text = CODECS[one_of("api", row.api, list(CODECS))].text(items)
    return Message(role=row.role, text=text, run_id=row.run_id, time=time, items=items)
