"""What a tool returned, as JSON for the ledger and as text for the model."""

import json
import re
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from callgate.jsontext import dumps, storable

MAX_STORED = 8_000_000
_ESCAPE = re.compile(r"\\(?:u0000|\\)")


class Shown(NamedTuple):
    """A result whose text for the model is not simply its JSON, such as an MCP result with an image."""

    value: Any
    text: str


class Rendered(NamedTuple):
    result: str | None
    """JSON; None when it has no such form or is longer than `MAX_STORED`."""
    output: str


def render(value: Any, limit: int) -> Rendered:
    if isinstance(value, Shown):
        return Rendered(render(value.value, limit).result, cut(storable(value.text), limit))
    if type(value) is str:
        text = storable(value)
        return Rendered(dumps(text) if len(text) <= MAX_STORED else None, cut(text, limit))
    try:
        text = _as_json(value)
    except Exception:  # A model's serialiser or a generator may raise anything.
        return Rendered(None, f"The call succeeded, but its result ({type(value).__name__}) has no JSON form.")
    return Rendered(text if len(text) <= MAX_STORED else None, cut(text, limit))


def cut(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    marker = f"\n[truncated: cut from {len(text):,} characters]"
    return text[: max(limit - len(marker), 0)] + marker


def _as_json(value: Any) -> str:
    try:
        text = to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=_row).decode()
    except (PydanticSerializationError, UnicodeError):
        plain = to_jsonable_python(_storable_keys(value), bytes_mode="base64", fallback=_row)
        text = to_json(json.loads(storable(json.dumps(plain, ensure_ascii=False))), inf_nan_mode="strings").decode()
    if "\\u0000" in text:
        return _ESCAPE.sub(lambda match: "\ufffd" if len(match[0]) > 2 else match[0], text)
    return text


def _storable_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {storable(k) if isinstance(k, str) else k: _storable_keys(v) for k, v in value.items()}
    return [_storable_keys(item) for item in value] if isinstance(value, list | tuple) else value


def _row(value: Any) -> dict[Any, Any]:
    """Database rows and other mappings that are no dict. Anything else raises."""
    return {key: value[key] for key in value.keys()}  # noqa: SIM118
