"""A stream's events, put together as the body that an unstreamed request gives."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from callgate.models.failures import raise_if_error
from callgate.models.payload import Unparsed, as_count, as_object, as_objects, as_text, load
from callgate.models.wire import Api, Item


class Assembler(Protocol):
    def add(self, event: Item) -> str:
        """Take one event, and give the text in it that a person should see."""

    def body(self) -> Item | None:
        """The response, or None if the stream ended early."""


class ResponsesAssembler:
    def __init__(self) -> None:
        self._items: list[tuple[int, Any]] = []
        self._response: Item | None = None

    def add(self, event: Item) -> str:
        kind = event.get("type")
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            return as_text(event.get("delta"))
        if kind == "response.output_item.done":
            self._items.append((as_count(event.get("output_index")), event.get("item")))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._response = as_object(event.get("response"))
        return ""

    def body(self) -> Item | None:
        if self._response is None or self._response.get("output"):
            return self._response
        # Some servers leave the items out of the last event.
        return {
            **self._response,
            "output": [item for _, item in sorted(self._items, key=lambda each: each[0])],
        }


class _Pieces:
    """An object that arrives in parts."""

    def __init__(self) -> None:
        self.fields: Item = {}
        self._texts: dict[str, list[str]] = {}

    def append(self, key: str, text: str) -> None:
        self._texts.setdefault(key, []).append(text)

    def extend(self, key: str, values: list[Any]) -> None:
        if not isinstance(self.fields.get(key), list):
            self.fields[key] = []
        self.fields[key] += values

    def put(self, key: str, value: Any) -> None:
        """Never overwrite a value with an empty one."""
        if isinstance(value, dict) and isinstance(self.fields.get(key), dict):
            self.fields[key] = {**self.fields[key], **value}
        elif value or key not in self.fields:
            self.fields[key] = value

    def whole(self) -> Item:
        joined = {key: _rejoined(as_text(self.fields.get(key)), parts) for key, parts in self._texts.items()}
        return {**self.fields, **joined}


def _rejoined(start: str, parts: list[str]) -> str:
    # Through UTF-16, since a server may split a surrogate pair between two events.
    return (start + "".join(parts)).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


@dataclass
class _ChatCall:
    entry: _Pieces = field(default_factory=_Pieces)
    function: _Pieces = field(default_factory=_Pieces)
    named: bool = False


class ChatAssembler:
    _JOINED = ("content", "refusal", "reasoning_content", "reasoning")

    def __init__(self) -> None:
        self._top = _Pieces()
        self._message = _Pieces()
        self._calls: list[_ChatCall] = []
        self._by_index: dict[int, _ChatCall] = {}
        self._by_id: dict[str, _ChatCall] = {}
        self._finish: Any = None

    def add(self, event: Item) -> str:
        for key in ("id", "model", "created", "usage"):
            if event.get(key):
                self._top.fields[key] = event[key]
        choice = next((each for each in as_objects(event.get("choices")) if not each.get("index")), {})
        raise_if_error(choice)
        # A later, milder reason must not hide that the turn was cut off.
        if choice.get("finish_reason") and self._finish in (None, "stop", "tool_calls"):
            self._finish = choice["finish_reason"]
        delta = as_object(choice.get("delta"))
        for key, value in delta.items():
            if key == "tool_calls":
                for entry in as_objects(value):
                    self._add_call(entry)
            elif key in self._JOINED and isinstance(value, str):
                self._message.append(key, value)
            elif isinstance(value, list):
                self._message.extend(key, value)
            else:
                self._message.put(key, value)
        return as_text(delta.get("content")) + as_text(delta.get("refusal"))

    def _add_call(self, entry: Item) -> None:
        function = as_object(entry.get("function"))
        index = entry["index"] if type(entry.get("index")) is int else None
        call_id = as_text(entry.get("id"))
        call = self._continued(index, call_id, function)
        if call is None:
            call = _ChatCall()
            self._calls.append(call)
        if index is not None:
            self._by_index[index] = call
        if call_id:
            self._by_id[call_id] = call
        call.named = call.named or bool(function.get("name"))
        for key, value in entry.items():
            if key not in ("index", "function"):
                call.entry.put(key, value)
        for key, value in function.items():
            if key == "arguments" and isinstance(value, str) and value:
                call.function.append(key, value)
            else:
                call.function.put(key, value)

    def _continued(self, index: int | None, call_id: str, function: Item) -> _ChatCall | None:
        """The call that a delta belongs to. Servers repeat or leave out ids, indexes or both."""
        if not self._calls or (index is not None and index not in self._by_index):
            # Only a signature or more arguments, under no known index, can't open a call.
            opens = call_id or function.get("name") or not self._calls
            return None if opens else self._calls[-1]
        call = self._calls[-1] if index is None else self._by_index[index]
        if call_id and call.entry.fields.get("id") and call.entry.fields["id"] != call_id:
            if call_id not in self._by_id:
                return None
            call = self._by_id[call_id]
        if call.named and function.get("name") and _starts_again(call.function.whole(), function):
            return None
        return call

    def body(self) -> Item | None:
        if self._finish is None:
            return None
        message = {"role": "assistant", "content": None, **self._message.whole()}
        if self._calls:
            message["tool_calls"] = [{**call.entry.whole(), "function": call.function.whole()} for call in self._calls]
        choice = {"index": 0, "message": message, "finish_reason": self._finish}
        return {**self._top.whole(), "object": "chat.completion", "choices": [choice]}


def _starts_again(so_far: Item, function: Item) -> bool:
    """Whether a delta with a name opens a second call, or is from a server that names every piece."""
    if function["name"] != so_far.get("name"):
        return True
    arguments = so_far.get("arguments")
    if not isinstance(arguments, str):
        return arguments is not None
    if not arguments.rstrip().endswith("}") or isinstance(_parsed(arguments), Unparsed):
        return False
    return bool(function.get("arguments"))


def _parsed(text: str) -> Any:
    try:
        return load(text.encode(errors="surrogatepass"))
    except ValueError:
        return Unparsed(text)


class AnthropicAssembler:
    def __init__(self) -> None:
        self._message: Item = {}
        self._usage: Item = {}
        self._blocks: list[_Pieces] = []
        self._by_index: dict[int, _Pieces] = {}
        self._stopped = False

    def add(self, event: Item) -> str:
        kind, index = event.get("type"), as_count(event.get("index"))
        if kind == "message_start":
            self._message = dict(as_object(event.get("message")))
            self._usage = dict(as_object(self._message.get("usage")))
        elif kind == "content_block_start":
            block = self._by_index[index] = _Pieces()
            block.fields.update(as_object(event.get("content_block")))
            self._blocks.append(block)
            return as_text(block.fields.get("text"))
        elif kind == "content_block_delta" and index in self._by_index:
            return _add_delta(self._by_index[index], as_object(event.get("delta")))
        elif kind == "message_delta":
            self._message.update(_given(event.get("delta")))
            self._usage.update(_given(event.get("usage")))  # a running total
        elif kind == "message_stop":
            self._stopped = True
        return ""

    def body(self) -> Item | None:
        if not self._stopped:
            return None
        blocks = [block.whole() for block in self._blocks]
        for block in blocks:
            if text := as_text(block.pop("partial_json", "")).strip():
                block["input"] = _parsed(text)
            if block.get("type") != "tool_use" and isinstance(block.get("input"), Unparsed):
                block["input"] = {}
        return {**self._message, "content": blocks, "usage": self._usage}


def _given(fields: Any) -> Item:
    return {key: value for key, value in as_object(fields).items() if value is not None}


def _add_delta(block: _Pieces, delta: Item) -> str:
    for key in ("text", "thinking", "partial_json"):
        if isinstance(delta.get(key), str):
            block.append(key, delta[key])
    if "signature" in delta:
        block.put("signature", delta["signature"])
    if "citation" in delta:
        block.extend("citations", [delta["citation"]])
    return as_text(delta.get("text"))


ASSEMBLERS: dict[Api, type[Assembler]] = {
    "responses": ResponsesAssembler,
    "chat": ChatAssembler,
    "anthropic": AnthropicAssembler,
}
