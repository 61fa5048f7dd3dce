"""Turn a tool's result into JSON for the ledger and text for the model, and tell whether it can hold free text."""

import json
import re
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from callgate.jsontext import dumps, storable
from callgate.tools import schema_walk
from callgate.tools.schema import compile_schema
from callgate.tools.schema_walk import Json

MAX_STORED = 8_000_000
_NUL_OR_BACKSLASH_ESCAPE = re.compile(r"\\(?:u0000|\\)")
_TEXT_FREE_FORMATS = {"date", "date-time", "time", "duration", "uuid"}


class ResultWithText(NamedTuple):
    """A result with its own text for the model, such as an MCP result that holds an image."""

    value: Any
    text: str


class Rendered(NamedTuple):
    result: str | None
    """The JSON to store. It is None if the result has no JSON form or is longer than `MAX_STORED`."""
    output: str
    """The text for the model."""


def render(value: Any, limit: int) -> Rendered:
    """Convert a tool's return value to JSON, and to at most `limit` characters of text for the model."""
    if isinstance(value, ResultWithText):
        return Rendered(render(value.value, limit).result, truncate(storable(value.text), limit))
    if type(value) is str:
        text = storable(value)
        return Rendered(dumps(text) if len(text) <= MAX_STORED else None, truncate(text, limit))
    try:
        text = _storable_json(value)
    except Exception:  # A custom serialiser or a generator may raise anything.
        return Rendered(None, f"The call succeeded, but its result ({type(value).__name__}) has no JSON form.")
    return Rendered(text if len(text) <= MAX_STORED else None, truncate(text, limit))


def is_plain(value: Any, depth: int = 8) -> bool:
    """Tell whether a result is made of JSON's own types, so that rendering it runs none of the application's code."""
    if type(value) in (dict, list, ResultWithText):
        return depth > 0 and all(
            is_plain(item, depth - 1) for item in (value.values() if type(value) is dict else value)
        )
    return value is None or type(value) in (str, int, float, bool)


def truncate(text: str, limit: int) -> str:
    """Truncate `text` to `limit` characters, ending with a marker that says so."""
    if len(text) <= limit:
        return text
    marker = f"\n[truncated: cut from {len(text):,} characters]"
    return text[: max(limit - len(marker), 0)] + marker


def _storable_json(value: Any) -> str:
    """Serialise a value as JSON, with U+FFFD in place of each NUL and lone surrogate."""
    try:
        text = to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=_row_to_dict).decode()
    except (PydanticSerializationError, UnicodeError):
        plain = to_jsonable_python(_with_storable_keys(value), bytes_mode="base64", fallback=_row_to_dict)
        text = to_json(json.loads(storable(json.dumps(plain, ensure_ascii=False))), inf_nan_mode="strings").decode()
    if "\\u0000" in text:
        # Escaped backslashes are matched too, so that a backslash followed by "u0000" is left alone.
        return _NUL_OR_BACKSLASH_ESCAPE.sub(lambda match: "\ufffd" if match[0] == "\\u0000" else match[0], text)
    return text


def _with_storable_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {storable(k) if isinstance(k, str) else k: _with_storable_keys(v) for k, v in value.items()}
    return [_with_storable_keys(item) for item in value] if isinstance(value, list | tuple) else value


def _row_to_dict(value: Any) -> dict[Any, Any]:
    """Convert a database row or another mapping to a dict. Any other value raises."""
    return {key: value[key] for key in value.keys()}  # noqa: SIM118


def text_free_validator(schema: Json) -> Any:
    """Compile a return type's schema, unless it allows free text, and so a prompt injection. Then return None."""
    nodes = list(schema_walk.descendants(schema, schema))
    if any(_allows_free_text(node) for node in nodes):
        return None
    for node in nodes:
        # Only the characters are checked: a datetime with no time zone fails RFC 3339, but is not free text.
        if node.get("format") in _TEXT_FREE_FORMATS:
            del node["format"]
            node["pattern"] = "^[-+:.0-9a-fTZPYMWDHS]{1,40}$"
    return compile_schema(schema)


def _allows_free_text(node: Json) -> bool:
    """Tell whether one schema allows free text by itself. The caller checks its subschemas."""
    if any(keyword in node for keyword in ("enum", "const", "$ref", "anyOf", "oneOf", "allOf")):
        return False
    match node.get("type"):
        case "string":
            return node.get("format") not in (*_TEXT_FREE_FORMATS, "decimal")
        case "object":  # The keys of an open object are free text.
            return node.get("additionalProperties") is not False
        case "array":
            return not isinstance(node.get("items"), dict) and "prefixItems" not in node
        case kind:
            return kind is None
