"""Getting one reply from a model. The history is compacted when the provider won't take it as it stands."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Protocol, TypeVar

from callgate.agent import compaction
from callgate.agent.fallback import Attempt
from callgate.agent.meter import Meter
from callgate.agent.tool_selection import ToolSelection, serialised
from callgate.agent.turns import read_turns, with_latest_files, withholding
from callgate.agent.window import Prefix, Window
from callgate.files import MAX_FILES
from callgate.gate import history
from callgate.gate.runs import StoredReply
from callgate.jsontext import digest, dumps, loads
from callgate.ledger import LedgerState, Needs, Transaction
from callgate.ledger.rows import ConversationRow, MessageRow
from callgate.models import Model, ModelError
from callgate.models.wire import Item, Reply, Request

T = TypeVar("T")
log = logging.getLogger("callgate")
_MOST_COMPACTIONS = 8
_LARGE_BODY = 1_000_000
_OWN_ENDS = ("stop", "completed", "")
"""A refusal that ends so is the model's own answer, and no filter's."""
_NO_SUMMARY = "The conversation is too long, and could not be summarised."
_ALL_REFUSED = "The provider refuses the earlier messages, so they are left out. Ask the user for what you lack."
_WITH_FILE = "The model refused a message that has a file. It may not take files of that kind or size."


class RunLedger(Protocol):
    """The ledger as the owner of a run reaches it."""

    async def transact(self, needs: Needs, work: Callable[[LedgerState], T]) -> T: ...

    async def read(self, work: Callable[[Transaction], T]) -> T: ...


class _Remedy(IntEnum):
    """What is tried, in this order, when a provider refuses a history. Each includes those before it."""

    PLAIN_TEXT = auto()
    FILES = auto()
    UNANSWERED = auto()
    ALL = auto()


_HOW = {
    _Remedy.PLAIN_TEXT: "again as plain text",
    _Remedy.FILES: "without the files of tools and of earlier messages",
    _Remedy.UNANSWERED: "without the earlier messages that got no answer",
    _Remedy.ALL: "without any earlier message",
}


@dataclass(slots=True)
class _Changes:
    """How one attempt has changed the history. It is stored only once the provider has taken it."""

    compacted: compaction.Compacted | None = None
    most_files: int = MAX_FILES
    """How many files may stay, besides those of the run's own message."""
    remedy: _Remedy = _Remedy.PLAIN_TEXT
    withheld: set[int] = field(default_factory=set)


