"""Write, read and stream the Chat Completions format, for OpenAI and the many compatible servers."""

from collections.abc import Sequence
from typing import Any

from jiter import from_json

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
    joined_text,
    member,
    readable,
    request_body,
    without_nulls,
)
from callgate.models.providers.chat_stops import reason_of, stop_for
from callgate.models.providers.chat_stream import ChatAssembler
from callgate.models.providers.counts import is_at_cap, with_hidden_reasoning
from callgate.models.size import has_too_many_values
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
_OUTPUT_ONLY = ("channel", "executed_tools")  # Groq sends these, and refuses them in a request.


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
        content = joined_text(message.get("content"))
        usage = _usage(as_object(body.get("usage")))
        finish = reason_of(choice)

        stop: Stop = "calls" if calls else "end"
        if message.get("refusal"):
            stop = "refused"
        elif finish and (fault := stop_for(finish)):
            stop = fault
        elif is_at_cap(usage, max_tokens) or not (finish or _looks_whole(calls, usage)):
            stop = "cut"

        items = [message] if calls or content else []
        text = storable(content or as_text(message.get("refusal")))
        model = as_label(body.get("model"))
        source = untrusted.in_chat_message(choice["message"]) or untrusted.in_metadata(body)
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
    message = _without_blanks(without_nulls(message, _NEVER_NULL), ("audio", "function_call"))
    for key in _OUTPUT_ONLY:
        message.pop(key, None)
    if details := as_objects(message.get("reasoning_details")):
        message["reasoning_details"] = [detail for detail in details if not _lacks_signature(detail)]
        if not message["reasoning_details"]:
            del message["reasoning_details"]
    message["role"] = "assistant"
    message["tool_calls"] = [_without_blanks(entry, ("custom",)) for entry in as_objects(message.get("tool_calls"))]
    if not message["tool_calls"]:  # vLLM sends an empty list, and OpenAI refuses one.
        del message["tool_calls"]
    return message


def _without_blanks(item: Item, keys: tuple[str, ...]) -> Item:
    """Copy an item without those `keys` that hold an object of empty values, as some servers write for "none"."""
    return {key: value for key, value in item.items() if key not in keys or any(as_object(value).values())}


def _lacks_signature(detail: Item) -> bool:
    """Tell whether a detail is Claude's reasoning with no signature, which Anthropic refuses behind any gateway."""
    is_claudes = detail.get("type") == "reasoning.text" and as_text(detail.get("format")).startswith("anthropic")
    return is_claudes and not detail.get("signature")


def _looks_whole(calls: list[WireCall], usage: Usage) -> bool:
    """Judge a reply with no stop reason: the server must have counted it, and each call's arguments must be whole."""
    texts = (call.arguments for call in calls if isinstance(call.arguments, str))
    return usage.output_tokens > 0 and all(map(_is_object_text, texts))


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
    return arguments if _is_object_text(arguments) else "{}"


def _is_object_text(text: str) -> bool:
    try:
        data = text.encode()
        return not has_too_many_values(data) and isinstance(from_json(data, allow_inf_nan=False), dict)
    except ValueError:
        return False


def _usage(usage: Item) -> Usage:
    details = as_object(usage.get("prompt_tokens_details"))
    counted = Usage(
        as_count(usage.get("prompt_tokens")),
        as_count(usage.get("completion_tokens")),
        as_count(details.get("cached_tokens")),
        as_count(details.get("cache_write_tokens")),
        as_count(as_object(usage.get("completion_tokens_details")).get("reasoning_tokens")),
    )
    return with_hidden_reasoning(counted, usage)
