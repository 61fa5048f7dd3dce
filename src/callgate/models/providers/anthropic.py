"""Write, read and stream Anthropic's Messages format."""

from collections.abc import Sequence
from typing import Any

from callgate.jsontext import storable
from callgate.models import untrusted
from callgate.models.failures import raise_if_error
from callgate.models.offers import anthropic_tools
from callgate.models.payload import (
    Unparsed,
    WithDigits,
    arguments_from_value,
    as_count,
    as_id,
    as_label,
    as_object,
    as_objects,
    as_text,
    member,
    readable,
    request_body,
    without_nulls,
)
from callgate.models.providers.counts import is_at_cap
from callgate.models.providers.deltas import PartialObject, parse_streamed_json
from callgate.models.size import ValueCount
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

_STOP_REASONS: dict[str, Stop] = {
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
_TOOL_CHOICES = {"auto": {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}
_NEVER_NULL = {"caller", "toolset_name", "parsed_output"}


class AnthropicCodec:
    api: Api = "anthropic"

    def definitions(self, tools: Sequence[Definition]) -> list[Item]:
        return anthropic_tools(tools)

    def add_tools(self, definitions: Sequence[Item]) -> list[Item]:
        # Each tool is added in full. Adding it by name would need the whole catalogue in every request.
        tools = [{"type": "tool_definition", "definition": definition} for definition in definitions]
        blocks = [{"type": "tool_addition", "tool": tool} for tool in tools]
        return [{"role": "system", "content": blocks}] if blocks else []

    def added_tools(self, items: Sequence[Item]) -> list[Item]:
        return [block["tool"]["definition"] for item in items for block in item["content"]]

    def user(self, content: str | Sequence[Item]) -> list[Item]:
        return [{"role": "user", "content": _never_blank(content) if isinstance(content, str) else list(content)}]

    def assistant(self, text: str) -> list[Item]:
        return [{"role": "assistant", "content": _never_blank(text)}]

    def results(self, results: Sequence[WireResult]) -> list[Item]:
        return [{"role": "user", "content": [_result_block(each) for each in results]}] if results else []

    def body(self, fields: bytes, request: Request) -> bytes:
        members = [fields]
        if request.instructions and request.instructions.strip():
            members.append(member("system", request.instructions))
        if request.tools not in (b"", b"[]"):
            members.append(b'"tools":' + request.tools)
            if choice := request.tool_choice:
                members.append(member("tool_choice", _TOOL_CHOICES.get(choice, {"type": "tool", "name": choice})))
        return request_body(members, b"messages", request.history)

    def assembler(self) -> Assembler:
        return AnthropicAssembler()

    def decode(self, body: Item, max_tokens: int | None = None) -> Reply:
        raise_if_error(body)
        if not isinstance(body.get("content"), list):
            raise ModelError("The server's answer has no `content`. Does it speak Anthropic's Messages format?")
        given = as_objects(body["content"])
        text = storable("".join(as_text(block.get("text")) for block in given if block.get("type") == "text"))
        blocks = [without_nulls(block, _NEVER_NULL) for block in given if not _is_blank_text(block)]
        calls = [_read_and_repair_call(block) for block in blocks if block.get("type") == "tool_use"]
        counts = as_object(body.get("usage"))
        # The counts leave out a compaction, and add up the other steps. The cap holds for each step.
        steps = as_objects(counts.get("iterations"))
        usage = sum((_usage(step) for step in steps if step.get("type") == "compaction"), _usage(counts))
        finish = as_label(body.get("stop_reason"))

        stop = _STOP_REASONS.get(finish, "cut")
        if stop == "calls" and not calls:
            stop = "end"
        elif stop == "calls" and is_at_cap(_usage(steps[-1] if steps else counts), max_tokens):
            stop = "cut"
        elif finish == "compaction" and any(block.get("type") == "compaction" for block in blocks):
            stop = "pause"

        items: list[Item] = [{"role": "assistant", "content": blocks}]
        if not _can_send_back(blocks, stop):
            items, calls = [], []
        model, source = as_label(body.get("model")), untrusted.in_parts(given) or untrusted.in_metadata(body)
        return Reply(as_id(body.get("id")), items, text, calls, stop, finish, model, usage, source)

    def history_items(self, reply: Reply, ids: Sequence[str]) -> list[Item]:
        if not reply.calls:
            return list(reply.items)
        (message,) = reply.items
        remaining_ids = iter(ids)
        blocks = [
            {**block, "id": next(remaining_ids)} if block.get("type") == "tool_use" else block
            for block in message["content"]
        ]
        return [{**message, "content": blocks}]

    def text(self, items: Sequence[Item]) -> str:
        return storable("\n".join(filter(None, (readable(item.get("content")) for item in items))))

    def depends_on_prefix(self, items: Sequence[Item]) -> bool:
        blocks = (block for item in items for block in as_objects(item.get("content")))
        return any(block.get("type") in ("thinking", "redacted_thinking") for block in blocks)


def _never_blank(text: str) -> str:
    """Replace blank text, which the API refuses, with a placeholder."""
    return text if text.strip() else "(empty)"


def _result_block(result: WireResult) -> Item:
    text = _never_blank(result.text)
    content = [{"type": "text", "text": text}, *result.files] if result.files else text
    block: Item = {"type": "tool_result", "tool_use_id": result.id, "content": content}
    if result.error:
        block["is_error"] = True
    return block


def _is_blank_text(block: Item) -> bool:
    """Tell whether a block is blank text. The API can return such a block, but refuses it in a request."""
    return block.get("type") == "text" and not as_text(block.get("text")).strip()


def _read_and_repair_call(block: Item) -> WireCall:
    """Read a call from its block, and repair the block in place so that the API will accept it back."""
    name = as_label(block.get("name"))
    if block.get("toolset_name"):
        name = f"{as_label(block['toolset_name'])}.{name}"
    arguments = arguments_from_value(block.get("input", {}))
    block["name"] = as_text(block.get("name")) or "unnamed"
    if not isinstance(arguments, WithDigits):
        block["input"] = arguments if isinstance(arguments, dict) else {}
    return WireCall(as_id(block.get("id")), name, arguments)


def _can_send_back(blocks: list[Item], stop: Stop) -> bool:
    """Tell whether a reply's blocks can go into the history."""
    if stop == "pause":
        return bool(blocks)
    if stop == "discard":
        return False
    # Only compatible servers leave thinking unsigned in a complete reply, and they accept it back unsigned.
    unsigned = any(block.get("type") == "thinking" and not block.get("signature") for block in blocks)
    if unsigned and stop not in ("calls", "end"):
        return False
    return any(block.get("type") in ("text", "tool_use", "compaction") for block in blocks)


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
        self._count = ValueCount()

    def add(self, event: Item) -> str:
        kind, index = event.get("type"), as_count(event.get("index"))
        if kind == "message_start":
            self._message = dict(as_object(event.get("message")))
            self._usage = dict(as_object(self._message.get("usage")))
        elif kind == "content_block_start":
            block = self._by_index[index] = PartialObject(self._count)
            self._count.add_value(event)
            block.fields.update(as_object(event.get("content_block")))
            self._blocks.append(block)
            return as_text(block.fields.get("text"))
        elif kind == "content_block_delta" and index in self._by_index:
            return _add_delta(self._by_index[index], as_object(event.get("delta")))
        elif kind == "message_delta":
            self._count.add_value(event)
            self._message.update(_non_null_fields(event.get("delta")))
            self._usage.update(_non_null_fields(event.get("usage")))  # Each event has the running total.
        elif kind == "message_stop":
            self._stopped = True
        return ""

    def end(self) -> None:
        pass

    def body(self) -> Item | None:
        if not self._stopped:
            return None
        blocks = [block.assemble() for block in self._blocks]
        for block in blocks:
            if text := as_text(block.pop("partial_json", "")).strip():
                block["input"] = parse_streamed_json(text)
                self._count.add_value(block["input"])
            if block.get("type") != "tool_use" and isinstance(block.get("input"), Unparsed):
                block["input"] = {}
        # A call that the provider's own code makes comes whole in the first event.
        content = [*as_objects(self._message.get("content")), *blocks]
        return {**self._message, "content": content, "usage": self._usage}


def _non_null_fields(fields: Any) -> Item:
    return {key: value for key, value in as_object(fields).items() if value is not None}


def _add_delta(block: PartialObject, delta: Item) -> str:
    for key in ("text", "thinking", "partial_json", "content"):
        if isinstance(delta.get(key), str):
            block.append_text(key, delta[key])
    for key in ("signature", "encrypted_content"):
        if key in delta:
            block.merge(key, delta[key])
    if "citation" in delta:
        block.extend_list("citations", [delta["citation"]])
    return as_text(delta.get("text"))
