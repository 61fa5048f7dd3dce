"""Read a provider's JSON without trusting its shape, and write a request's JSON."""

import json
import math
import re
from collections.abc import Collection, Iterable
from typing import Any

from jiter import from_json

from callgate.argument_limits import Refused, bounded
from callgate.jsontext import dumps, is_rounded, storable
from callgate.models.wire import Item

_MAX_ID_LENGTH = 128
# This is deeper than the gate accepts, and shallow enough for servers and Python's recursion limit.
_MAX_DEPTH = 100
_LONG_NUMBER = re.compile(rb"[:,\[]\s{0,80}-?(?:(?=[0-9.]{17})[0-9]{1,400}[.eE]|[0-9.]{1,16}[eE]-[0-9]{3})")


class Unparsed(str):
    """The text of streamed arguments that are not valid JSON."""


class WithDigits(str):
    """The text of arguments that are valid JSON, and have a number that a float would round."""


class _Rounded(float):
    """A number that a float doesn't hold. It keeps its digits, so that the gate can tell whether they matter."""

    text: str


class _DuplicateKeyObject(dict[str, Any]):
    """An object with a duplicate key. It keeps all its pairs, so that the gate can see and refuse the duplicate."""

    pairs: list[tuple[str, Any]]


def load(data: bytes) -> Any:
    """Parse JSON, even with duplicate keys, NaN or lone surrogates. Raise `ValueError` for other faults."""
    try:
        if not _LONG_NUMBER.search(data):
            return from_json(data, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError:
        pass
    try:
        return json.loads(data, object_pairs_hook=_object_from_pairs, parse_float=_read_float)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _read_float(text: str) -> float:
    if not is_rounded(text):
        return float(text)
    number = _Rounded(text)
    number.text = text
    return number


def _has_rounded(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, _Rounded) or any(map(_has_rounded, inner))


def _object_from_pairs(pairs: list[tuple[str, Any]]) -> Item:
    plain = dict(pairs)
    if len(plain) == len(pairs):
        return plain
    marked = _DuplicateKeyObject(plain)
    marked.pairs = pairs
    return marked


def as_object(value: Any) -> Item:
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[Item]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def as_label(value: Any) -> str:
    """Return a name or a status as short text that the ledger can store."""
    return storable(as_text(value)[:256])


def as_count(value: Any) -> int:
    return value if type(value) is int and 0 < value < 2**31 else 0


def as_id(value: Any) -> str:
    return value if isinstance(value, str) and len(value) <= _MAX_ID_LENGTH and value.isprintable() else ""


def without_nulls(item: Item, keys: Collection[str]) -> Item:
    """Copy an item without the null `keys` that an SDK's `model_dump()` adds and a provider refuses."""
    return {key: value for key, value in item.items() if value is not None or key not in keys}


def arguments_from_value(value: Any) -> Any:
    """Read arguments that came as a JSON value. A faulty one becomes text again, which the gate will refuse."""
    if isinstance(value, Unparsed):
        return str(value)
    if isinstance(value := bounded(value), Refused):
        return value
    if isinstance(value, dict) and _is_strict_json(value, 0):
        return WithDigits(_dump_with_faults(value, 0)) if _has_rounded(value) else value
    return _dump_with_faults(value, 0)


def arguments_from_text(value: Any) -> Any:
    """Read arguments that should have come as JSON text. Some servers send a value or null instead."""
    if value is None:
        return ""
    return value if isinstance(value, str) else arguments_from_value(value)


def _is_strict_json(value: Any, depth: int) -> bool:
    if isinstance(value, _DuplicateKeyObject) or depth > _MAX_DEPTH:
        return False
    if isinstance(value, dict):
        return all(_is_strict_json(each, depth + 1) for each in value.values())
    if isinstance(value, list):
        return all(_is_strict_json(each, depth + 1) for each in value)
    return not isinstance(value, float) or math.isfinite(value)


def _dump_with_faults(value: Any, depth: int) -> str:
    """Write a value as JSON text that keeps its faults, such as duplicate keys and NaN."""
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, dict):
        pairs = value.pairs if isinstance(value, _DuplicateKeyObject) else value.items()
        return "{" + ",".join(f"{json.dumps(key)}:{_dump_with_faults(each, depth + 1)}" for key, each in pairs) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_dump_with_faults(each, depth + 1) for each in value) + "]"
    return value.text if isinstance(value, _Rounded) else json.dumps(value, default=str)


def joined_text(content: Any) -> str:
    """Return the text of a reply's content, which is text or a list of chunks."""
    texts = (
        as_text(chunk.get("text")) for chunk in as_objects(content) if chunk.get("type") in ("text", "output_text")
    )
    return as_text(content) or "".join(texts)


def readable(content: Any) -> str:
    """Extract the text of a message's content, with a placeholder for each image or file."""
    if not isinstance(content, list):
        return as_text(content)
    return "\n".join(text for part in as_objects(content) if (text := _readable_part(part)))


def _readable_part(part: Item) -> str:
    kind = as_text(part.get("type"))
    if kind == "tool_result":
        return readable(part.get("content"))
    if kind == "callgate_file":
        return f"[file: {as_text(part.get('name')) or as_text(part.get('media_type'))}]"
    if any(medium in kind for medium in ("image", "file", "audio", "document")):
        return f"[{kind}]"
    return as_text(part.get("text")) or as_text(part.get("refusal"))


def member(key: str, value: Any) -> bytes:
    """Serialise one member of a JSON object, as `"key":value`."""
    return f'"{key}":{dumps(value)}'.encode()


def request_body(members: Iterable[bytes], key: bytes, history: Iterable[bytes]) -> bytes:
    """Join a request's members. The history goes last, so that each request extends the bytes of the last one."""
    return b'{%b,"%b":[%b]}' % (b",".join(members), key, b",".join(filter(None, history)))
