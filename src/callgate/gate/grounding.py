"""Tell where each value in a call's arguments came from. Nothing here does I/O or changes anything.

A value is grounded if the schema fixes it, the user typed it, or a trusted field held it. That keeps injected text
from supplying one, so each test here answers "not grounded" when it is in doubt.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, NamedTuple

from callgate.forks import cached_property
from callgate.jsontext import loads
from callgate.tools import schema_walk
from callgate.tools.schema_walk import Json

Value = str | int | float

_MAX_WORK = 1_000_000_000
"""The characters that one reply's values may be looked for in, all told. Later values are not grounded."""
_WORK_FOR_A_SOURCE = 2000
_MAX_OCCURRENCES = 1000

_HANGUL = "가-힣"
_SEPARATOR = (
    rf"(?!(?<=\d)[,\u00a0\u2009\u202f]\d|(?<=[{_HANGUL}])[{_HANGUL}])"  # These join the two sides.
    rf"[\s\0,;|`\"“”«»—()\[\]{{}}<>、。，！？：；（）「」『』【】ぁ-ゖァ-ヺ\u4e00-\u9fff{_HANGUL}]"
)
_PARTICLES = (
    "에게|에서|한테|으로|부터|까지|입니다|이에요|예요|라고|처럼|[은는이가을를에께로와과의도만랑님씨요]"  # Korean.
)
_BEFORE = re.compile(rf"[#*_'‘$€£¥₩]*{_SEPARATOR}")
_AFTER = re.compile(rf"[.:!?…%*_'’$€£¥₩]*{_SEPARATOR}|(?:{_PARTICLES}){{1,3}}[.!?…]*{_SEPARATOR}")
_MULTIPLIERS = frozenset("十百千万萬億亿십백천만억")
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,39})(?:\.[0-9]{1,40})?")
_TYPED_NUMBER = re.compile(r"-?(?:[1-9][0-9]{0,2}(?:,[0-9]{3}){1,12}|0|[1-9][0-9]{0,39})(?:\.[0-9]{1,40})?")
# `lower` would turn the signs for kelvin, ångström and ohm, and a few letters, into the letters that they resemble.
_CAN_BE_LOWERED = re.compile("[^\u0130\u03f4\u2126\u212a\u212b]+")


class Origin(StrEnum):
    """Where a value came from, from the strongest to the weakest."""

    SCHEMA = auto()
    USER = auto()
    TOOL = auto()
    MODEL = auto()
    UNTRUSTED = auto()


GROUNDED = (Origin.SCHEMA, Origin.USER, Origin.TOOL)


@dataclass(eq=False, repr=False)
class Result:
    """What an earlier call showed the model. Each part is JSON, and is read only if a search gets that far."""

    call_id: str
    tool: str
    shown: str
    trusted: str
    """The parts that ground a value. A call that was not grounded itself has none."""
    made_up: str
    """The values in its own arguments that were not grounded."""
    is_write: bool

    @cached_property
    def trusted_values(self) -> set[Value]:
        return {form for value in values_in(loads(self.trusted)) for form in _forms(value)}

    @cached_property
    def other_text(self) -> "Text":
        return Text(str(value) for value in values_in(loads(self.shown)) if value not in self.trusted_values)

    @cached_property
    def _made_up(self) -> tuple[str, set[Value]]:
        values = loads(self.made_up)
        words = [_words(value) for value in values]
        whole = {form for value, own in zip(values, words, strict=True) for form in (value, "".join(own))}
        return "\0".join(f" {' '.join(own)} " for own in words), whole | Text(map(str, values)).numbers

    def may_echo(self, value: Value) -> bool:
        """Tell whether the call was given this value ungrounded, in any spelling, and may only have passed it on."""
        (text, whole), words = self._made_up, _words(value)
        return not whole.isdisjoint({*_forms(value), "".join(words)}) or f" {' '.join(words)} " in text


class Finding(NamedTuple):
    value: Value
    origin: Origin
    result: Result | None = None
    """Where it was found, unless that was in a message."""


