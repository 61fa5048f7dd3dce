"""Change a request that a server has refused for a known reason into one that it takes. Nothing here does I/O.

Only what is sent changes. The stored history stays as it is, and so suits any other server.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from callgate.jsontext import dumps
from callgate.models.payload import as_object, as_objects, load
from callgate.models.providers import CODECS
from callgate.models.wire import Api, Item, ModelError, Request

_SCHEMA_REFUSED = r"(?i)\bstrict\b|schema|grammar|\benum values?\b|invalid_function_parameters"
_OUTPUT_FORMAT = r"response_format|text\.format|output_config|output_format"
_ORDER_REFUSED = (
    r"(?i)role .{0,3}user.{0,3} after role|(must|should) alternate|successive user or assistant"
    r"|invalid_request_message_order"
)
_FIELD_REFUSED = r"(?i)unsupported|not (permitted|allowed|supported)|unknown|unrecognized"
_NEEDED_FIELDS = {"role", "content", "tool_calls", "id", "type", "function"}
_FILLERS = {"assistant": "Noted.", "user": "[callgate] Go on."}


class Workarounds(NamedTuple):
    """The changes that one server needs in its requests."""

    not_strict: frozenset[str] = frozenset()
    """The tools that are offered without `strict`."""
    dropped_fields: frozenset[str] = frozenset()
    """The fields that are left out of assistant messages and their calls."""
    alternates_roles: bool = False

    def merge(self, other: "Workarounds") -> "Workarounds":
        return Workarounds(
            self.not_strict | other.not_strict,
            self.dropped_fields | other.dropped_fields,
            self.alternates_roles or other.alternates_roles,
        )

    def describe(self) -> str:
        changes = (
            self.not_strict and f"no strict mode for {', '.join(sorted(self.not_strict))}",
            self.dropped_fields and f"no {', '.join(sorted(self.dropped_fields))} in assistant messages",
            self.alternates_roles and "roles alternate",
        )
        return "; ".join(change for change in changes if isinstance(change, str))

    def apply(self, api: Api, request: Request) -> Request:
        if self.not_strict:
            request = _without_strict(api, request, self.not_strict)
        if self.dropped_fields or self.alternates_roles:
            messages = _items(request.history)
            for holder in _assistant_objects(messages):
                for key in self.dropped_fields:
                    holder.pop(key, None)
            request = request._replace(
                history=[_part(alternate_roles(messages) if self.alternates_roles else messages)]
            )
        return request


def workaround_for(api: Api, sent: Request, error: ModelError, *, is_broad: bool) -> Workarounds | None:
    """Return the change that the words of a refusal call for, or None if none would alter the request.

    A refused schema costs only its own tool `strict`, unless the refusal names none or `is_broad` is set.
    """
    # llama.cpp answers 500 when a chat template refuses the messages.
    if error.kind not in ("rejected", "transient") or error.is_about_account or error.status not in (0, 400, 422, 500):
        return None
    message = str(error)[:4000]
    words = set(re.findall(r"[\w-]+", message))
    if api == "chat" and re.search(_ORDER_REFUSED, message):
        messages = _items(sent.history)
        return Workarounds(alternates_roles=True) if len(alternate_roles(messages)) > len(messages) else None
    if error.kind != "rejected":  # What may pass by itself would seem to have been mended by the change.
        return None
    if api == "chat" and "messages" in words and re.search(_FIELD_REFUSED, message):
        fields = {key for holder in _assistant_objects(_items(sent.history)) for key in holder}
        if named := (fields & words) - _NEEDED_FIELDS:
            return Workarounds(dropped_fields=frozenset(named))
    if re.search(_SCHEMA_REFUSED, message) and not re.search(_OUTPUT_FORMAT, message):
        functions = _functions([*load(sent.tools or b"[]"), *_added_tools(api, _items(sent.history))])
        # Some servers refuse the field itself, even where it is false. Responses needs it to be there.
        counts_false = api == "chat" and "strict" in words
        strict = {each["name"] for each in functions if each.get("strict") or (counts_false and "strict" in each)}
        named = strict.intersection(re.findall(r"(?:function|tool) \W{1,2}([\w-]+)", message))
        return Workarounds(not_strict=frozenset(named if named and not is_broad else strict)) if strict else None
    return None


def alternate_roles(messages: Iterable[Item]) -> list[Item]:
    """Return Chat Completions messages in an order that the strictest chat templates take, such as Mistral's.

    A short message of the other role goes wherever the user or the assistant would speak out of turn, as when the
    user writes straight after a tool's result. No message is changed, moved or left out.
    """
    ordered: list[Item] = []
    due = "user"
    for message in messages:
        role = message.get("role")
        if role in ("user", "assistant"):
            if role != due:
                ordered.append({"role": due, "content": _FILLERS[due]})
            due = "assistant" if role == "user" or message.get("tool_calls") else "user"
        ordered.append(message)
    return ordered


def _without_strict(api: Api, request: Request, names: frozenset[str]) -> Request:
    """Take `strict` off some tools. Their schemas stay, since the gate reads arguments the same way with or without."""

    def loosened(items: list[Item], tools_in: Callable[[list[Item]], list[Item]]) -> bytes:
        for function in _functions(tools_in(items)):
            if function["name"] in names:
                function.pop("strict", None)
                if api == "responses":  # There, a tool that doesn't say is strict.
                    function["strict"] = False
        return _part(items)

    if request.tools:
        request = request._replace(tools=b"[%b]" % loosened(load(request.tools), list))
    if request.adds_tools:
        request = request._replace(history=[loosened(_items(request.history), lambda items: _added_tools(api, items))])
    return request


def _added_tools(api: Api, items: list[Item]) -> list[Item]:
    return CODECS[api].added_tools([item for item in items if _is_offer(item)])


def _is_offer(item: Item) -> bool:
    blocks = as_objects(item.get("content")) if item.get("role") == "system" else []
    return item.get("type") == "additional_tools" or any(block.get("type") == "tool_addition" for block in blocks)


def _functions(tools: list[Item]) -> list[Item]:
    """Return the objects that hold the tools' names and `strict`, which Chat Completions wraps."""
    return [function for tool in tools if "name" in (function := as_object(tool.get("function")) or tool)]


def _assistant_objects(messages: list[Item]) -> Iterator[Item]:
    for message in messages:
        if message.get("role") == "assistant":
            yield from (message, *as_objects(message.get("tool_calls")))


def _items(history: Iterable[bytes]) -> list[Item]:
    return as_objects(load(b"[%b]" % b",".join(filter(None, history))))


def _part(items: list[Any]) -> bytes:
    return dumps(items)[1:-1].encode()
