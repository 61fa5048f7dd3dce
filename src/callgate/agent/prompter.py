"""Getting one reply from the model, on a fresh prefix when the provider won't take the old one."""

from collections.abc import Awaitable, Callable
from typing import Any

from callgate.agent import history, retell
from callgate.agent.offer import Offer, listing
from callgate.agent.window import Window
from callgate.gate.clerk import Clerk
from callgate.jsontext import digest, dumps
from callgate.models import Model, ModelError, Usage
from callgate.models.wire import Reply, Request

Commit = Callable[[Callable[[Clerk], Any]], Awaitable[Any]]
_MOST_RETELLINGS = 5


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
        self._checked: str | None = None
        self.overflowed = False
        self.side_usage = Usage()
        """What summaries have cost since it was last collected."""

    async def ask(self, tool_choice: str | None, on_text: Callable[[str], None] | None) -> Reply:
        self.offer.refresh()
        tools = listing(self.model.api, self.offer.tools())
        prefix = dumps([self.model.name, self._instructions_digest, tools.digest])
        if self.overflowed or self.window.is_nearly_full(self.model):
            await self._retell(self.window.size // 2)
        elif prefix != self._checked and self.window.is_stale(self.model, prefix, bool(tools.json)):
            await self._retell(None)
        self._checked = self.window.prefix = prefix
        retellings = 0
        while True:
            try:
                request = Request(self._instructions, tools.json, self.window.parts, tool_choice)
                reply = await self.model.request(request, on_text)
            except ModelError as error:
                if retellings == _MOST_RETELLINGS or not await self._mend(error):
                    raise
                retellings += 1
            else:
                self.overflowed = reply.stop == "overflow"
                return reply

    async def _mend(self, error: ModelError) -> bool:
        """Whether the next request will differ in a way that may help."""
        size = self.window.size
        if error.kind == "overflow" and any(message.role != "user" for message in self.window.messages):
            await self._retell(size // 2)
            return self.window.size < size
        if error.kind == "stale" and any(message.role == "assistant" for message in self.window.messages):
            await self._retell(None)
            return True
        return False

    async def _retell(self, room: int | None) -> None:
        def load(clerk: Clerk) -> tuple[list[retell.Turn], retell.Retold]:
            conversation = clerk.book.conversation
            return retell.turns_of(clerk), retell.Retold([], conversation.summary, conversation.summarised)

        turns, before = await self._commit(load)
        retold = await retell.retell(turns, self._run_id, self.model.codec, before, room, self._summarise)
        message = history.after(self.window.last, self._run_id, "prefix", self.model.codec, retold.items)

        def store(clerk: Clerk) -> None:
            clerk.book.add_messages([message])
            conversation = clerk.book.conversation
            conversation.start = message.position
            conversation.summary, conversation.summarised = retold.summary, retold.summarised

        await self._commit(store)
        self.window = Window([message], self.window.prefix)

    async def _summarise(self, record: str) -> str | None:
        parts = [dumps(self.model.codec.user(record))[1:-1].encode()]
        try:
            reply = await self.model.request(Request(retell.SUMMARISE, b"", parts))
        except ModelError as error:
            if error.kind == "halt":
                raise
            return None
        self.side_usage += reply.usage
        return reply.text.strip() or None
