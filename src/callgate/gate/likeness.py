"""Telling whether two calls' arguments ask for the same, though a model has worded them anew."""

import re
from decimal import Decimal
from typing import Any

from callgate.spelling import plain_spelling
from callgate.tools.secret_names import words_of

PROSE_NAMES = {
    *("memo", "note", "notes", "reason", "description", "comment"),
    *("message", "subject", "title", "body", "text"),
}
_NUMBER = re.compile(r"-?[0-9]{1,30}(\.[0-9]{1,30})?")


def are_alike(one: Any, other: Any) -> bool:
    """Tell whether two JSON values differ at most in spelling, order, prose and what only one of them says."""
    if isinstance(one, dict) and isinstance(other, dict):
        names = (name for name in one.keys() & other.keys() if not _is_prose_field(name, one[name]))
        return all(are_alike(one[name], other[name]) for name in names)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(are_alike, sorted(one, key=_sort_key), sorted(other, key=_sort_key)))
    return _is_prose(one) or _is_prose(other) or _plain(one) == _plain(other)


def _is_prose_field(name: str, value: Any) -> bool:
    return isinstance(value, str) and bool(PROSE_NAMES.intersection(words_of(name)[-1:]))


def _is_prose(value: Any) -> bool:
    return value is None or (isinstance(value, str) and len(value.split(maxsplit=2)) not in (1, 2))


def _plain(value: Any) -> str | Decimal:
    text = plain_spelling(str(value))
    return Decimal(text).normalize() if _NUMBER.fullmatch(text) else text


def _sort_key(value: Any) -> str:
    """Order a list by what identifies each item. Items with nothing of that kind keep their order."""
    if isinstance(value, dict):
        own = {name: item for name, item in value.items() if not isinstance(item, dict | list)}
        return str([_sort_key(own[name]) for name in sorted(own) if not _is_prose_field(name, own[name])])
    return "" if isinstance(value, list) or _is_prose(value) else str(_plain(value))
