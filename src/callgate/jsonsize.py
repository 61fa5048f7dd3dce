"""Find out how long a value's JSON would be, before it is made.

A serialiser can't be stopped once it has begun, and a small value can have a vast JSON: a generator may never end,
and 40 lists that each hold the next one twice have 2**40 leaves. The sizes here leave out escapes and count a float as
three characters, so a value that is found too long really is.
"""

import copy
import dataclasses
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Reversible
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from itertools import chain
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel, PlainSerializer
from pydantic_core import to_json

from callgate.files import File

_MAX_DEPTH = 255  # Pydantic writes nothing deeper.
_WORTH_REMEMBERING = 200
_SURROGATE = re.compile("[\ud800-\udfff]")
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_SCALARS = (str, int, float, bool, Decimal, date, time, UUID)


def plain_size(value: Any, limit: int, convert: Callable[[Any], Any] | None = None) -> float:
    """Count the characters of a value's JSON, and stop once they pass `limit`.

    Return infinity if the value is too deep, or holds anything but JSON's own types and there is no `convert` for that.
    """
    size, level = 0, [value]
    for _ in range(_MAX_DEPTH):
        below: list[Any] = []
        copied = 0
        for item in level:
            kind = type(item)
            if kind is str:
                size += len(item) + 2
            elif kind is int:
                size += item.bit_length() >> 2 or 1
            elif kind is dict or kind is list or kind is tuple:
                size += len(item) + 1
                if size > limit:
                    return size
                below += item
                if kind is dict:
                    below += item.values()
            elif item is None or kind is bool or kind is float:
                size += 3
            elif convert:
                below.append(converted := convert(item))
                # Each of these is a copy, so they must not pile up until the next level counts them.
                if (copied := copied + (len(converted) if type(converted) in (list, dict, str) else 0)) > limit:
                    return size + copied
            else:
                return math.inf
        if not below or size > limit:
            return size
        level = below
    return math.inf


class Unmeasurable(Exception):
    """The value holds something that only a `Trimmer` can measure, such as a generator. The text names its type."""


def size_of(value: Any, limit: int) -> float:
    """Do the same for models, dates and the other types that Pydantic writes. Raise `Unmeasurable` if need be."""
    return plain_size(value, limit, lambda other: _converter(other.__class__)(other))


def is_surely_short(value: Any, limit: int, needs_trimmer: Callable[[type], bool]) -> bool:
    """Tell, at less cost than a `Trimmer`, that a value is no longer than about `limit`, and needs no change."""

    def convert(other: Any) -> Any:
        return _give_up(other) if needs_trimmer(type(other)) else _converter(other.__class__)(other)

    try:
        return plain_size(value, limit, convert) <= limit
    except Unmeasurable:
        return False


def _give_up(value: Any) -> Any:
    raise Unmeasurable(type(value).__name__)


@lru_cache(maxsize=1024)
def _converter(kind: Any) -> Callable[[Any], Any]:
    """Return a function that turns an instance into plain values of about the same size."""
    conversions: list[tuple[Any, Callable[[Any], Any]]] = [
        (dict, dict),
        (_COLLECTIONS, list),
        (str, str.__str__),
        (int, int),
        (float, float),
        (bytes | bytearray, _give_up),
    ]
    for base, convert in conversions:
        if issubclass(kind, base):
            return convert
    if _is_written_as_text(kind):
        return str
    if issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind):
        names, computed = _fields_of(kind) or ([], [])
        return _give_up if computed else lambda value: _values_of(value, names)
    return _give_up if issubclass(kind, Iterator) else lambda _: "about as long as a date"


class Items:
    """A list whose items are made `step` at a time, so that a vast table is never copied whole."""

    def __init__(self, count: int, items_in: Callable[[slice], list[Any]], step: int) -> None:
        self._starts, self._items_in, self._step = range(0, count, step), items_in, step

    def __iter__(self) -> Iterator[Any]:
        for start in self._starts:
            yield from self._items_in(slice(start, start + self._step))

    def __reversed__(self) -> Iterator[Any]:
        for start in reversed(self._starts):
            yield from reversed(self._items_in(slice(start, start + self._step)))


