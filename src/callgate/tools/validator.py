"""Compile a JSON Schema into a validator whose patterns can't be made to take long.

Most patterns run in the validator's own engine, in linear time. The others run in the `regex` package, under a time
limit. When that is reached the whole value is refused, also where a `not` would have made a success of the failure.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol, TypeVar

import jsonschema_rs
from jsonschema_rs import ValidationError

from callgate import patterns
from callgate.errors import ConfigError
from callgate.jsontext import dumps
from callgate.schema_dialects import translate
from callgate.schema_rewrite import Json, rewrite, subschemas
from callgate.tools.arguments import printable
from callgate.tools.refusals import VALUE_PLACEHOLDER

T = TypeVar("T")

_MATCHING_SECONDS = 0.25
"""The processor time that the timed patterns have together, in one pass over a value."""
_MAX_LINEAR_SIZE = 300
"""Linear time is the text's length times the pattern's size, so a larger pattern is timed too."""
_MAX_TIMED_SIZE = 100_000
_TIMED_KEYWORD = "callgateTimedPattern"
_TOO_SLOW = "can't be checked against its pattern in time. Send a shorter or a plainer text"


class Validator(Protocol):
    def is_valid(self, instance: Any, /) -> bool: ...
    def iter_errors(self, instance: Any, /) -> Iterator[ValidationError]: ...


def compile_schema(schema: Json | bool) -> Any:
    """Compile a `Validator`. It reads the forms of OpenAPI 3.0 too, and JavaScript's patterns."""
    if not isinstance(schema, dict):
        return _compile(schema)
    schema = translate(schema, keep_draft=True)
    has_timed = '"pattern' in dumps(schema) and any(_timed_pattern(n) or _timed_names(n) for n in subschemas(schema))
    return _TimedValidator(schema) if has_timed else _compile(schema)


def _compile(schema: Json | bool, **keywords: Any) -> Validator:
    options: Json = {"offline": True, "validate_formats": True, "mask": VALUE_PLACEHOLDER, "keywords": keywords or None}
    return jsonschema_rs.validator_for(schema, pattern_options=jsonschema_rs.RegexOptions(), **options)


def _timed_pattern(node: Json) -> str | None:
    return pattern if isinstance(pattern := node.get("pattern"), str) and not _is_linear(pattern) else None


def _timed_names(node: Json) -> list[str]:
    named = node.get("patternProperties")
    return [pattern for pattern in named if not _is_linear(pattern)] if isinstance(named, dict) else []


@lru_cache(maxsize=1024)
def _is_linear(pattern: str) -> bool:
    # The linear engine would take `\<` and `\>` for the edges of a word.
    if patterns.unrolled_size(pattern) > _MAX_LINEAR_SIZE or "\\<" in pattern or "\\>" in pattern:
        return False
    try:
        _compile({"pattern": pattern})
    except ValidationError:
        return False
    return True


@dataclass(slots=True)
class _Allowance:
    seconds: float


_ALLOWANCE: ContextVar[_Allowance] = ContextVar("pattern_allowance")


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> Callable[[str], bool]:
    """Compile a timed pattern into a function that says no once the time is used up."""
    import regex  # type: ignore[import-untyped]

    try:
        if patterns.unrolled_size(pattern, at_least=True) > _MAX_TIMED_SIZE:  # Compiling it would fill the memory.
            raise ValueError("it repeats too much")
        if len(translated := patterns.to_python(pattern)) > _MAX_TIMED_SIZE:
            raise ValueError("it is too long")
        compiled = regex.compile(translated, regex.VERSION0, cache_pattern=False)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise ConfigError(
            f"its schema is broken: the pattern {printable(pattern, 80)} can't be used: {cause}"
        ) from None
    prepare = patterns.as_utf16 if patterns.has_surrogates(pattern) else str

    def matches(text: str) -> bool:
        allowance, start = _ALLOWANCE.get(), time.thread_time()
        if allowance.seconds <= 0:
            return False
        try:
            found = compiled.search(prepare(text), timeout=allowance.seconds, concurrent=False)
        except (TimeoutError, MemoryError):
            allowance.seconds = 0
            return False
        allowance.seconds -= time.thread_time() - start
        return found is not None

    return matches


class _TimedPattern:
    """The keyword that takes the place of `pattern`."""

    def __init__(self, parent: Json, pattern: str, path: Any) -> None:
        self._pattern, self._matches = pattern, _matcher(pattern)

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and not self._matches(instance):
            raise ValueError(f'does not match "{self._pattern}"' if _ALLOWANCE.get().seconds > 0 else _TOO_SLOW)


class _TooSlow:
    """A keyword that refuses every value, since only a validator can make a `ValidationError`."""

    def __init__(self, *_: Any) -> None: ...

    def validate(self, instance: Any) -> None:
        raise ValueError(f"a text {_TOO_SLOW}")


class _TimedValidator:
    def __init__(self, schema: Json) -> None:
        def move_pattern(node: Json, root: Json) -> None:
            if pattern := _timed_pattern(node):
                _matcher(pattern)  # A broken one is reported in our own words.
                node[_TIMED_KEYWORD] = node.pop("pattern")

        self._schema = rewrite(schema, move_pattern)
        self._for_names = {pattern: _matcher(pattern) for node in subschemas(schema) for pattern in _timed_names(node)}
        self._validator = self._compile_for([])

    def is_valid(self, instance: Any) -> bool:
        is_valid, is_in_time = self._run(instance, lambda validator: validator.is_valid(instance))
        return bool(is_valid) and is_in_time

    def iter_errors(self, instance: Any) -> Iterator[ValidationError]:
        errors, is_in_time = self._run(instance, lambda validator: list(validator.iter_errors(instance)))
        if is_in_time:
            return iter(errors or ())
        # What else was found may follow only from giving up.
        late = [error for error in errors or () if error.message == _TOO_SLOW]
        return iter(late[:1]) if late else _compile({_TIMED_KEYWORD: 1}, **{_TIMED_KEYWORD: _TooSlow}).iter_errors({})

    def _run(self, instance: Any, check: Callable[[Validator], T]) -> tuple[T | None, bool]:
        """Make one pass over a value. Return its result, and whether the patterns had enough time."""
        token = _ALLOWANCE.set(allowance := _Allowance(_MATCHING_SECONDS))
        try:
            validator = self._compile_for(sorted(set(_keys_in(instance)))) if self._for_names else self._validator
            return check(validator), allowance.seconds > 0
        except ValidationError:  # The names are too many to compile.
            return None, False
        finally:
            _ALLOWANCE.reset(token)

    def _compile_for(self, names: list[str]) -> Validator:
        """Compile the schema with each timed pattern of `patternProperties` replaced by the names that it matches."""
        lists = {}
        for number, (pattern, matches) in enumerate(self._for_names.items()):
            matching = [re.sub(r"[\\^$.*+?()[\]{}|]", r"\\\g<0>", name) for name in names if matches(name)]
            # The first alternative matches nothing. It keeps two patterns that match the same names apart.
            lists[pattern] = f"^(?:{'|'.join([f'x^{number}', *matching])})$"

        def replace(node: Json, root: Json) -> None:
            if isinstance(named := node.get("patternProperties"), dict):
                node["patternProperties"] = {lists.get(pattern, pattern): inner for pattern, inner in named.items()}

        return _compile(rewrite(self._schema, replace), **{_TIMED_KEYWORD: _TimedPattern})


def _keys_in(value: Any) -> Iterator[str]:
    todo = [value]
    while todo:
        if isinstance(value := todo.pop(), dict):
            yield from value
            todo += value.values()
        elif isinstance(value, list):
            todo += value
