"""Build a step's request and get its reply. Where the provider refuses the history, choose how to rewrite it."""

from callgate.agent.fallback import Attempt
from callgate.agent.meter import Meter
from callgate.agent.rewriting import Remedy, Rewriter, RunLedger
from callgate.agent.tool_selection import ToolSelection, serialised
from callgate.agent.window import Prefix, Window
from callgate.gate import history
from callgate.gate.runs import StoredReply
from callgate.jsontext import digest, dumps
from callgate.models import Model, ModelError
from callgate.models.wire import Item, Reply, Request

_MOST_COMPACTIONS = 8
_LARGE_BODY = 1_000_000
_OWN_ENDS = ("stop", "completed", "")
"""A refusal that ends so is the model's own answer, and no filter's."""
_WITH_FILE = "The model refused a message that has a file. It may not take files of that kind or size."


class Requester:
    """Builds and sends the requests of one run."""

    def __init__(
        self, model: Model, tools: ToolSelection, window: Window, run_id: str, ledger: RunLedger, meter: Meter
    ) -> None:
        self._rewriter = Rewriter(window, Attempt(model), run_id, ledger, meter)
        self._tools, self._run_id, self._ledger, self._meter = tools, run_id, ledger, meter
        self._accepted: tuple[Window, Model, Prefix] | None = None
        """The window, model and prefix that are known to fit one another."""
        before = Prefix.read(window.prefix)
        self._refusing_added_tools = {before.model} if before and before.listed is None else set()
        """The names of the models that take tools in the request's list alone."""
        self._added_tools: list[Item] = []
        """The items with which the request adds tools, after the window's."""
        self._has_overflowed = False

    @property
    def window(self) -> Window:
        return self._rewriter.window

    @property
    def model(self) -> Model:
        """Return the model that was asked last."""
        return self._rewriter.attempt.model

    async def ask(self, instructions: str | None, tool_choice: str | None, attempt: Attempt) -> Reply:
        """Get a reply from one model, and store any rewritten history that it has taken."""
        with self._rewriter.for_attempt(attempt):
            reply = await self._ask_until_taken(instructions, tool_choice)
        self._has_overflowed = reply.stop == "overflow"
        await self._rewriter.store_changes()
        return reply

    def stored_reply(self, seconds: float) -> StoredReply:
        """Return the messages in which to store the reply. Anthropic takes added tools only straight before one."""
        codec, last, before = self.model.codec, self.window.last, []
        if self._added_tools:
            before.append(last := history.after(last, self._run_id, "offer", codec, self._added_tools))
        message = history.after(last, self._run_id, "assistant", codec, [])
        message.seconds, message.model = seconds, self.model.name
        return StoredReply(before=before, message=message, prefix=self.window.prefix, offered=self._tools.stored)

    def mark_saved(self, reply: StoredReply | None = None) -> None:
        """Note that a transaction has stored all that was unsaved, and this reply unless it was empty."""
        self.window.unsaved.clear()
        if reply and reply.message.items:
            self.window.extend([*reply.before, reply.message])

    async def _ask_until_taken(self, instructions: str | None, tool_choice: str | None) -> Reply:
        if self._has_overflowed or self.window.is_nearly_full(self.model):
            await self._rewriter.shorten()
        elif self.window.has_too_large_files:
            await self._rewriter.compact()
        compactions = 0
        while True:
            request = await self._build(instructions, tool_choice)
            try:
                return await self._send(request)
            except ModelError as error:
                may_ask_again = compactions < _MOST_COMPACTIONS and not self._meter.has_streamed
                if may_ask_again and await self._adapt_to(error, request):
                    compactions += 1
                    continue
                if _is_about_request(error) and self.window.count_files():
                    raise error.reworded(f"{_WITH_FILE} {error}") from None
                raise

    async def _send(self, request: Request) -> Reply:
        """Send a request. A filter that stops the replies to two messages in a row has refused the history."""
        reply = await self._meter.ask_for_step(self._rewriter.attempt, request)
        if reply.stop == "refused" and reply.finish not in _OWN_ENDS and await self._rewriter.follows_unanswered():
            self._meter.count(reply)
            if self._meter.has_streamed:
                await self._spare_next_message()
            raise ModelError(f"{reply.model}: The provider's filter stopped the reply ({reply.finish}).")
        return reply

    async def _spare_next_message(self) -> None:
        """Leave out what is refused from the next message on. Text that the user has seen rules out another try."""
        self._rewriter.changes.remedy = Remedy.UNANSWERED
        await self._rewriter.compact()
        await self._rewriter.store_changes()

    async def _build(self, instructions: str | None, tool_choice: str | None) -> Request:
        model, tools = self.model, self._tools.tools()
        appends = self._tools.has_router and model.appends_tools and model.name not in self._refusing_added_tools
        before = Prefix.read(self.window.prefix) if appends and self.window.has_replies else None
        count = before.listed if before and before.listed else len(tools)
        listed = serialised(model.api, tools[:count])
        prefix = Prefix(model.name, digest(instructions), listed.digest, count if appends else None)
        later = serialised(model.api, tools).definitions[count:] if count < len(tools) else []
        added = self.window.added_tools(model.codec)
        is_known = (self.window, model, prefix) == self._accepted
        is_stale = not is_known and self.window.is_stale(model, prefix, has_tools=bool(listed.json))
        if is_stale or later[: len(added)] != added:
            await self._rewriter.compact()
            return await self._build(instructions, tool_choice)
        self._accepted, self.window.prefix = (self.window, model, prefix), dumps(prefix)
        self._added_tools = model.codec.add_tools(later[len(added) :])
        await self.window.fill_in_files(self._ledger.read)
        parts = (
            [*self.window.parts, dumps(self._added_tools)[1:-1].encode()] if self._added_tools else self.window.parts
        )
        return Request(instructions, listed.json, parts, tool_choice, adds_tools=bool(later))

    async def _adapt_to(self, error: ModelError, request: Request) -> bool:
        """Change what the next request will hold, and tell whether that may help."""
        if error.kind == "overflow":
            return await self._make_room(request)
        if error.status in (400, 422) and error.kind == "rejected" and request.adds_tools:
            self._refusing_added_tools.add(self.model.name)
            return True
        # A 500 may come from a chat template, and a 403 or an error with no status from a filter. They have other
        # causes too, so they count only once an earlier message has had no answer either.
        is_unclear = error.status in (403, 500) or (error.kind == "rejected" and not error.status)
        is_outage = error.kind == "transient"
        if is_outage and error.status in (0, 502) and self.window.count_files():
            # A server may close the connection on a large body, so that its 413 never arrives.
            is_unclear = sum(map(len, request.history)) > _LARGE_BODY
        if error.kind == "halt" or (is_outage and self._rewriter.attempt.give_up_at):
            return False
        if _is_about_request(error) or (is_unclear and await self._rewriter.follows_unanswered()):
            return await self._rewriter.take_next_remedy(Remedy.FILES if is_outage else Remedy.ALL)
        return False

    async def _make_room(self, request: Request) -> bool:
        """Leave out some of the earlier tools, text or files, and tell whether there was any."""
        window, changes = self.window, self._rewriter.changes
        if len(request.tools) > window.size and self._tools.drop_earlier():
            await self._rewriter.compact()
            return True
        if all(message.role == "user" and message.run_id == self._run_id for message in window.messages):
            return False
        is_first = changes.compacted is None
        await self._rewriter.shorten()
        if is_first or self.window.is_smaller_than(window):
            return True
        changes.most_files, has_dropped = 0, self._tools.drop_earlier()
        await self._rewriter.compact(window.size)
        return has_dropped or self.window.is_smaller_than(window)


def _is_about_request(error: ModelError) -> bool:
    """Tell whether the provider has refused something in the request."""
    return error.kind == "stale" or (error.kind == "rejected" and error.status >= 400 and not error.is_about_account)
