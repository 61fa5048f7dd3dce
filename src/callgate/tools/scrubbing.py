"""Masking known secret values where a text repeats them, and leaving the rest of the text whole."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

from callgate.tools.secret_names import kind_of

MASK = "***"
_SHORTEST = 3
"""A security code has three digits. A shorter value, such as 1, stands in most texts by chance."""
_GROUPED = 6
"""From this length, people type a code in groups, as in "123 456"."""
_LONG = 8
"""From this length, a value is masked even inside a word or a number."""
_KNOWN_BY = 64
"""A longer value is known by this much of its start, which bounds the work at each place in a text."""
_LONG_NUMBER = 10**11
"""A shorter number may be an amount that equals a PIN by chance, and an amount must stay readable."""
_SEPARATOR_CATEGORIES = ("Pd", "Cf")
# Korean, Chinese and Japanese put no blank after a word, so their letters don't count as going on with one.
_LETTER_OR_DIGIT = r"[\dA-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f]"
_WORD_START = re.compile(rf"{_LETTER_OR_DIGIT}+\Z")
_WORD_END = re.compile(_LETTER_OR_DIGIT)
_NUMBER_START = re.compile(r"\d[.,:-]\d\Z")
_NUMBER_END = re.compile(r"\d[.,:-]\d")
_ESCAPE = re.compile(r"(\\[nrt]|\\u[0-9a-f]{4}|\\x[0-9a-f]{2}|%[0-9a-f]{2})\Z", re.IGNORECASE)
_LOOK_BACK = 24


class Scrubber:
    """Masks the given values in a text, whatever their letter case, character width, grouping and escapes.

    The time that a text takes grows with its length, and not with the number of values.
    """

    def __init__(self, values: Iterable[str], mask: str = MASK) -> None:
        self._mask = mask
        self._spellings = {
            spelling for value in set(values) if len(_plain(value)) >= _SHORTEST for spelling in _spellings_of(value)
        }
        plain = set(map(_plain, self._spellings))
        self._long = _Finder({each for each in plain if len(each) >= _LONG}, _LONG)
        self._short = _Finder({each for each in plain if len(each) < _LONG}, _SHORTEST)

    def __call__(self, text: str) -> str:
        # Long values go first, so that the code in "4242424242424242,123" is not taken for the end of a number.
        text = _masked(text, self._long.spans(text), self._mask)
        return _masked(text, (span for span in self._short.spans(text) if self._is_meant(text, *span)), self._mask)

    def _is_meant(self, text: str, start: int, end: int) -> bool:
        """Tell whether a match of a short value is that value, and not a part of ordinary text."""
        found = text[start:end]
        if found not in self._spellings:
            plain = _plain(found)
            is_regrouped = len(plain) != len(found)
            if plain.isalpha() or (is_regrouped and (len(plain) < _GROUPED or "." in found)):
                return False
        return _starts_a_word(text, start) and _ends_a_word(text, end)


class _Finder:
    """Finds any of a set of plain spellings, which have at least `shortest` characters."""

    def __init__(self, wanted: set[str], shortest: int) -> None:
        self._shortest = shortest
        self._wanted = {each[:_KNOWN_BY]: len(each) for each in sorted(wanted, key=len)}
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for each in self._wanted:
            self._lengths[each[:shortest]].add(len(each))

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and the end of each match, in the order of their starts."""
        if not self._wanted:
            return
        plain, places = _plain(text), None
        for at in range(len(plain) - self._shortest + 1):
            for length in self._lengths.get(plain[at : at + self._shortest], ()):
                if whole := self._wanted.get(plain[at : at + length]):
                    places = places or [place for place, character in enumerate(text) if _plain_character(character)]
                    yield places[at], places[min(at + whole, len(plain)) - 1] + 1


def scrubbed(value: Any, scrub: Callable[[str], str]) -> Any:
    """Copy a JSON value with each string masked, and each number that is as long as a card's."""
    if isinstance(value, dict):
        return {name: scrubbed(item, scrub) for name, item in value.items()}
    if isinstance(value, list):
        return [scrubbed(item, scrub) for item in value]
    if isinstance(value, int) and value >= _LONG_NUMBER and (masked := scrub(str(value))) != str(value):
        return masked
    return scrub(value) if isinstance(value, str) else value


def texts_in(value: Any) -> Iterator[str]:
    """Yield each string and number in a JSON value as text."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def masked_texts(value: Any, masked: Any) -> Iterator[str]:
    """Yield each string and number of a JSON value that its masked copy hides."""
    if masked == MASK:
        yield from texts_in(value)
    elif isinstance(value, dict) and isinstance(masked, dict):
        for name in value.keys() & masked.keys():
            yield from masked_texts(value[name], masked[name])
    elif isinstance(value, list) and isinstance(masked, list):
        for item, masked_item in zip(value, masked, strict=False):
            yield from masked_texts(item, masked_item)


def _spellings_of(value: str) -> set[str]:
    if value.isascii() and value.isalnum():
        return {value}
    encoded = value.encode(errors="backslashreplace")
    escaped = (
        repr(value)[1:-1],
        repr(encoded)[2:-1],
        json.dumps(value)[1:-1],
        json.dumps(value, ensure_ascii=False)[1:-1],
    )
    composed = unicodedata.normalize("NFC", value), unicodedata.normalize("NFD", value)
    return {value, *escaped, *composed, quote(encoded, safe=""), quote_plus(encoded)}


def _plain(text: str) -> str:
    return text.translate({ord(character): _plain_character(character) for character in set(text)})


@lru_cache(maxsize=4096)
def _plain_character(character: str) -> str:
    """Return one character without its case and width, or nothing for one that only separates groups."""
    if character.isspace() or character in ".\u2212" or unicodedata.category(character) in _SEPARATOR_CATEGORIES:
        return ""
    folded = unicodedata.normalize("NFKC", character).casefold()
    return folded if len(folded) == 1 else character


def _starts_a_word(text: str, start: int) -> bool:
    before = text[max(0, start - _LOOK_BACK) : start]
    if _ESCAPE.search(before):
        return True
    if _WORD_END.match(text, start) and (word := _WORD_START.search(before)):
        return word[0].isalpha() and kind_of(word[0]) == "secret"  # As in "cvv123".
    return not _NUMBER_START.search(before + text[start])


def _ends_a_word(text: str, end: int) -> bool:
    return not ((_WORD_END.match(text, end - 1) and _WORD_END.match(text, end)) or _NUMBER_END.match(text, end - 1))


def _masked(text: str, spans: Iterable[tuple[int, int]], mask: str) -> str:
    """Put one mask in the place of each span, or of each set of spans that overlap."""
    parts, done = [], 0
    for start, end in spans:
        if start >= done:
            parts += [text[done:start], mask]
        done = max(done, end)
    return "".join([*parts, text[done:]])
