"""Turn a tool's result into JSON for the ledger and text for the model, and tell whether it can hold free text."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from callgate.errors import ConfigError
from callgate.files import File
from callgate.jsonsize import Trimmer, is_surely_short, plain_size
from callgate.jsontext import dumps, storable
from callgate.tools import schema_walk
from callgate.tools.deferred import is_deferral
from callgate.tools.lazy_results import LazyParts, is_lazy
from callgate.tools.result_files import ResultFiles
from callgate.tools.result_types import as_record, converter_for
from callgate.tools.schema import compile_schema
from callgate.tools.schema_walk import Json

MAX_STORED = 8_000_000
_QUICK = 200_000
_END_MARGIN = 1000  # A trimmer counts the brackets that open before the end, and the model is to see none of them.
_NUL_OR_BACKSLASH_ESCAPE = re.compile(r"\\(?:u0000|\\)")
_TEXT_FREE_FORMATS = {"date", "date-time", "time", "duration", "uuid"}
_MISPLACED_DEFERRAL = "Deferred can't be a part of a result. To defer a call, its tool returns Deferred(...) by itself."


class ResultWithText(NamedTuple):
    """A result with its own text for the model, such as an MCP result that holds an image."""

    value: Any
    text: str
    files: tuple[File, ...] = ()


class Rendered(NamedTuple):
    result: str | None
    """The JSON to store. It is None if the result has no JSON form or is longer than `MAX_STORED`."""
    output: str
    """The text for the model."""
    files: tuple[File, ...] = ()
    """The images and PDFs in the result, which the model gets beside the text."""
    file_trust: Mapping[str, bool] | None = None
    """Whether each file is trusted, by the JSON that stands in its place."""


TOO_SLOW = Rendered(None, "The call succeeded, but its result could not be read in time.")


class _JsonText(NamedTuple):
    text: str
    end: str | None = None
    """Set where the JSON is too long to make, so that `text` is only its start. It is empty if the end is unknown."""


def render_if_quick(value: Any, limit: int) -> Rendered | None:
    """Render a result that is small and made of JSON's own types. For any other, return None: it needs a thread."""
    if plain_size(value[:2] if type(value) is ResultWithText else value, _QUICK) > _QUICK:
        return None
    return _render(value, limit, lambda plain, files: _JsonText(_to_text(plain, Trimmer(MAX_STORED), files, None)))


def render(value: Any, limit: int, lazy: LazyParts) -> Rendered:
    """Convert a tool's return value to JSON, and to at most `limit` characters of text for the model.

    A generator or a serialiser is the application's code, and runs here. The work ends once `lazy` is stopped.
    """
    try:
        return _render(value, limit, partial(_bounded_json, limit=limit, lazy=lazy))
    finally:
        lazy.close()


def truncate(text: str, limit: int) -> str:
    """Cut the middle out of `text`, to leave `limit` characters with a marker. A log has its error at the end."""
    return text if len(text) <= limit else _join(text, text, limit, f"{len(text):,}")


