"""Find outside content that reached the model through no call of the gate's: attachments and a provider's own tools.

Each function returns the name of the source, or None. The lists name what is known to be harmless, so a kind that a
provider adds later counts as untrusted.
"""

import re
from collections.abc import Iterable
from itertools import chain
from typing import Any

from callgate.models.attachments import TEXT_KINDS
from callgate.models.payload import as_label, as_object, as_objects, as_text
from callgate.models.wire import Item

_OWN_KINDS = {
    *(*TEXT_KINDS, "message", "output_text", "refusal"),
    *("reasoning", "thinking", "redacted_thinking", "compaction", "fallback"),
    *("function", "function_call", "tool_use"),
}
"""The parts of a reply that the model writes by itself, in all three formats."""
_OWN_FIELD = re.compile(r"reason|think|thought|^(content|tool_calls|function_call|refusal|audio|parsed)$")
_SEARCH_FIELD = re.compile(r"(?<!re)(search|sources)|citation|grounding|server_tool")
_SEARCH_OPTION = re.compile(r"(?!(disable|no|skip)_|.*beam_search).*(?<!re)(search|sources|citation|grounding)")
_SEARCH_MODEL = re.compile(r"-search-(preview|api)|:online$")


def attachment(kind: object) -> str:
    return f"an attachment ({_name(kind)})"


def hosted(kind: object) -> str:
    return f"the provider's {_name(kind)}"


def in_message(content: Any) -> str | None:
    """Look at a user's message, which is text or a list of parts. Any part but text is an attachment."""
    kinds = (part.get("type") for part in as_objects(content))
    return next((attachment(kind) for kind in kinds if as_label(kind) not in TEXT_KINDS), None)


def typed_text(content: Any) -> str:
    """Return the text of a user's message without its attachments."""
    if isinstance(content, str):
        return content
    parts = (part for part in as_objects(content) if as_label(part.get("type")) in TEXT_KINDS)
    return "\n\n".join(as_text(part.get("text")) for part in parts)


def in_parts(parts: Iterable[Item], also_own: Iterable[str] = ()) -> str | None:
    """Look at the items or content blocks of a reply, and at the parts of its messages."""
    own = _OWN_KINDS.union(also_own)
    for part in chain.from_iterable(map(_with_its_parts, parts)):
        kind = as_label(part.get("type"))
        if kind not in own:
            return hosted(part.get("name") if kind == "server_tool_use" else kind)
        if part.get("citations") or part.get("annotations"):
            return hosted("citations")
        if (caller := as_object(part.get("caller")).get("type", "direct")) != "direct":
            return hosted(caller)  # A program that the provider runs made this call.
    return None


def in_chat_message(message: Item) -> str | None:
    """Look at a Chat Completions message. Servers put what their tools found in lists or objects of their own."""
    for key, value in message.items():
        if not _OWN_FIELD.search(key) and isinstance(value, dict | list) and _has_text(value):
            return hosted(key)
    entries = [entry for entry in as_objects(message.get("tool_calls")) if entry.get("type")]
    return in_parts([*as_objects(message.get("content")), *entries])


def in_metadata(fields: Item) -> str | None:
    """Look at the fields around a reply, where some servers give the only sign of a search, such as its count."""
    usage = as_object(fields.get("usage") or fields.get("token_usage"))
    for key, value in (*fields.items(), *usage.items()):
        if _SEARCH_FIELD.search(key) and (any(value.values()) if isinstance(value, dict) else value):
            return hosted(key)
    model = as_label(fields.get("model") or fields.get("model_name"))
    return hosted("search") if _SEARCH_MODEL.search(model) else None


def in_settings(extra: Item) -> str | None:
    """Look at the fields that go into each Chat Completions request. A search that they ask for may leave no sign."""
    asked = (key for key, value in extra.items() if value is not None and value is not False)
    searches = (key for key in asked if _SEARCH_OPTION.match(key) and as_object(extra[key]).get("mode") != "off")
    return next(map(hosted, searches), None)


def _with_its_parts(item: Item) -> list[Item]:
    return [item, *as_objects(item.get("content"))] if item.get("type") == "message" else [item]


def _has_text(value: Any) -> bool:
    """Tell whether a value holds any text besides the model's reasoning."""
    left, seen = [value], set[int]()
    while left:
        if id(value := left.pop()) in seen:  # A caller's dict may hold one list many times over.
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            left += [each for key, each in value.items() if key == "content" or not _OWN_FIELD.search(key)]
        elif isinstance(value, list):
            left += value
        elif isinstance(value, str) and value:
            return True
    return False


def _name(kind: object) -> str:
    """Return a kind as an approver may be shown it. It comes from outside, so only a plain word is kept."""
    return kind if isinstance(kind, str) and re.fullmatch(r"[\w:.-]{1,60}", kind, re.ASCII) else "unknown content"
