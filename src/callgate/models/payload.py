"""Reading a provider's JSON without trusting its shape, and writing a request's."""

import json
import math
from collections.abc import Collection, Iterable
from typing import Any

from jiter import from_json

from callgate.jsontext import dumps, storable
from callgate.models.wire import Item

_MAX_ID = 128
_MAX_DEPTH = 100  # past what the gate reads, and short of what a server or Python can't


class Unparsed(str):
    """Streamed arguments that didn't add up to JSON."""


class _Doubled(dict[str, Any]):
    """An object with a repeated key. It keeps the evidence, so that the gate can refuse it."""

    pairs: list[tuple[str, Any]]


def load(data: bytes) -> Any:
    """Parse JSON, also with repeated keys, NaN or lone surrogates in it. Raises `ValueError`."""
    try:
        return from_json(data, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError:
        pass
    try:
        return json.loads(data, object_pairs_hook=_object)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _object(pairs: list[tuple[str, Any]]) -> Item:
    plain = dict(pairs)
    if len(plain) == len(pairs):
        return plain
    doubled = _Doubled(plain)
    doubled.pairs = pairs
    return doubled


def as_object(value: Any) -> Item:
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[Item]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def as_word(value: Any) -> str:
    """A name or a status, fit for the ledger."""
    return storable(as_text(value)[:256])


def as_count(value: Any) -> int:
    return value if type(value) is int and 0 < value < 2**31 else 0


def as_id(value: Any) -> str:
    return value if isinstance(value, str) and len(value) <= _MAX_ID and value.isprintable() else ""


def without_nulls(item: Item, keys: Collection[str]) -> Item:
    """A copy less the nulls that an SDK's `model_dump()` adds and the provider then refuses."""
    return {key: value for key, value in item.items() if value is not None or key not in keys}


def parsed_arguments(value: Any) -> Any:
    """Arguments that came as a value: the object if it is sound, else text that the gate will refuse."""
    if isinstance(value, Unparsed):
        return str(value)
    if isinstance(value, dict) and _sound(value, 0):
        return value
    return _spelt(value, 0)


def text_arguments(value: Any) -> Any:
    """Arguments that should have come as text."""
    if value is None:
        return ""
    return value if isinstance(value, str) else parsed_arguments(value)


def _sound(value: Any, depth: int) -> bool:
    if isinstance(value, _Doubled) or depth > _MAX_DEPTH:
        return False
    if isinstance(value, dict):
        return all(_sound(each, depth + 1) for each in value.values())
    if isinstance(value, list):
        return all(_sound(each, depth + 1) for each in value)
    return not isinstance(value, float) or math.isfinite(value)


def _spelt(value: Any, depth: int) -> str:
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, dict):
        pairs = value.pairs if isinstance(value, _Doubled) else value.items()
        return "{" + ",".join(f"{json.dumps(key)}:{_spelt(each, depth + 1)}" for key, each in pairs) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_spelt(each, depth + 1) for each in value) + "]"
    return json.dumps(value, default=str)


def readable(content: Any) -> str:
    """The text in a message's content, with a mark for each picture or file."""
    if not isinstance(content, list):
        return as_text(content)
    return "\n".join(text for part in as_objects(content) if (text := _readable_part(part)))


def _readable_part(part: Item) -> str:
    kind = as_text(part.get("type"))
    if kind == "tool_result":
        return readable(part.get("content"))
    if any(medium in kind for medium in ("image", "file", "audio", "document")):
        return f"[{kind}]"
    return as_text(part.get("text")) or as_text(part.get("refusal"))


def member(key: str, value: Any) -> bytes:
    return f'"{key}":{dumps(value)}'.encode()


def request_body(members: Iterable[bytes], key: bytes, history: Iterable[bytes]) -> bytes:
    """The history goes last, so that each request starts with the bytes of the one before."""
    return b'{%b,"%b":[%b]}' % (b",".join(members), key, b",".join(filter(None, history)))
