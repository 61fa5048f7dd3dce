"""Telling that two texts are the same to a reader, such as `INV-7` and `inv-7 `."""

import re
import unicodedata
from itertools import filterfalse
from typing import Any

from callgate.invisible import is_hidden

_DASHES = re.compile("[\u2010-\u2015\u2212]")


def plain_spelling(text: str) -> str:
    """Return a text without its letter case, character width, blanks, invisible characters and kinds of dash."""
    if text.isascii():
        return "".join(text.lower().split())
    folded = _folded("".join(filterfalse(_is_blank, text)))
    return "".join(_DASHES.sub("-", folded).split())


def has_words(text: str, query: str) -> bool:
    """Tell whether each word of a search stands in a text, in any order, letter case and character width."""
    folded = _folded(text)
    return all(word in folded for word in _folded(query).split())


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())


def is_same_person(one: str, other: str) -> bool:
    """Tell whether two user ids count as one person, who may not approve their own call."""
    return plain_spelling(one) == plain_spelling(other)


def _is_blank(character: str) -> bool:
    # A character that is newer than this Python is no blank, and a stored key must not depend on the version.
    return is_hidden(character) and unicodedata.category(character) not in ("Cn", "Co")


def plain_values(value: Any) -> Any:
    """Copy a JSON value with each string in its plain spelling."""
    if isinstance(value, dict):
        return {plain_spelling(key): plain_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_values(item) for item in value]
    return plain_spelling(value) if isinstance(value, str) else value
