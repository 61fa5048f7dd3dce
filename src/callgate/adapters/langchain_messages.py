"""Reading LangChain's messages: what the user typed, what came from outside, and whether a reply is whole."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from callgate.adapters import stop_reasons
from callgate.errors import needs_extra
from callgate.models import untrusted
from callgate.models.payload import as_object, as_objects

with needs_extra("langchain"):
    from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage

FILES_OF_RESULT = "callgate"
"""The `lc_source` of a message that holds a result's files. The gate has judged those with their call."""
_OWN_BLOCKS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "reasoning_content")
"""The blocks that only LangChain has, of those that a model writes by itself."""
_CALL_BLOCKS = ("tool_call_chunk", "tool_use", "function_call")
_OWN_ID = re.compile(r"(lc_)?run-+[0-9a-f-]{36}(?P<choice>-\d+)?")
"""The id that LangChain gives a reply. Only one that was not streamed ends in the number of its choice."""


def messages_in(state: Any, key: str = "messages") -> list[BaseMessage]:
    found = state.get(key) if isinstance(state, Mapping) else getattr(state, key, state)
    return [message for message in found if isinstance(message, BaseMessage)] if isinstance(found, list) else []


def histories_in(state: Any) -> list[list[BaseMessage]]:
    """Return each list of messages in a graph's state, since a `ToolNode` may be given another key than `messages`."""
    keys = state if isinstance(state, Mapping) else getattr(state, "__dict__", ())
    return [found for key in dict.fromkeys(["messages", *keys]) if (found := messages_in(state, key))]


def place_of_reply(messages: list[BaseMessage], provider_id: str | None) -> int | None:
    """Return the index of the latest reply that made this call."""
    for place, message in reversed(list(enumerate(messages))):
        if isinstance(message, AIMessage) and any(call["id"] == provider_id for call in message.tool_calls):
            return place
    return None


def typed_texts(messages: list[BaseMessage]) -> list[str]:
    """Return the texts that the user typed. Only the model's final answer gives the word back to the user.

    A tool can add a `HumanMessage` with a `Command`. Middleware and other agents put a mark or a name on theirs, and a
    summary hides whether the message after it came from a tool.
    """
    texts, is_users_turn = [], True
    for message in messages:
        if isinstance(message, AIMessage):
            is_users_turn = not has_calls(message)
        elif isinstance(message, HumanMessage):
            if is_users_turn := is_users_turn and not (message.name or message.additional_kwargs):
                texts.append(untrusted.typed_text(message.content))
        elif isinstance(message, ToolMessage):
            is_users_turn = False
    return texts


def has_calls(message: BaseMessage) -> bool:
    return isinstance(message, AIMessage) and bool(message.tool_calls or message.invalid_tool_calls)


def is_result(message: BaseMessage) -> bool:
    return isinstance(message, ToolMessage) or message.additional_kwargs.get("lc_source") == FILES_OF_RESULT


def untrusted_source(message: BaseMessage) -> str | None:
    """Name an attachment in a user's message, or what the provider's own tools put in a reply."""
    if not isinstance(message, AIMessage):
        return None if is_result(message) else untrusted.in_message(message.content)
    extras = {key: value for key, value in message.additional_kwargs.items() if not key.startswith("__")}
    return (
        untrusted.in_parts(as_objects(message.content), _OWN_BLOCKS)
        or untrusted.in_chat_message(extras)
        or untrusted.in_metadata(message.response_metadata)
    )


def is_whole(reply: AIMessage) -> bool:
    """Tell whether a reply was neither cut off nor filtered.

    LangChain closes the JSON of a stream that ends early, and mostly drops the text that would show it. So a streamed
    reply must have a stop reason.
    """
    verdicts = {stop_reasons.is_whole(reply.response_metadata), stop_reasons.is_whole(reply.additional_kwargs)}
    if False in verdicts or not all(map(stop_reasons.is_json, _texts_of_arguments(reply))):
        return False
    return True in verdicts or not _was_streamed(reply)


def _was_streamed(reply: AIMessage) -> bool:
    if own := _OWN_ID.fullmatch(reply.id or ""):
        return not own["choice"]
    return "model_provider" in reply.response_metadata and "finish_reason" not in reply.response_metadata


def _texts_of_arguments(reply: AIMessage) -> Iterator[str]:
    """Yield the arguments of the calls that LangChain takes for valid, wherever it has kept them as they were sent."""
    raw = [
        {**each, **as_object(each.get("function"))} for each in as_objects(reply.additional_kwargs.get("tool_calls"))
    ]
    blocks = [block for block in as_objects(reply.content) if block.get("type") in _CALL_BLOCKS]
    valid = [call["id"] for call in reply.tool_calls]
    for entry in (*getattr(reply, "tool_call_chunks", ()), *raw, *blocks):
        if entry.get("call_id", entry.get("id")) in valid:
            texts = (entry.get(key) for key in ("args", "arguments", "partial_json", "input"))
            yield from (text for text in texts if text and isinstance(text, str))
