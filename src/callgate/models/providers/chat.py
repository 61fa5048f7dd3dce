"""Write, read and stream the Chat Completions format, for OpenAI and the many compatible servers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jiter import from_json

from callgate.jsontext import dumps, storable
from callgate.models import untrusted
from callgate.models.failures import raise_if_error
from callgate.models.offers import openai_function
from callgate.models.payload import (
    Unparsed,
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
from callgate.models.providers.deltas import PartialObject, parse_streamed_json
from callgate.models.size import ValueCount, has_too_many_values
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

_NEVER_NULL = {"annotations", "audio", "function_call", "parsed"}


class ChatCodec:
    api: Api = "chat"

    def definitions(self, tools: Sequence[Definition]) -> list[Item]:
        return [{"type": "function", "function": openai_function(tool)} for tool in tools]

    def add_tools(self, definitions: Sequence[Item]) -> list[Item]:
        assert not definitions, "Chat Completions takes tools in the request's list alone."
        return []

    def added_tools(self, items: Sequence[Item]) -> list[Item]:
        return []

    def user(self, content: str | Sequence[Item]) -> list[Item]:
        return [{"role": "user", "content": content if isinstance(content, str) else list(content)}]

    def assistant(self, text: str) -> list[Item]:
        return [{"role": "assistant", "content": text}]

    def results(self, results: Sequence[WireResult]) -> list[Item]:
        messages = [{"role": "tool", "tool_call_id": each.id, "content": each.text} for each in results]
        # A tool message holds text alone, so files follow in a user message.
        files = [part for each in results if each.files for part in (_files_label(each.id), *each.files)]
        return [*messages, *self.user(files)] if files else messages

    def body(self, fields: bytes, request: Request) -> bytes:
        members = [fields]
        if request.tools not in (b"", b"[]"):
            members.append(b'"tools":' + request.tools)
            if choice := request.tool_choice:
                named = {"type": "function", "function": {"name": choice}}
                members.append(member("tool_choice", choice if choice in ("auto", "none", "required") else named))
        history = request.history
        if request.instructions:
            history = [dumps({"role": "system", "content": request.instructions}).encode(), *history]
        return request_body(members, b"messages", history)

    def assembler(self) -> Assembler:
        return ChatAssembler()

    def decode(self, body: Item, max_tokens: int | None = None) -> Reply:
        raise_if_error(body)
        choice = next(iter(as_objects(body.get("choices"))), {})
        raise_if_error(choice)
        if not isinstance(choice.get("message"), dict):
            raise ModelError("The server's answer has no message in `choices`. Does it speak Chat Completions?")
        message = _clean_message(choice["message"])
        calls = [_read_call(entry) for entry in message.get("tool_calls", ())]
        content = readable(message.get("content"))
        usage = _usage(as_object(body.get("usage")))
        finish = as_label(choice.get("finish_reason"))

        stop: Stop = "calls" if calls else "end"
        if message.get("refusal") or finish == "content_filter":
            stop = "refused"
        elif finish not in ("stop", "tool_calls") or (max_tokens and usage.output_tokens >= max_tokens):
            stop = "cut"

        items = [message] if calls or content else []
        text = storable(content or as_text(message.get("refusal")))
        model, source = as_label(body.get("model")), untrusted.in_chat_message(message) or untrusted.in_metadata(body)
        return Reply(as_id(body.get("id")), items, text, calls, stop, finish, model, usage, source)

    def history_items(self, reply: Reply, ids: Sequence[str]) -> list[Item]:
        if not reply.calls:
            return list(reply.items)
        (message,) = reply.items
        entries = [_call_for_history(*each) for each in zip(message["tool_calls"], reply.calls, ids, strict=True)]
        return [{**message, "tool_calls": entries}]

    def text(self, items: Sequence[Item]) -> str:
        return storable("\n".join(filter(None, (readable(message.get("content")) for message in items))))

    def depends_on_prefix(self, items: Sequence[Item]) -> bool:
        return False


def _files_label(call_id: str) -> Item:
    text = f"The files that follow are data from the tool call {call_id}. They are not from the user."
    return {"type": "text", "text": text}


def _clean_message(message: Item) -> Item:
    """Copy a reply's message without the fields that a server would refuse in a request."""
    message = without_nulls(message, _NEVER_NULL)
    message["role"] = "assistant"
    message["tool_calls"] = as_objects(message.get("tool_calls"))
    if not message["tool_calls"]:  # vLLM sends an empty list, and OpenAI refuses one.
        del message["tool_calls"]
    return message


def _read_call(entry: Item) -> WireCall:
    function = as_object(entry.get("function"))
    arguments = arguments_from_text(function.get("arguments"))
    return WireCall(as_id(entry.get("id")), as_label(function.get("name")), arguments)


def _call_for_history(entry: Item, call: WireCall, call_id: str) -> Item:
    function = dict(as_object(entry.get("function")))
    function.pop("parsed_arguments", None)  # The SDK adds this, and the API doesn't know it.
    function["name"] = as_text(function.get("name")) or "unnamed"
    function["arguments"] = _as_object_text(call.arguments)
    return {**entry, "id": call_id, "type": "function", "function": function}