def _join(start: str, end: str, limit: int, length: str) -> str:
    """Join the start of one text and the end of another with a marker, in `limit` characters."""
    marker = f"\n[truncated: cut from {length} characters]"
    room = max(limit - len(marker), 0)
    if not end or room < 3:
        return start[:room] + marker
    end = end[-((room - 1) // 2) :]
    return f"{start[: room - 1 - len(end)]}{marker}\n{end}"


def _render(value: Any, limit: int, as_json: Callable[[Any, ResultFiles], _JsonText]) -> Rendered:
    files = ResultFiles()
    if isinstance(value, ResultWithText):
        for file in value.files:
            files.add(file)
        result = _render(value.value, limit, as_json).result
        return _with_files(result, storable(truncate(value.text, limit - len(files.note()))), files)
    if type(value) is str:
        return Rendered(dumps(storable(value)) if len(value) <= MAX_STORED else None, storable(truncate(value, limit)))
    unwritable = Rendered(None, f"The call succeeded, but its result ({type(value).__name__}) has no JSON form.")
    try:
        text, end = as_json(value, files)
    except Exception:  # A custom serialiser or a generator may raise anything.
        return unwritable
    if text == dumps(_no_json_form(value)):
        return unwritable
    limit -= len(files.note())
    if end is not None:
        return _with_files(None, _join(text, end, limit, f"more than {MAX_STORED:,}"), files)
    return _with_files(text if len(text) <= MAX_STORED else None, truncate(text, limit), files)


def _with_files(result: str | None, output: str, files: ResultFiles) -> Rendered:
    return Rendered(result, output + files.note(), files=tuple(files.kept), file_trust=files.is_trusted or None)


def _no_json_form(value: Any) -> str:
    return f"[This {type(value).__name__} has no JSON form.]"


def _needs_conversion(kind: type) -> bool:
    return converter_for(kind) is not None or is_lazy(kind)


def _convert(lazy: LazyParts, value: Any) -> Any:
    if (convert := converter_for(value.__class__)) and (converted := convert(value)) is not value:
        return converted
    return lazy.read(value) if is_lazy(value.__class__) else value


def _bounded_json(value: Any, files: ResultFiles, limit: int, lazy: LazyParts) -> _JsonText:
    """Serialise a value. Of one that is too long to store, serialise only the start and the end, for the model."""
    new_trimmer = partial(Trimmer, is_late=lambda: lazy.is_late, convert=partial(_convert, lazy))
    trimmer = new_trimmer(room := max(limit, MAX_STORED))
    trimmed = value if is_surely_short(value, 5 * _QUICK, _needs_conversion) else trimmer.trim(value)
    if trimmer.is_cut:
        trimmer.left = room = limit
        trimmed = trimmer.trim(value)
    trimmer.left = room  # For the generators and rows, which are read only now.
    text = _to_text(trimmed, trimmer, files, lazy)
    if not trimmer.is_cut:
        return _JsonText(text)
    lazy.may_start, trimmer = False, new_trimmer(room := limit // 2 + _END_MARGIN, keeps_end=True)
    try:
        trimmed = trimmer.trim(value)
        trimmer.left = room
        return _JsonText(text, _to_text(trimmed, trimmer, files, lazy))
    except Exception:  # The end is in a generator, or can't be written.
        return _JsonText(text, "")


def _to_text(value: Any, trimmer: Trimmer, files: ResultFiles, lazy: LazyParts | None) -> str:
    def fallback(other: Any) -> Any:
        if isinstance(other, File):
            return files.add(other)
        assert lazy
        if is_deferral(other):  # The work has not ended, so this must not pass for its result.
            lazy.error = ConfigError(_MISPLACED_DEFERRAL)
        if _convert(lazy, other) is not other:  # A computed field or a serialiser gave it, so it wasn't trimmed.
            return trimmer.trim(other)
        if hasattr(type(other), "keys") and hasattr(type(other), "__getitem__"):
            return trimmer.trim_pairs(as_record(other))
        # One such value must not cost the model the rest of the result.
        return trimmer.trim(lazy.read(other)) if isinstance(other, Iterable) else _no_json_form(other)

    room, files_before = trimmer.left, files.count
    try:
        return _storable_json(value, fallback)
    except (PydanticSerializationError, UnicodeError):
        # A second try would find iterators used up, and silently leave their items out.
        if trimmer.has_iterators or files_before:
            raise
    # Trimming replaces lone surrogates: first the value's own, and then any that a serialiser made.
    trimmer.left = room
    files.clear()
    plain = to_jsonable_python(trimmer.trim(value), bytes_mode="base64", fallback=fallback)
    trimmer.left = room
    return _storable_json(trimmer.trim(plain))


def _storable_json(value: Any, fallback: Callable[[Any], Any] | None = None) -> str:
    """Serialise a value as JSON, with U+FFFD in place of each NUL."""
    write = partial(to_json, bytes_mode="base64", inf_nan_mode="strings", fallback=fallback)
    if isinstance(value, Iterator):
        # A process aborts if it exits while a thread waits for the next item inside Pydantic's native code.
        items = bytearray()
        for item in value:
            items += write(item) + b","
        text = f"[{items[:-1].decode()}]"
    else:
        text = write(value).decode()
    if "\\u0000" in text:
        # Escaped backslashes are matched too, so that a backslash followed by "u0000" is left alone.
        return _NUL_OR_BACKSLASH_ESCAPE.sub(lambda match: "\ufffd" if match[0] == "\\u0000" else match[0], text)
    return text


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