class Requester:
    """Builds and sends the requests of one run."""

    def __init__(
        self, model: Model, tools: ToolSelection, window: Window, run_id: str, ledger: RunLedger, meter: Meter
    ) -> None:
        self.window = window
        self._tools, self._run_id, self._ledger, self._meter = tools, run_id, ledger, meter
        self._attempt, self._changes = Attempt(model), _Changes()
        self._accepted: tuple[Model, Prefix] | None = None
        """The model and the prefix under which the window is known not to be stale."""
        before = Prefix.read(window.prefix)
        self._refusing_added_tools = {before.model} if before and before.listed is None else set()
        """The names of the models that take tools in the request's list alone."""
        self._added_tools: list[Item] = []
        """The items with which the request adds tools, after the window's."""
        self._has_overflowed = False

    @property
    def model(self) -> Model:
        """Return the model that was asked last."""
        return self._attempt.model

    async def ask(self, instructions: str | None, tool_choice: str | None, attempt: Attempt) -> Reply:
        """Get a reply. If there is none, the window is left as it was, for another model or a later try."""
        window, prefix = self.window, self.window.prefix
        self._attempt, self._changes = attempt, _Changes()
        try:
            reply = await self._ask_until_taken(instructions, tool_choice)
        except ModelError:
            self.window, window.prefix, self._accepted = window, prefix, None
            raise
        self._has_overflowed = reply.stop == "overflow"
        await self._store_changes()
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
            await self._shorten()
        elif self.window.has_too_large_files:
            await self._compact()
        compactions = 0
        while True:
            request = await self._build(instructions, tool_choice)
            try:
                return await self._send(request)
            except ModelError as error:
                if self._meter.has_streamed:
                    await self._spare_next_message(error)
                elif compactions < _MOST_COMPACTIONS and await self._adapt_to(error, request):
                    compactions += 1
                    continue
                if _is_about_request(error) and self.window.count_files():
                    raise error.reworded(f"{_WITH_FILE} {error}") from None
                raise

    async def _send(self, request: Request) -> Reply:
        """Send a request. A filter that stops the replies to two messages in a row has refused the history."""
        reply = await self._meter.ask_for_step(self._attempt, request)
        if reply.stop == "refused" and reply.finish not in _OWN_ENDS and await self._follows_unanswered():
            self._meter.count(reply)
            raise ModelError(f"{reply.model}: The provider's filter stopped the reply ({reply.finish}).")
        return reply

    async def _spare_next_message(self, error: ModelError) -> None:
        """Leave out what is refused from the next message on. Text that the user has seen rules out another try."""
        if error.kind == "rejected" and not error.is_about_account and await self._follows_unanswered():
            self._changes.remedy = _Remedy.UNANSWERED
            await self._compact()
            await self._store_changes()

    async def _build(self, instructions: str | None, tool_choice: str | None) -> Request:
        model, tools = self.model, self._tools.tools()
        appends = self._tools.has_router and model.appends_tools and model.name not in self._refusing_added_tools
        before = Prefix.read(self.window.prefix) if appends and self.window.has_replies else None
        count = before.listed if before and before.listed else len(tools)
        listed = serialised(model.api, tools[:count])
        prefix = Prefix(model.name, digest(instructions), listed.digest, count if appends else None)
        later = serialised(model.api, tools).definitions[count:] if count < len(tools) else []
        added = self.window.added_tools(model.codec)
        is_known = (model, prefix) == self._accepted
        is_stale = not is_known and self.window.is_stale(model, prefix, has_tools=bool(listed.json))
        if is_stale or later[: len(added)] != added:
            await self._compact()
            return await self._build(instructions, tool_choice)
        self._accepted, self.window.prefix = (model, prefix), dumps(prefix)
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
        if error.kind == "halt" or (is_outage and self._attempt.give_up_at):
            return False
        if _is_about_request(error) or (is_unclear and await self._follows_unanswered()):
            return await self._take_next_remedy(_Remedy.FILES if is_outage else _Remedy.ALL)
        return False

    async def _make_room(self, request: Request) -> bool:
        """Leave out some of the earlier tools, text or files, and tell whether there was any."""
        window, changes = self.window, self._changes
        if len(request.tools) > window.size and self._tools.drop_earlier():
            await self._compact()
            return True
        if all(message.role == "user" and message.run_id == self._run_id for message in window.messages):
            return False
        is_first = changes.compacted is None
        await self._shorten()
        if is_first or self.window.is_smaller_than(window):
            return True
        changes.most_files, has_dropped = 0, self._tools.drop_earlier()
        await self._compact(window.size)
        return has_dropped or self.window.is_smaller_than(window)

    async def _take_next_remedy(self, last: _Remedy) -> bool:
        """Go on to the next remedy that changes the history, and tell whether there was one."""
        refused, changes = self.window.as_json(), self._changes
        while self.window.as_json() == refused:
            if (remedy := changes.remedy + 1 if changes.compacted else _Remedy.PLAIN_TEXT) > last:
                return False
            changes.remedy = _Remedy(remedy)
            await self._compact()
        log.warning("The provider refused the history of run %s. It is sent %s.", self._run_id, _HOW[changes.remedy])
        return True

    async def _shorten(self) -> None:
        """Halve the window: its text, and its files."""
        changes = self._changes
        changes.most_files = min(changes.most_files // 2, (self.window.count_files() + 1) // 2)
        await self._compact(self.window.size)

    async def _follows_unanswered(self) -> bool:
        """Tell whether an earlier run has left a message after the model's last answer."""
        conversation = await self._ledger.transact(Needs(), lambda state: state.conversation)
        turns = await self._ledger.read(lambda tx: read_turns(tx, conversation, self._run_id, conversation.summarised))
        return any(turn.is_unanswered for turn in turns)

    async def _compact(self, size: int | None = None) -> None:
        """Replace the window by one message that holds its turns as plain text. Given its `size`, halve that."""

        def look(state: LedgerState) -> tuple[ConversationRow, MessageRow]:
            return state.conversation, state.messages[-1]

        conversation, last = await self._ledger.transact(Needs(last_message=True), look)
        changes, codec = self._changes, self.model.codec
        before = changes.compacted or compaction.Compacted([], conversation.summary, conversation.summarised)
        turns = await self._ledger.read(lambda tx: read_turns(tx, conversation, self._run_id, before.summarised))
        changes.withheld.update(loads(conversation.withheld or "[]"))
        unanswered = [turn.message.position for turn in turns if turn.is_unanswered]
        if changes.remedy >= _Remedy.UNANSWERED:
            changes.withheld.update(unanswered)
        if changes.remedy == _Remedy.ALL and unanswered:  # Two messages in a row have been refused.
            before = compaction.Compacted([], _ALL_REFUSED, unanswered[-1] + 1)
            turns = [turn for turn in turns if turn.is_request or turn.message.position >= before.summarised]
        most_files = changes.most_files if changes.remedy < _Remedy.FILES else 0
        turns = with_latest_files(withholding(turns, changes.withheld), most_files)
        changes.compacted = await compaction.compact(turns, codec, before, size, self._summarise)
        message = history.after(last, self._run_id, "prefix", codec, changes.compacted.items)
        self.window = Window([message], self.window.prefix)

    async def _store_changes(self) -> None:
        if compacted := self._changes.compacted:
            withheld = sorted(position for position in self._changes.withheld if position >= compacted.summarised)

            def store(state: LedgerState) -> None:
                state.add_messages(self.window.last)
                conversation = state.conversation
                conversation.start, conversation.withheld = self.window.last.position, dumps(withheld)
                conversation.summary, conversation.summarised = compacted.summary, compacted.summarised

            await self._ledger.transact(Needs(), store)

    async def _summarise(self, record: str, length: int) -> str:
        request = Request(
            compaction.SUMMARISE.format(length=length), b"", [dumps(self.model.codec.user(record))[1:-1].encode()]
        )
        try:
            reply = await self._meter.ask_for_summary(self._attempt, request)
        except ModelError as error:
            raise error.reworded(f"{_NO_SUMMARY} {error}") from None
        if reply.stop == "end" and reply.text.strip():
            return reply.text.strip()
        if reply.stop == "overflow":
            raise ModelError(f"{_NO_SUMMARY} The summary overflowed the model's context.", "overflow")
        if reply.stop == "cut":
            raise ModelError(f"{_NO_SUMMARY} The summary was cut off. If that repeats, raise the model's max_tokens.")
        raise ModelError(f"{_NO_SUMMARY} The model wrote no summary ({reply.finish or 'no stop reason'}).")


def _is_about_request(error: ModelError) -> bool:
    """Tell whether the provider has refused something in the request."""
    return error.kind == "stale" or (error.kind == "rejected" and error.status >= 400 and not error.is_about_account)
