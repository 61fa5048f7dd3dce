"""Anthropic's Messages format."""

from collections.abc import Sequence
from typing import Any

from callgate.jsontext import storable
from callgate.models.failures import raise_if_error
from callgate.models.offers import anthropic_tools
from callgate.models.payload import (
    Unparsed,
    as_count,
    as_id,
    as_object,
    as_objects,
    as_text,
    as_word,
    member,
    parsed_arguments,
    readable,
    request_body,
    without_nulls,
)
from callgate.models.providers.deltas import PartialObject, parse_streamed_json
from callgate.models.wire import (
    Api,
    Assembler,
    Definition,
    Item,
    ModelError,
    Reply,
    Request,
    Stop,
    Usage,
    WireCall,
    WireResult,
)

_STOPS: dict[str, Stop] = {
    "tool_use": "calls",
    "end_turn": "end",
    "stop_sequence": "end",
    "refusal": "refused",
    "pause_turn": "pause",
    "schema_enforcement_failed": "discard",
    "model_context_window_exceeded": "overflow",
}
INLINE_TOOLS = "inline-tools-2026-09-15"
"""The beta that `add_tools` needs."""
_CHOICES = {"auto": {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}
_NEVER_NULL = {"caller", "toolset_name", "parsed_output"}


class AnthropicCodec:
    api: Api = "anthropic"

    def definitions(self, tools: Sequence[Definition]) -> list[Item]:
        return anthropic_tools(tools)

    def add_tools(self, definitions: Sequence[Item]) -> list[Item]:
        """By value: a reference would need the whole catalogue declared in each request."""
        tools = [{"type": "tool_definition", "definition": definition} for definition in definitions]
        blocks = [{"type": "tool_addition", "tool": tool} for tool in tools]
        return [{"role": "system", "content": blocks}] if blocks else []

    def added_tools(self, items: Sequence[Item]) -> list[Item]:
        return [block["tool"]["definition"] for item in items for block in item["content"]]

    def user(self, content: str | Sequence[Item]) -> list[Item]:
        return [{"role": "user", "content": _filled(content) if isinstance(content, str) else list(content)}]

    def assistant(self, text: str) -> list[Item]:
        return [{"role": "assistant", "content": _filled(text)}]

    def results(self, results: Sequence[WireResult]) -> list[Item]:
        return [{"role": "user", "content": [_result(each) for each in results]}] if results else []

    def body(self, fields: bytes, request: Request) -> bytes:
        members = [fields]
        if request.instructions and request.instructions.strip():
            members.append(member("system", request.instructions))
        if request.tools not in (b"", b"[]"):
            members.append(b'"tools":' + request.tools)
            if choice := request.tool_choice:
                members.append(member("tool_choice", _CHOICES.get(choice, {"type": "tool", "name": choice})))
        return request_body(members, b"messages", request.history)

    def assembler(self) -> Assembler:
        return AnthropicAssembler()

    def decode(self, body: Item, max_tokens: int | None = None) -> Reply:
        raise_if_error(body)
        if not isinstance(body.get("content"), list):
            raise ModelError("The server's answer has no `content`. Does it speak Anthropic's Messages format?")
        given = as_objects(body["content"])
        text = storable("".join(as_text(block.get("text")) for block in given if block.get("type") == "text"))
        blocks = [without_nulls(block, _NEVER_NULL) for block in given if not _blank(block)]
        calls = [_take_call(block) for block in blocks if block.get("type") == "tool_use"]
        usage = _usage(as_object(body.get("usage")))
        finish = as_word(body.get("stop_reason"))

        stop = _STOPS.get(finish, "cut")
        if stop == "calls" and not calls:
            stop = "end"
        elif stop == "calls" and max_tokens and usage.output_tokens >= max_tokens:
            stop = "cut"

        items: list[Item] = [{"role": "assistant", "content": blocks}]
        if not _sendable(blocks, stop):
            items, calls = [], []
        return Reply(as_id(body.get("id")), items, text, calls, stop, finish, as_word(body.get("model")), usage)

    def replay(self, reply: Reply, ids: Sequence[str]) -> list[Item]:
        if not reply.calls:
            return list(reply.items)
        (message,) = reply.items
        left = iter(ids)
        blocks = [
            {**block, "id": next(left)} if block.get("type") == "tool_use" else block for block in message["content"]
        ]
        return [{**message, "content": blocks}]

    def text(self, items: Sequence[Item]) -> str:
        return storable("\n".join(filter(None, (readable(item.get("content")) for item in items))))

    def bound(self, items: Sequence[Item]) -> bool:
        blocks = (block for item in items for block in as_objects(item.get("content")))
        return any(block.get("type") in ("thinking", "redacted_thinking") for block in blocks)


def _filled(text: str) -> str:
    return text if text.strip() else "(empty)"


def _result(result: WireResult) -> Item:
    block: Item = {"type": "tool_result", "tool_use_id": result.id, "content": _filled(result.text)}
    if result.error:
        block["is_error"] = True
    return block


def _blank(block: Item) -> bool:
    """The API can write a blank text block, but refuses to read one."""
    return block.get("type") == "text" and not as_text(block.get("text")).strip()


def _take_call(block: Item) -> WireCall:
    """Read a call, and leave our copy of its block fit to go back."""
    name = as_word(block.get("name"))
    if block.get("toolset_name"):
        name = f"{as_word(block['toolset_name'])}.{name}"
    arguments = parsed_arguments(block.get("input", {}))
    block["name"] = as_text(block.get("name")) or "unnamed"
    block["input"] = arguments if isinstance(arguments, dict) else {}
    return WireCall(as_id(block.get("id")), name, arguments)


def _sendable(blocks: list[Item], stop: Stop) -> bool:
    if stop == "pause":
        return bool(blocks)
    if stop == "discard":
        return False
    # In a whole turn, thinking is unsigned only on a compatible server, which takes it back so.
    unsigned = any(block.get("type") == "thinking" and not block.get("signature") for block in blocks)
    if unsigned and stop not in ("calls", "end"):
        return False
    return any(block.get("type") in ("text", "tool_use") for block in blocks)


def _usage(usage: Item) -> Usage:
    read = as_count(usage.get("cache_read_input_tokens"))
    written = as_count(usage.get("cache_creation_input_tokens"))
    return Usage(
        as_count(usage.get("input_tokens")) + read + written,
        as_count(usage.get("output_tokens")),
        read,
        written,
        as_count(as_object(usage.get("output_tokens_details")).get("thinking_tokens")),
    )


class AnthropicAssembler:
    def __init__(self) -> None:
        self._message: Item = {}
        self._usage: Item = {}
        self._blocks: list[PartialObject] = []
        self._by_index: dict[int, PartialObject] = {}
        self._stopped = False

    def add(self, event: Item) -> str:
        kind, index = event.get("type"), as_count(event.get("index"))
        if kind == "message_start":
            self._message = dict(as_object(event.get("message")))
            self._usage = dict(as_object(self._message.get("usage")))
        elif kind == "content_block_start":
            block = self._by_index[index] = PartialObject()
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
        blocks = [block.assemble() for block in self._blocks]
        for block in blocks:
            if text := as_text(block.pop("partial_json", "")).strip():
                block["input"] = parse_streamed_json(text)
            if block.get("type") != "tool_use" and isinstance(block.get("input"), Unparsed):
                block["input"] = {}
        return {**self._message, "content": blocks, "usage": self._usage}


def _given(fields: Any) -> Item:
    return {key: value for key, value in as_object(fields).items() if value is not None}


def _add_delta(block: PartialObject, delta: Item) -> str:
    for key in ("text", "thinking", "partial_json"):
        if isinstance(delta.get(key), str):
            block.append_text(key, delta[key])
    if "signature" in delta:
        block.merge("signature", delta["signature"])
    if "citation" in delta:
        block.extend_list("citations", [delta["citation"]])
    return as_text(delta.get("text"))
