"""Write, read and stream OpenAI's Responses format."""

from collections.abc import Sequence
from typing import Any

from callgate.jsontext import dumps, storable
from callgate.models import untrusted
from callgate.models.failures import raise_if_error
from callgate.models.offers import openai_function
from callgate.models.payload import (
    arguments_from_text,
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
from callgate.models.providers.counts import is_at_cap, with_hidden_reasoning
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

_NEVER_NULL = {"id", "status", "namespace", "async_", "content", "logprobs", "created_by", "parsed"}


class ResponsesCodec:
    api: Api = "responses"

    def definitions(self, tools: Sequence[Definition]) -> list[Item]:
        return [{"type": "function", **openai_function(tool)} for tool in tools]

    def add_tools(self, definitions: Sequence[Item]) -> list[Item]:
        return [{"type": "additional_tools", "role": "developer", "tools": list(definitions)}] if definitions else []

    def added_tools(self, items: Sequence[Item]) -> list[Item]:
        return [tool for item in items for tool in item["tools"]]

    def user(self, content: str | Sequence[Item]) -> list[Item]:
        return [{"role": "user", "content": content if isinstance(content, str) else list(content)}]

    def assistant(self, text: str) -> list[Item]:
        return [{"role": "assistant", "content": text}]

    def results(self, results: Sequence[WireResult]) -> list[Item]:
        return [{"type": "function_call_output", "call_id": each.id, "output": _output(each)} for each in results]

    def body(self, fields: bytes, request: Request) -> bytes:
        members = [fields]
        if request.instructions:
            members.append(member("instructions", request.instructions))
        if request.tools not in (b"", b"[]"):
            members.append(b'"tools":' + request.tools)
            if choice := request.tool_choice:
                named = choice not in ("auto", "none", "required")
                members.append(member("tool_choice", {"type": "function", "name": choice} if named else choice))
        return request_body(members, b"input", request.history)

    def assembler(self) -> Assembler:
        return ResponsesAssembler()

    def decode(self, body: Item, max_tokens: int | None = None) -> Reply:
        raise_if_error(body)
        if not isinstance(body.get("output"), list):
            raise ModelError("The server's answer has no `output`. Does it speak OpenAI's Responses format?")
        items = [_clean_item(item) for item in as_objects(body["output"])]
        calls = [_read_call(item) for item in items if item.get("type") == "function_call"]
        messages = [item for item in items if item.get("type") == "message"]
        text, source = _answer_text(messages), untrusted.in_parts(items) or untrusted.in_metadata(body)
        usage = _usage(as_object(body.get("usage")))
        finish = as_label(as_object(body.get("incomplete_details")).get("reason") or body.get("status"))

        stop: Stop = "calls" if calls else "end"
        if finish == "content_filter" or any(_is_refusal(message) for message in messages):
            stop = "refused"
        elif not _is_complete(body, items) or is_at_cap(usage, max_tokens):
            stop = "cut"

        # The API refuses a reasoning item that is not followed by the item it led to.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        if not calls and not text and not any(item.get("type") == "compaction" for item in items):
            items = []
        model = as_label(body.get("model"))
        return Reply(as_id(body.get("id")), items, text, calls, stop, finish, model, usage, source)

    def history_items(self, reply: Reply, ids: Sequence[str]) -> list[Item]:
        calls = zip(reply.calls, ids, strict=True)
        return [
            _call_for_history(item, *next(calls)) if item.get("type") == "function_call" else item
            for item in reply.items
        ]

    def text(self, items: Sequence[Item]) -> str:
        return storable("\n".join(filter(None, map(_item_text, items))))

    def depends_on_prefix(self, items: Sequence[Item]) -> bool:
        return False


def _output(result: WireResult) -> str | list[Item]:
    return [{"type": "input_text", "text": result.text}, *result.files] if result.files else result.text


def _clean_item(item: Item) -> Item:
    """Copy an output item without the fields that the API would refuse in a request."""
    item = without_nulls(item, _NEVER_NULL)
    # The SDK adds `parsed_arguments` and `async_`, and the API knows neither.
    item.pop("parsed_arguments", None)
    if "async_" in item:
        item["async"] = item.pop("async_")
    if item.get("type") == "message" and "content" in item and isinstance(item["content"], list):
        item["content"] = [without_nulls(part, _NEVER_NULL) for part in as_objects(item["content"])]
    return item


def _read_call(item: Item) -> WireCall:
    name = as_label(item.get("name"))
    # OpenAI gives a tool that was added among the messages a namespace of the tool's own name.
    if item.get("namespace") and item["namespace"] != item.get("name"):
        name = f"{as_label(item['namespace'])}.{name}"
    return WireCall(as_id(item.get("call_id")), name, arguments_from_text(item.get("arguments")))


def _call_for_history(item: Item, call: WireCall, call_id: str) -> Item:
    arguments = call.arguments if isinstance(call.arguments, str) else dumps(call.arguments)
    return {
        **item,
        "call_id": call_id,
        "name": as_text(item.get("name")) or "unnamed",
        "arguments": arguments,
    }


def _answer_text(messages: list[Item]) -> str:
    """Join the text of the messages that are marked as the final answer, or of all if none is."""
    final = [message for message in messages if message.get("phase") == "final_answer"]
    return storable("".join(_message_text(message) for message in final or messages))


def _message_text(message: Item) -> str:
    content = message.get("content")
    parts = (as_text(part.get("text")) or as_text(part.get("refusal")) for part in as_objects(content))
    return as_text(content) or "".join(parts)


def _is_refusal(message: Item) -> bool:
    return any(part.get("type") == "refusal" for part in as_objects(message.get("content")))


def _is_complete(body: Item, items: list[Item]) -> bool:
    statuses = (item.get("status", "completed") for item in items if item.get("type") == "function_call")
    if as_object(body.get("incomplete_details")).get("reason"):
        return False
    return body.get("status") == "completed" and all(status == "completed" for status in statuses)


def _item_text(item: Item) -> str:
    if item.get("type") == "function_call_output":
        return readable(item.get("output"))
    return readable(item.get("content")) if "role" in item else ""


def _usage(usage: Item) -> Usage:
    details = as_object(usage.get("input_tokens_details"))
    counted = Usage(
        as_count(usage.get("input_tokens")),
        as_count(usage.get("output_tokens")),
        as_count(details.get("cached_tokens")),
        as_count(details.get("cache_write_tokens")),
        as_count(as_object(usage.get("output_tokens_details")).get("reasoning_tokens")),
    )
    return with_hidden_reasoning(counted, usage)


class ResponsesAssembler:
    def __init__(self) -> None:
        self._items: list[tuple[int, Any]] = []
        self._response: Item | None = None
        self._count = ValueCount()

    def add(self, event: Item) -> str:
        kind = event.get("type")
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            return as_text(event.get("delta"))
        if kind == "response.output_item.done":
            self._count.add_value(event)
            self._items.append((as_count(event.get("output_index")), event.get("item")))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._response = as_object(event.get("response"))
        return ""

    def end(self) -> None:
        pass

    def body(self) -> Item | None:
        if self._response is None or self._response.get("output"):
            return self._response
        # Some servers leave the items out of the last event.
        return {
            **self._response,
            "output": [item for _, item in sorted(self._items, key=lambda each: each[0])],
        }
