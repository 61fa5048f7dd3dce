"""What the model is sent of a conversation, held serialised while a run works."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from callgate.files import MAX_FILE_BYTES
from callgate.gate import files
from callgate.gate.history import items_of
from callgate.gate.views import usage_of
from callgate.jsontext import dumps
from callgate.ledger.rows import MessageRow
from callgate.models import Model, attachments
from callgate.models.wire import Codec, Item

_FULL, _WORTH_COMPACTING = 0.8, 0.1
_BYTES_A_TOKEN = 3


class Prefix(NamedTuple):
    """What a request starts with, ahead of its messages."""

    model: str
    instructions: str
    tools: str
    listed: int | None
    """How many of the offered tools are in its list, where later ones are added among the messages."""

    @classmethod
    def read(cls, stored: str | None) -> "Prefix | None":
        return cls(*json.loads(stored)) if stored else None


class Window:
    def __init__(self, messages: Iterable[MessageRow], prefix: str | None) -> None:
        self.messages: list[MessageRow] = []
        self.parts: list[bytes] = []
        self.unsaved: list[MessageRow] = []
        """These are stored with the reply to them. If that never comes, they can be made again."""
        self.size = 0
        """The bytes of the messages as they are stored, so without their files."""
        self._file_bytes = 0
        self._with_references: list[int] = []
        """The indexes of the parts whose files are yet to be filled in."""
        self.prefix = prefix
        self.extend(messages)

    @property
    def last(self) -> MessageRow:
        return self.messages[-1]

    @property
    def has_replies(self) -> bool:
        return any(message.role == "assistant" for message in self.messages)

    @property
    def has_too_large_files(self) -> bool:
        """Tell whether the files are more than a compaction keeps: a run's own message, and as much of the rest."""
        return self._file_bytes > 2 * MAX_FILE_BYTES

    def added_tools(self, codec: Codec) -> list[Item]:
        offers = [message for message in self.messages if message.role == "offer" and message.api == codec.api]
        return [tool for message in offers for tool in codec.added_tools(items_of(message))]

    def extend(self, messages: Iterable[MessageRow]) -> None:
        for message in messages:
            if files.has_references(message):
                self._with_references.append(len(self.parts))
                self._file_bytes += sum(each["bytes"] for each in attachments.references_in(items_of(message)))
            self.messages.append(message)
            self.parts.append((message.items or "").encode())
            self.size += len(self.parts[-1])

    def add_unsaved(self, message: MessageRow) -> None:
        self.unsaved.append(message)
        self.extend([message])

    async def fill_in_files(self, read: files.Read) -> None:
        """Put the provider's own image and PDF parts in the place of the references that are new."""
        while self._with_references:
            index = self._with_references[-1]
            self.parts[index] = dumps(await files.items_of(read, self.messages[index]))[1:-1].encode()
            self._with_references.pop()

    def count_files(self) -> int:
        return sum(attachments.count_in(items_of(m)) for m in self.messages if m.role != "assistant")

    def is_smaller_than(self, other: "Window") -> bool:
        return self.size < other.size or self.count_files() < other.count_files()

    def as_json(self) -> str:
        return ",".join(message.items or "" for message in self.messages)

    def is_stale(self, model: Model, prefix: Prefix, *, has_tools: bool) -> bool:
        """Tell whether the provider would refuse these messages under `prefix`."""
        if any(message.items is None or message.api != model.api for message in self.messages):
            return True
        replies = [message for message in self.messages if message.role == "assistant"]
        before = Prefix.read(self.prefix)
        if not replies or (before and before._replace(listed=prefix.listed) == prefix):
            return False
        if before is None or before.model != model.name:
            return True
        return any(
            (reply.calls and not has_tools) or model.codec.depends_on_prefix(items_of(reply)) for reply in replies
        )

    def is_nearly_full(self, model: Model) -> bool:
        """Tell by the provider's own count of tokens at the last reply, plus a guess for what came since."""
        # Where instructions and tools take nearly all of the context, a summary at each step would gain nothing.
        if model.context is None or self.size // _BYTES_A_TOKEN < model.context * _WORTH_COMPACTING:
            return False
        since = 0
        for message in reversed(self.messages):
            if message.role == "assistant":
                counted = usage_of(message.usage).total_tokens or (self.size - since) // _BYTES_A_TOKEN
                return counted + since // _BYTES_A_TOKEN > model.context * _FULL
            since += len((message.items or "").encode())
        return False
