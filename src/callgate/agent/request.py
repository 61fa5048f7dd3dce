"""Getting one reply from the model. The history is compacted when the provider won't take it as it stands."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from callgate.agent import compaction
from callgate.agent.tool_selection import ToolSelection, serialised
from callgate.agent.window import Prefix, Window
from callgate.errors import ConfigError
from callgate.gate import history
from callgate.gate.runs import StoredReply
from callgate.jsontext import digest, dumps, storable
from callgate.ledger import LedgerState, Needs, Transaction
from callgate.ledger.rows import ConversationRow, MessageRow
from callgate.models import Model, ModelError, Usage
from callgate.models.wire import Item, Reply, Request
from callgate.user import User
from callgate.user_code import call_hook

T = TypeVar("T")
_MOST_COMPACTIONS = 8
_NO_SUMMARY = "The conversation is too long, and could not be summarised."


class RunLedger(Protocol):
    """The ledger as the owner of a run reaches it."""

    async def transact(self, needs: Needs, work: Callable[[LedgerState], T]) -> T: ...

    async def read(self, work: Callable[[Transaction], T]) -> T: ...


class Requester:
    """Builds and sends the requests of one run."""

    def __init__(
        self,
        model: Model,
        instructions: str | Callable[[User], Any] | None,
        user: User,
        tools: ToolSelection,
        window: Window,
        run_id: str,
        ledger: RunLedger,
    ) -> None:
        self.window = window
        self.side_usage: Usage | None = None
        """What summaries have cost since the last transaction."""
        self._model, self._instructions, self._user = model, instructions, user
        self._tools, self._run_id, self._ledger = tools, run_id, ledger
        self._accepted_prefix: Prefix | None = None
        """The prefix under which the window is known not to be stale."""
        before = Prefix.read(window.prefix)
        was_refused = before is not None and before.model == model.name and before.listed is None
        self._appends_tools = tools.has_router and model.appends_tools and not was_refused
        self._added_tools: list[Item] = []
        """The items with which the request adds tools, after the window's."""
        self._compacted: compaction.Compacted | None = None
        """It is stored only once the provider has taken it, so that a run that fails loses no detail."""
        self._has_overflowed = False

    async def ask(self, tool_choice: str | None, on_text: Callable[[str], None] | None) -> Reply:
        if callable(self._instructions):
            if not isinstance(made := await call_hook(self._instructions, self._user), str | None):
                raise ConfigError(f"The instructions function must return text, not a {type(made).__name__}.")
            self._instructions = made
        self._tools.refresh()
        if self._has_overflowed or self.window.is_nearly_full(self._model):
            await self._compact(shorten=True)
        compactions = 0
        while True:
            request = await self._build(tool_choice)
            try:
                reply = await self._model.request(request, on_text)
            except ModelError as error:
                if compactions == _MOST_COMPACTIONS or not await self._adapt_to(error, request):
                    raise
                compactions += 1
            else:
                self._has_overflowed = reply.stop == "overflow"
                await self._store_compacted()
                return reply

    def stored_reply(self, seconds: float) -> StoredReply:
        """Return the messages in which to store the reply. Anthropic takes added tools only straight before one."""
        codec, last, before = self._model.codec, self.window.last, []
        if self._added_tools:
            before.append(last := history.after(last, self._run_id, "offer", codec, self._added_tools))
        message = history.after(last, self._run_id, "assistant", codec, [])
        message.seconds = seconds
        return StoredReply(before=before, message=message, prefix=self.window.prefix, offered=self._tools.stored)

    def mark_saved(self, reply: StoredReply | None = None) -> None:
        """Note that a transaction has stored all that was unsaved, and this reply unless it was empty."""
        self.window.unsaved.clear()
        self.side_usage = None
        if reply and reply.message.items:
            self.window.extend([*reply.before, reply.message])

    async def _build(self, tool_choice: str | None) -> Request:
        model, tools = self._model, self._tools.tools()
        instructions = storable(self._instructions) if isinstance(self._instructions, str) else None
        before = Prefix.read(self.window.prefix) if self._appends_tools and self.window.has_replies else None
        count = before.listed if before and before.listed else len(tools)
        listed = serialised(model.api, tools[:count])
        prefix = Prefix(model.name, digest(instructions), listed.digest, count if self._appends_tools else None)
        later = serialised(model.api, tools).definitions[count:] if count < len(tools) else []
        added = self.window.added_tools(model.codec)
        is_stale = prefix != self._accepted_prefix and self.window.is_stale(model, prefix, has_tools=bool(listed.json))
        if is_stale or later[: len(added)] != added:
            await self._compact(shorten=False)
            return await self._build(tool_choice)
        self._accepted_prefix, self.window.prefix = prefix, dumps(prefix)
        self._added_tools = model.codec.add_tools(later[len(added) :])
        parts = (
            [*self.window.parts, dumps(self._added_tools)[1:-1].encode()] if self._added_tools else self.window.parts
        )
        return Request(instructions, listed.json, parts, tool_choice, adds_tools=bool(later))

    async def _adapt_to(self, error: ModelError, request: Request) -> bool:
        """Change what the next request will hold, and tell whether that may help."""
        window, is_first = self.window, self._compacted is None
        if error.kind == "overflow" and any(m.role != "user" or m.run_id != self._run_id for m in window.messages):
            await self._compact(shorten=True)
            return is_first or self.window.size < window.size
        if error.kind == "stale" and window.has_replies:
            await self._compact(shorten=False)
            return True
        if error.status in (400, 422) and error.kind == "rejected" and request.adds_tools:
            self._appends_tools = False
            return True
        return False

    async def _compact(self, *, shorten: bool) -> None:
        """Replace the window by one message that holds its turns as plain text; with `shorten`, fewer of them."""

        def look(state: LedgerState) -> tuple[ConversationRow, MessageRow]:
            return state.conversation, state.messages[-1]

        conversation, last = await self._ledger.transact(Needs(last_message=True), look)
        before = self._compacted or compaction.Compacted([], conversation.summary, conversation.summarised)
        turns = await self._ledger.read(
            lambda tx: compaction.read_turns(tx, conversation, self._run_id, before.summarised)
        )
        size = self.window.size if shorten else None
        self._compacted = await compaction.compact(turns, self._model.codec, before, size, self._summarise)
        message = history.after(last, self._run_id, "prefix", self._model.codec, self._compacted.items)
        self.window = Window([message], self.window.prefix)

    async def _store_compacted(self) -> None:
        if compacted := self._compacted:

            def store(state: LedgerState) -> None:
                state.add_messages(self.window.last)
                state.conversation.start = self.window.last.position
                state.conversation.summary, state.conversation.summarised = compacted.summary, compacted.summarised

            await self._ledger.transact(Needs(), store)
            self._compacted = None

    async def _summarise(self, record: str, length: int) -> str:
        parts = [dumps(self._model.codec.user(record))[1:-1].encode()]
        try:
            reply = await self._model.request(Request(compaction.SUMMARISE.format(length=length), b"", parts))
        except ModelError as error:
            raise ModelError(f"{_NO_SUMMARY} {error}", error.kind) from None
        self.side_usage = (self.side_usage or Usage()) + reply.usage
        if reply.stop == "end" and reply.text.strip():
            return reply.text.strip()
        if reply.stop == "overflow":
            raise ModelError(f"{_NO_SUMMARY} The summary overflowed the model's context.", "overflow")
        if reply.stop == "cut":
            raise ModelError(f"{_NO_SUMMARY} The summary was cut off. If that repeats, raise the model's max_tokens.")
        raise ModelError(f"{_NO_SUMMARY} The model wrote no summary ({reply.finish or 'no stop reason'}).")
