"""Getting one reply from the model, on a fresh prefix when the provider won't take the old one."""

from collections.abc import Awaitable, Callable
from typing import Any

from callgate.agent import history, retell
from callgate.agent.offer import Offer, listing
from callgate.agent.window import Prefix, Window
from callgate.gate.catalogue import Snapshot
from callgate.gate.clerk import Clerk
from callgate.jsontext import digest, dumps
from callgate.ledger.rows import MessageRow
from callgate.models import Model, ModelError, Usage
from callgate.models.wire import Item, Reply, Request

Commit = Callable[[Callable[[Clerk], Any]], Awaitable[Any]]
_MOST_RETELLINGS = 8


class Prompter:
    def __init__(
        self,
        model: Model,
        instructions: str | None,
        offer: Offer,
        window: Window,
        run_id: str,
        commit: Commit,
    ) -> None:
        self.model, self.window, self.offer = model, window, offer
        self._instructions, self._run_id, self._commit = instructions, run_id, commit
        self._instructions_digest = digest(instructions)
        self._checked: Prefix | None = None
        self._settled: tuple[Snapshot, bytes] | None = None
        """Without a router: the catalogue of the last request, and its tools as they were sent."""
        before = Prefix.read(window.prefix)
        gave_up = before is not None and before.model == model.name and before.listed is None
        self._appends = offer.grows and model.appends_tools and not gave_up
        self._new_tools: list[Item] = []
        """What the request adds to the offer, as items that follow the window's."""
        self._retold: retell.Retold | None = None
        """Stored only once the provider has taken it, so that a run that fails loses no detail."""
        self.overflowed = False
        self.side_usage: Usage | None = None
        """What summaries have cost since it was last collected."""

    async def ask(self, tool_choice: str | None, on_text: Callable[[str], None] | None) -> Reply:
        self.offer.refresh()
        if self.overflowed or self.window.is_nearly_full(self.model):
            await self._retell(shorter=True)
        retellings = 0
        while True:
            request = await self._request(tool_choice)
            try:
                reply = await self.model.request(request, on_text)
            except ModelError as error:
                if retellings == _MOST_RETELLINGS or not await self._mend(error, request):
                    raise
                retellings += 1
            else:
                self.overflowed = reply.stop == "overflow"
                await self._keep_retelling()
                return reply

    def lead_in(self) -> list[MessageRow]:
        """What is stored ahead of the reply. Anthropic takes added tools only straight before one."""
        if not self._new_tools:
            return []
        return [history.after(self.window.last, self._run_id, "offer", self.model.codec, self._new_tools)]

    async def _request(self, tool_choice: str | None) -> Request:
        if self._settled and self._settled[0] is self.offer.catalogue:
            return Request(self._instructions, self._settled[1], self.window.parts, tool_choice)
        model, tools = self.model, self.offer.tools()
        before = Prefix.read(self.window.prefix) if self._appends and self.window.has_replies else None
        count = before.listed if before and before.listed else len(tools)
        listed = listing(model.api, tools[:count])
        prefix = Prefix(model.name, self._instructions_digest, listed.digest, count if self._appends else None)
        later = listing(model.api, tools).definitions[count:] if count < len(tools) else []
        added = self.window.added_tools(model.codec)
        changed = prefix != self._checked and self.window.is_stale(model, prefix, bool(listed.json))
        if changed or later[: len(added)] != added:
            await self._retell(shorter=False)
            return await self._request(tool_choice)
        self._checked, self.window.prefix = prefix, dumps(prefix)
        self._settled = None if self.offer.grows else (self.offer.catalogue, listed.json)
        self._new_tools = model.codec.add_tools(later[len(added) :])
        parts = [*self.window.parts, dumps(self._new_tools)[1:-1].encode()] if self._new_tools else self.window.parts
        return Request(self._instructions, listed.json, parts, tool_choice, adds_tools=bool(later))

    async def _mend(self, error: ModelError, request: Request) -> bool:
        """Whether the next request will differ in a way that may help."""
        window, is_first = self.window, self._retold is None
        if error.kind == "overflow" and any(m.role != "user" or m.run_id != self._run_id for m in window.messages):
            await self._retell(shorter=True)
            return is_first or self.window.size < window.size
        if error.kind == "stale" and window.has_replies:
            await self._retell(shorter=False)
            return True
        if error.status in (400, 422) and error.kind == "rejected" and request.adds_tools:
            self._appends = False
            return True
        return False

    async def _retell(self, *, shorter: bool) -> None:
        def load(clerk: Clerk) -> tuple[list[retell.Turn], retell.Retold, MessageRow | None]:
            conversation = clerk.book.conversation
            before = self._retold or retell.Retold([], conversation.summary, conversation.summarised)
            return retell.turns_of(clerk, self._run_id, before.summarised), before, clerk.book.last_message()

        turns, before, last = await self._commit(load)
        size = self.window.size if shorter else None
        self._retold = await retell.retell(turns, self.model.codec, before, size, self._summarise)
        message = history.after(last, self._run_id, "prefix", self.model.codec, self._retold.items)
        self.window = Window([message], self.window.prefix)

    async def _keep_retelling(self) -> None:
        if retold := self._retold:

            def store(clerk: Clerk) -> None:
                clerk.book.add_messages([self.window.last])
                conversation = clerk.book.conversation
                conversation.start = self.window.last.position
                conversation.summary, conversation.summarised = retold.summary, retold.summarised

            await self._commit(store)
            self._retold = None

    async def _summarise(self, record: str) -> str | None:
        parts = [dumps(self.model.codec.user(record))[1:-1].encode()]
        try:
            reply = await self.model.request(Request(retell.SUMMARISE, b"", parts))
        except ModelError as error:
            if error.kind == "halt":
                raise
            if error.kind == "overflow":
                raise retell.TooLong from None
            return None
        self.side_usage = (self.side_usage or Usage()) + reply.usage
        return reply.text.strip() or None if reply.stop in ("end", "cut") else None
