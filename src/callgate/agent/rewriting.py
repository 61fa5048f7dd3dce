"""Rewrite what the model is sent of a conversation, when the provider won't take it as it stands."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Protocol, TypeVar

from callgate.agent import compaction
from callgate.agent.fallback import Attempt
from callgate.agent.meter import Meter
from callgate.agent.turns import read_turns, with_latest_files, withholding
from callgate.agent.window import Window
from callgate.files import MAX_FILES
from callgate.gate import history
from callgate.jsontext import dumps, loads
from callgate.ledger import LedgerState, Needs, Transaction
from callgate.ledger.rows import ConversationRow, MessageRow
from callgate.models import ModelError
from callgate.models.wire import Request

T = TypeVar("T")
log = logging.getLogger("callgate")
_NO_SUMMARY = "The conversation is too long, and could not be summarised."
_ALL_REFUSED = "The provider refuses the earlier messages, so they are left out. Ask the user for what you lack."


class RunLedger(Protocol):
    """The ledger as the owner of a run reaches it."""

    async def transact(self, needs: Needs, work: Callable[[LedgerState], T]) -> T: ...

    async def read(self, work: Callable[[Transaction], T]) -> T: ...


class Remedy(IntEnum):
    """What is tried, in this order, when a provider refuses a history. Each includes those before it."""

    PLAIN_TEXT = auto()
    FILES = auto()
    UNANSWERED = auto()
    ALL = auto()


_HOW = {
    Remedy.PLAIN_TEXT: "again as plain text",
    Remedy.FILES: "without the files of tools and of earlier messages",
    Remedy.UNANSWERED: "without the earlier messages that got no answer",
    Remedy.ALL: "without any earlier message",
}


@dataclass(slots=True)
class Changes:
    """How one attempt has changed the history. It is stored only once the provider has taken it."""

    compacted: compaction.Compacted | None = None
    most_files: int = MAX_FILES
    """How many files may stay, besides those of the run's own message."""
    remedy: Remedy = Remedy.PLAIN_TEXT
    withheld: set[int] = field(default_factory=set)


class Rewriter:
    """Holds a run's window, and replaces it by a plainer or a shorter one."""

    def __init__(self, window: Window, attempt: Attempt, run_id: str, ledger: RunLedger, meter: Meter) -> None:
        self.window, self.attempt, self.changes = window, attempt, Changes()
        self._run_id, self._ledger, self._meter = run_id, ledger, meter

    @contextmanager
    def for_attempt(self, attempt: Attempt) -> Iterator[None]:
        """Begin a model's try at a step. If it fails, the window is left as it was."""
        window, prefix = self.window, self.window.prefix
        self.attempt, self.changes = attempt, Changes()
        try:
            yield
        except ModelError:
            self.window, window.prefix = window, prefix
            raise

    async def take_next_remedy(self, last: Remedy) -> bool:
        """Go on to the next remedy that changes the history, and tell whether there was one."""
        refused, changes = self.window.as_json(), self.changes
        while self.window.as_json() == refused:
            if (remedy := changes.remedy + 1 if changes.compacted else Remedy.PLAIN_TEXT) > last:
                return False
            changes.remedy = Remedy(remedy)
            await self.compact()
        log.warning("The provider refused the history of run %s. It is sent %s.", self._run_id, _HOW[changes.remedy])
        return True

    async def shorten(self) -> None:
        """Halve the window: its text, and its files."""
        changes = self.changes
        changes.most_files = min(changes.most_files // 2, (self.window.count_files() + 1) // 2)
        await self.compact(self.window.size)

    async def follows_unanswered(self) -> bool:
        """Tell whether an earlier run has left a message after the model's last answer."""
        conversation = await self._ledger.transact(Needs(), lambda state: state.conversation)
        turns = await self._ledger.read(lambda tx: read_turns(tx, conversation, self._run_id, conversation.summarised))
        return any(turn.is_unanswered for turn in turns)

    async def compact(self, size: int | None = None) -> None:
        """Replace the window by one message that holds its turns as plain text. Given its `size`, halve that."""

        def look(state: LedgerState) -> tuple[ConversationRow, MessageRow]:
            return state.conversation, state.messages[-1]

        conversation, last = await self._ledger.transact(Needs(last_message=True), look)
        changes, codec = self.changes, self.attempt.model.codec
        before = changes.compacted or compaction.Compacted([], conversation.summary, conversation.summarised)
        turns = await self._ledger.read(lambda tx: read_turns(tx, conversation, self._run_id, before.summarised))
        changes.withheld.update(loads(conversation.withheld or "[]"))
        unanswered = [turn.message.position for turn in turns if turn.is_unanswered]
        if changes.remedy >= Remedy.UNANSWERED:
            changes.withheld.update(unanswered)
        if changes.remedy == Remedy.ALL and unanswered:  # Two messages in a row have been refused.
            before = compaction.Compacted([], _ALL_REFUSED, unanswered[-1] + 1)
            turns = [turn for turn in turns if turn.is_request or turn.message.position >= before.summarised]
        most_files = changes.most_files if changes.remedy < Remedy.FILES else 0
        turns = with_latest_files(withholding(turns, changes.withheld), most_files)
        changes.compacted = await compaction.compact(turns, codec, before, size, self._summarise)
        message = history.after(last, self._run_id, "prefix", codec, changes.compacted.items)
        self.window = Window([message], self.window.prefix)

    async def store_changes(self) -> None:
        if compacted := self.changes.compacted:
            withheld = sorted(position for position in self.changes.withheld if position >= compacted.summarised)

            def store(state: LedgerState) -> None:
                state.add_messages(self.window.last)
                conversation = state.conversation
                conversation.start, conversation.withheld = self.window.last.position, dumps(withheld)
                conversation.summary, conversation.summarised = compacted.summary, compacted.summarised

            await self._ledger.transact(Needs(), store)

    async def _summarise(self, record: str, length: int) -> str:
        request = Request(
            compaction.SUMMARISE.format(length=length),
            b"",
            [dumps(self.attempt.model.codec.user(record))[1:-1].encode()],
        )
        try:
            reply = await self._meter.ask_for_summary(self.attempt, request)
        except ModelError as error:
            raise error.reworded(f"{_NO_SUMMARY} {error}") from None
        if reply.stop == "end" and reply.text.strip():
            return reply.text.strip()
        if reply.stop == "overflow":
            raise ModelError(f"{_NO_SUMMARY} The summary overflowed the model's context.", "overflow")
        if reply.stop == "cut":
            raise ModelError(f"{_NO_SUMMARY} The summary was cut off. If that repeats, raise the model's max_tokens.")
        raise ModelError(f"{_NO_SUMMARY} The model wrote no summary ({reply.finish or 'no stop reason'}).")