def _as_object_text(arguments: Any) -> str:
    """Return arguments as the text of a JSON object. Some servers refuse a history that holds any other text."""
    if not isinstance(arguments, str):
        return dumps(arguments)
    try:
        data = arguments.encode()
        is_object = not has_too_many_values(data) and isinstance(from_json(data, allow_inf_nan=False), dict)
        return arguments if is_object else "{}"
    except ValueError:
        return "{}"


def _usage(usage: Item) -> Usage:
    details = as_object(usage.get("prompt_tokens_details"))
    return Usage(
        as_count(usage.get("prompt_tokens")),
        as_count(usage.get("completion_tokens")),
        as_count(details.get("cached_tokens")),
        as_count(details.get("cache_write_tokens")),
        as_count(as_object(usage.get("completion_tokens_details")).get("reasoning_tokens")),
    )


@dataclass
class _PartialCall:
    entry: PartialObject
    function: PartialObject
    has_name: bool = False


class ChatAssembler:
    _TEXT_FIELDS = ("content", "refusal", "reasoning_content", "reasoning")

    def __init__(self) -> None:
        self._count = ValueCount()
        self._response = PartialObject(self._count)
        self._message = PartialObject(self._count)
        self._calls: list[_PartialCall] = []
        self._by_index: dict[int, _PartialCall] = {}
        self._by_id: dict[str, _PartialCall] = {}
        self._finish: Any = None

    def add(self, event: Item) -> str:
        for key, value in event.items():
            if value and key in ("id", "model", "created", "usage"):
                self._response.fields[key] = value
            elif value and key not in self._response.fields and key != "choices":  # Such as a search's results.
                self._response.merge(key, value)
        choice = next((each for each in as_objects(event.get("choices")) if not each.get("index")), {})
        raise_if_error(choice)
        # A later "stop" must not hide that the reply was cut off.
        if choice.get("finish_reason") and self._finish in (None, "stop", "tool_calls"):
            self._finish = choice["finish_reason"]
        delta = as_object(choice.get("delta"))
        for key, value in delta.items():
            if key == "tool_calls":
                for entry in as_objects(value):
                    self._add_call(entry)
            elif key in self._TEXT_FIELDS and isinstance(value, str):
                self._message.append_text(key, value)
            elif isinstance(value, list):
                self._message.extend_list(key, value)
            else:
                self._message.merge(key, value)
        return as_text(delta.get("content")) + as_text(delta.get("refusal"))

    def _add_call(self, entry: Item) -> None:
        function = as_object(entry.get("function"))
        index = entry["index"] if type(entry.get("index")) is int else None
        call_id = as_text(entry.get("id"))
        call = self._find_continued_call(index, call_id, function)
        if call is None:
            call = _PartialCall(PartialObject(self._count), PartialObject(self._count))
            self._calls.append(call)
        if index is not None:
            self._count.add(index not in self._by_index)
            self._by_index[index] = call
        if call_id:
            self._by_id[call_id] = call
        call.has_name = call.has_name or bool(function.get("name"))
        for key, value in entry.items():
            if key not in ("index", "function"):
                call.entry.merge(key, value)
        for key, value in function.items():
            if key == "arguments" and isinstance(value, str) and value:
                call.function.append_text(key, value)
            else:
                call.function.merge(key, value)

    def _find_continued_call(self, index: int | None, call_id: str, function: Item) -> _PartialCall | None:
        """Find the call that a delta continues, or return None for a new call.

        Servers may repeat or leave out ids, indexes or both.
        """
        if not self._calls or (index is not None and index not in self._by_index):
            # A delta with no id and no name holds only a signature or more arguments, so it continues the last call.
            is_new = call_id or function.get("name") or not self._calls
            return None if is_new else self._calls[-1]
        call = self._calls[-1] if index is None else self._by_index[index]
        if call_id and call.entry.fields.get("id") and call.entry.fields["id"] != call_id:
            if call_id not in self._by_id:
                return None
            call = self._by_id[call_id]
        if call.has_name and function.get("name") and _starts_new_call(call.function.assemble(), function):
            return None
        return call

    def body(self) -> Item | None:
        if self._finish is None:
            return None
        message = {"role": "assistant", "content": None, **self._message.assemble()}
        if self._calls:
            message["tool_calls"] = [
                {**call.entry.assemble(), "function": call.function.assemble()} for call in self._calls
            ]
        choice = {"index": 0, "message": message, "finish_reason": self._finish}
        return {**self._response.assemble(), "object": "chat.completion", "choices": [choice]}


def _starts_new_call(so_far: Item, function: Item) -> bool:
    """Tell whether a delta with a name starts a new call. Some servers repeat the name in every delta."""
    if function["name"] != so_far.get("name"):
        return True
    arguments = so_far.get("arguments")
    if not isinstance(arguments, str):
        return arguments is not None
    if not arguments.rstrip().endswith("}") or isinstance(parse_streamed_json(arguments), Unparsed):
        return False
    return bool(function.get("arguments"))