class Text:
    """Pieces of text in which a value can stand whole. No value stands across two of them."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self.lowered = _lowered("\0".join(["", *pieces, ""]))

    @cached_property
    def numbers(self) -> set[Value]:
        """Return each number that stands whole, with `1,250` as 1250."""
        found = (match[0] for match in _TYPED_NUMBER.finditer(self.lowered) if self._is_whole(*match.span()))
        return {form for digits in found for form in _forms(digits.replace(",", ""))}

    def holds(self, value: Value) -> bool:
        if not isinstance(value, str):
            return value in self.numbers
        if not value or value != value.strip() or "\0" in value:
            return False
        sought, end = _lowered(value), 0
        for _ in range(_MAX_OCCURRENCES):
            if (start := self.lowered.find(sought, end)) < 0:
                break
            if self._is_whole(start, end := start + len(sought)):
                return True
        return bool(_PLAIN_NUMBER.fullmatch(value)) and value in self.numbers

    def _is_whole(self, start: int, end: int) -> bool:
        """Tell whether only quotes, signs and the like lie between this stretch and a separator on each side."""
        before, after = self.lowered[max(start - 8, 0) : start + 1][::-1], self.lowered[end - 1 : end + 16]
        if _MULTIPLIERS & {before[1], after[1]} and _TYPED_NUMBER.fullmatch(self.lowered, start, end):
            return False  # 5만 is 50,000.
        return bool(_BEFORE.match(before, 1) and _AFTER.match(after, 1))


class Sources:
    """All that the model had been shown in a conversation. `results` are in the order in which they came."""

    def __init__(self, typed: Iterable[str], outside: Iterable[str], results: Sequence[Result]) -> None:
        self._typed, self._outside, self._results = Text(typed), Text(outside), results
        self._work_for_a_value = len(self._typed.lowered) + len(self._outside.lowered)
        self._work_for_a_value += sum(len(each.shown) + len(each.made_up) + _WORK_FOR_A_SOURCE for each in results)
        self._found: dict[Value, Finding] = {}

    def find(self, value: Value) -> Finding:
        """Return the strongest origin of a value that the schema doesn't fix."""
        if value not in self._found:
            has_work_left = len(self._found) * self._work_for_a_value < _MAX_WORK
            self._found[value] = self._search(value) if has_work_left else Finding(value, Origin.MODEL)
        return self._found[value]

    def _search(self, value: Value) -> Finding:
        if self._typed.holds(value):
            return Finding(value, Origin.USER)
        if result := self._trusted_source(value):
            return Finding(value, Origin.TOOL, result)
        if self._outside.holds(value):
            return Finding(value, Origin.UNTRUSTED)
        for result in self._results:
            if result.other_text.holds(value) and not result.may_echo(value):
                return Finding(value, Origin.UNTRUSTED, result)
        return Finding(value, Origin.MODEL)

    def _trusted_source(self, value: Value) -> Result | None:
        for place, result in enumerate(self._results):
            if value in result.trusted_values and not result.may_echo(value):
                # What a write was given may have been stored, and can then come back in any later result.
                is_stored = any(other.is_write and other.may_echo(value) for other in self._results[:place])
                return None if is_stored else result
        return None


def weakest(findings: Iterable[Finding]) -> Origin:
    return max((finding.origin for finding in findings), key=list(Origin).index, default=Origin.SCHEMA)


def chosen_values(arguments: Json, schema: Json) -> dict[str, list[Value]]:
    """Return, for each argument, the strings and numbers in it that the schema doesn't fix."""
    branches = list(schema_walk.branches(schema, schema))
    return {name: list(dict.fromkeys(_chosen({name: value}, branches, schema))) for name, value in arguments.items()}


def values_in(value: Any) -> Iterator[Value]:
    """Yield each string, number and key in a JSON value."""
    todo = [value]
    while todo:
        if isinstance(value := todo.pop(), dict):
            todo += [*value, *value.values()]
        elif isinstance(value, list):
            todo += value
        elif value is not None and not isinstance(value, bool):
            yield value


def _chosen(value: Any, branches: list[Json], root: Json) -> Iterator[Value]:
    if value is None or isinstance(value, bool) or any(_fixes(branch, value) for branch in branches):
        return
    if isinstance(value, dict):
        names = list(schema_walk.branches([branch.get("propertyNames") for branch in branches], root))
        for key, item in value.items():
            if not any(key in schema_walk.members(branch, "properties") for branch in branches):
                yield from _chosen(key, names, root)
            yield from _chosen(item, schema_walk.inner_branches(branches, key, root), root)
    elif isinstance(value, list):
        inner = schema_walk.inner_branches(branches, None, root)
        for item in value:
            yield from _chosen(item, inner, root)
    else:
        yield value


def _fixes(schema: Json, value: Any) -> bool:
    fixed = (*schema.get("enum", ()), schema.get("const"), schema.get("default"))
    return any(each == value and not isinstance(each, bool) for each in fixed)  # In Python, True equals 1.


def _forms(value: Value) -> tuple[Value, ...]:
    """Return a value as text, and as a number if it is one. `"007"` is not the number 7."""
    if not isinstance(value, str):
        return value, str(value).removesuffix(".0")
    return (value, float(value) if "." in value else int(value)) if _PLAIN_NUMBER.fullmatch(value) else (value,)


def _lowered(text: str) -> str:
    return text.lower() if text.isascii() else _CAN_BE_LOWERED.sub(lambda match: match[0].lower(), text)


def _words(value: Value) -> list[str]:
    """Split a value into what stays the same when a tool tidies its case, width, blanks and punctuation."""
    return re.findall(r"[0-9]+|[a-z]+|[^\W_]", unicodedata.normalize("NFKC", str(value).removesuffix(".0")).casefold())