class Trimmer:
    """Makes any value safe for Pydantic to serialise, by cutting it off after about `limit` characters.

    What needs no change is not copied. An iterator is cut off as it is read, so `is_cut` may turn true only then.
    `convert` may replace any value that is not of JSON's own types. With `keeps_end`, the start is cut off instead.
    """

    def __init__(
        self,
        limit: int,
        is_late: Callable[[], bool] = bool,
        convert: Callable[[Any], Any] = lambda value: value,
        *,
        keeps_end: bool = False,
    ) -> None:
        self.left = limit
        self.is_cut = False
        self.has_iterators = False
        self._is_late, self._convert, self._keeps_end = is_late, convert, keeps_end
        self._edits = 0
        self._sizes: dict[int, int | None] = {}
        """By id: the size of each large container that was left as it is, and None for those being walked."""
        self._has_cycle = False
        self._remembers = True

    def trim(self, value: Any) -> Any:
        """Return the value or a shortened copy, with U+FFFD for each lone surrogate. Raise `TimeoutError` if late."""
        self._sizes.clear()  # A generator may reuse an object, or its id, for its next item.
        self._has_cycle = False
        (trimmed,) = self._trim_each([value]) or [None]
        if self._has_cycle and self.has_iterators:
            raise ValueError("The copy would lead back to an iterator that is not cut off.")
        return trimmed

    def trim_pairs(self, pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        """Return keys and values, such as a database row's, as a trimmed dict."""
        self._sizes.clear()
        return self._trim_pairs(pairs)

    def _trim_pairs(self, pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        if not self._keeps_end:
            return _paired(self._trim_each(chain.from_iterable(pairs)))
        kept = self._trim_each(chain.from_iterable(map(reversed, _backwards(pairs))))
        return _paired([*kept, *["\ufffd"] * (len(kept) % 2)][::-1])  # The key of a value that is cut is never shown.

    def _trim_items(self, items: Iterable[Any]) -> list[Any]:
        return self._trim_each(_backwards(items))[::-1] if self._keeps_end else self._trim_each(items)

    def _trim_each(self, items: Iterable[Any]) -> list[Any]:
        if self._is_late():
            raise TimeoutError
        kept = []
        for item in items:
            if self.left < 0:
                self._cut()
                break
            kind = type(item)  # The usual cases come first, and cost no call.
            if kind is str and len(item) <= self.left and item.isascii():
                self.left -= len(item) + 3
            elif kind is int:
                self.left -= (item.bit_length() >> 2 or 1) + 1
            elif item is None or kind is bool or kind is float:
                self.left -= 4
            elif kind is dict or kind is list:
                item = self._trim_container(item)
            else:
                item = self._trim_other(item)
            kept.append(item)
        return kept

    def _trim_other(self, value: Any) -> Any:
        if isinstance(value, File):
            self.left -= 40 + len(value.name or "")
            return value
        if (converted := self._convert(value)) is not value:
            self._edits += 1
            if not isinstance(converted, Iterator):
                return self._trim_converted(converted)
            value = converted
        if isinstance(value, (dict, *_COLLECTIONS)) or _fields_of(value.__class__):
            return self._trim_container(value)
        self.left -= 2
        if isinstance(value, str | bytes | bytearray):
            return self._trim_text(value)
        if isinstance(value, Iterator):
            self._edits, self.has_iterators = self._edits + 1, True
            if self._keeps_end:
                raise ValueError("The end of an iterator is not known.")
            return self._trim_lazily(value)
        if _is_written_as_text(type(value)):
            self.left -= len(str(value))
        elif isinstance(value, date | time | UUID):
            self.left -= 8
        return value

    def _trim_converted(self, value: Any) -> Any:
        # A converted value is a passing copy, whose id another may get. So no size is remembered inside it.
        remembers, self._remembers = self._remembers, False
        try:
            if isinstance(value, Items):
                self.left -= 2
                return self._trim_items(value)
            self.left = max(self.left, 0)
            return self._trim_each([value])[0]
        finally:
            self._remembers = remembers

    def _trim_text(self, text: str | bytes | bytearray) -> Any:
        if (excess := len(text) - max(self.left + 2, 0)) > 0:
            self._cut()
            # Base64 writes three bytes at a time, so only a cut between such groups leaves the end as it was.
            text = text[excess - excess % 3 :] if self._keeps_end else text[:-excess]
        self.left -= len(text)
        if isinstance(text, str) and _SURROGATE.search(text):
            self._edits += 1
            return _SURROGATE.sub("\ufffd", text)
        return text

    def _trim_container(self, value: Any) -> Any:
        size = self._sizes.get(id(value), math.inf)
        if size is None:  # Pydantic refuses a cycle, unless a serialiser leaves that part out.
            self._has_cycle = True
            return value
        if size <= self.left:
            self.left -= int(size)
            return value
        left, edits, self._sizes[id(value)] = self.left, self._edits, None
        self.left -= 2
        trimmed: Any
        if isinstance(value, dict):
            if self._keeps_end:
                trimmed = self._trim_pairs(dict.items(value))
                trimmed = value if self._edits == edits else trimmed
            else:
                kept = self._trim_each(chain.from_iterable(dict.items(value)))
                trimmed = value if self._edits == edits else _paired(kept)
        elif isinstance(value, _COLLECTIONS):
            kept = self._trim_items(value)
            trimmed = value if self._edits == edits else tuple(kept) if isinstance(value, tuple) else kept
        else:
            trimmed = self._trim_object(value)
        if self._remembers and trimmed is value and left - self.left >= _WORTH_REMEMBERING:
            self._sizes[id(value)] = left - self.left
        else:
            self._sizes.pop(id(value), None)
        return trimmed

    def _trim_object(self, value: Any) -> Any:
        """Trim a model or a dataclass. The copy has its class, so that its aliases and serialisers still apply."""
        names, computed = _fields_of(value.__class__) or ([], [])
        names = names[::-1] if self._keeps_end else names
        fields, edits = _values_of(value, names), self._edits
        kept = self._trim_each(fields)
        kept += map(self._trim_other, fields[len(kept) :])  # Past the limit they stay, but with nothing in them.
        for name in computed:
            self._check_computed(getattr(value, name))
        if self._edits == edits:
            return value
        trimmed = copy.copy(value)
        for name, old, new in zip(names, fields, kept, strict=True):
            if new is not old:
                object.__setattr__(trimmed, name, new)
        return trimmed

    def _check_computed(self, value: Any) -> None:
        """Refuse a computed field that is too long. It can't be trimmed, since Pydantic computes it again."""
        own = Trimmer(max(self.left, _WORTH_REMEMBERING), self._is_late)
        own._sizes = {key: None for key, size in self._sizes.items() if size is None}
        trimmed = own._trim_each([value])
        if own.has_iterators:
            to_json(trimmed, bytes_mode="base64", fallback=str)
        self.left = min(self.left, own.left)
        if own.is_cut:
            self._cut()
            raise OverflowError("A computed field is too long.")

    def _trim_lazily(self, items: Iterator[Any]) -> Iterator[Any]:
        # Each item is written before the next is asked for, so that none is kept.
        for item in items:
            if self.left < 0:
                self._cut()
                return
            yield self.trim(item)

    def _cut(self) -> None:
        self._edits, self.is_cut = self._edits + 1, True


def _is_written_as_text(kind: type) -> bool:
    # Pydantic's URLs are known by a method, since importing them would slow every start.
    return issubclass(kind, Decimal | PurePath) or hasattr(kind, "unicode_string")


def _backwards(items: Iterable[Any]) -> Iterator[Any]:
    return reversed(items if isinstance(items, Reversible) else list(items))


def _paired(keys_and_values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=False))


def _values_of(value: Any, names: list[str]) -> list[Any]:
    stored = getattr(value, "__dict__", {})  # Reading a deprecated field as an attribute would warn.
    return [stored[name] if name in stored else getattr(value, name, None) for name in names]


@lru_cache(maxsize=1024)
def _fields_of(kind: Any) -> tuple[list[str], list[str]] | None:
    """Name the attributes whose values Pydantic will walk, and the computed fields that may be containers."""
    if not hasattr(kind, "__pydantic_decorators__") or not hasattr(kind, "__pydantic_fields__"):
        return ([field.name for field in dataclasses.fields(kind)], []) if dataclasses.is_dataclass(kind) else None
    decorators = kind.__pydantic_decorators__
    # A plain serialiser writes something else in a value's place, such as the id of a large object.
    if any(each.info.mode == "plain" for each in decorators.model_serializers.values()):
        return None
    replaced = {
        n for each in decorators.field_serializers.values() if each.info.mode == "plain" for n in each.info.fields
    }
    names = [
        name
        for name, field in kind.__pydantic_fields__.items()
        if not (field.exclude or name in replaced or any(isinstance(each, PlainSerializer) for each in field.metadata))
    ]
    computed = [name for name, each in decorators.computed_fields.items() if each.info.return_type not in _SCALARS]
    if issubclass(kind, BaseModel) and kind.model_config.get("extra") == "allow":
        names.append("__pydantic_extra__")
    return names, computed
