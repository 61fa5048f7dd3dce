"""What the model is sent of a conversation, held serialised while a run works."""

import json
from collections.abc import Iterable

from callgate.agent.history import items_of
from callgate.gate.views import usage_of
from callgate.ledger.rows import MessageRow
from callgate.models import Model

_FULL = 0.8
_BYTES_A_TOKEN = 3


class Window:
    def __init__(self, messages: Iterable[MessageRow], prefix: str | None) -> None:
        self.messages: list[MessageRow] = []
        self.parts: list[bytes] = []
        self.unsaved: list[MessageRow] = []
        """Sent, and to be stored with the reply to them. If that never comes, they can be made again."""
        self.size = 0
        self.prefix = prefix
        self.extend(messages)

    @property
    def last(self) -> MessageRow:
        return self.messages[-1]

    def extend(self, messages: Iterable[MessageRow]) -> None:
        for message in messages:
            self.messages.append(message)
            self.parts.append((message.items or "").encode())
            self.size += len(self.parts[-1])

    def add_unsaved(self, message: MessageRow) -> None:
        self.unsaved.append(message)
        self.extend([message])

    def is_stale(self, model: Model, prefix: str, has_tools: bool) -> bool:
        """Whether the provider would refuse these messages under `prefix`: model, instructions and tools."""
        if any(message.items is None or message.api != model.api for message in self.messages):
            return True
        replies = [message for message in self.messages if message.role == "assistant"]
        if prefix == self.prefix or not replies:
            return False
        if self.prefix is None or json.loads(self.prefix)[0] != model.name:
            return True
        return any((reply.calls and not has_tools) or model.codec.bound(items_of(reply)) for reply in replies)

    def is_nearly_full(self, model: Model) -> bool:
        """By the provider's own count at the last reply, plus a guess for what came since."""
        if model.context is None:
            return False
        since = 0
        for message, part in zip(reversed(self.messages), reversed(self.parts), strict=True):
            if message.role == "assistant":
                counted = usage_of(message.usage).total_tokens or (self.size - since) // _BYTES_A_TOKEN
                return counted + since // _BYTES_A_TOKEN > model.context * _FULL
            since += len(part)
        return False
