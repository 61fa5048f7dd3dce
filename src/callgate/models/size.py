"""Bound what a provider's reply may hold. Parsed JSON can take thirty times the memory of its text."""

import re
from itertools import islice
from typing import Any

from callgate.models.wire import ModelError

MAX_VALUES = 1_000_000
# A match ends at a bracket or a comma outside any string, or at the end. Nothing in it can backtrack.
_UP_TO_A_VALUE = re.compile(rb'(?:[^"\[{,]++|"(?:[^"\\]++|\\.?)*+"?)*+(?:[\[{,]|\Z)', re.DOTALL)


def has_too_many_values(data: bytes) -> bool:
    """Tell whether a JSON text is past the limit, without parsing it. Each bracket or comma starts a value."""
    return len(data) > MAX_VALUES and any(islice(_UP_TO_A_VALUE.finditer(data), MAX_VALUES, None))


def check_values(data: bytes) -> None:
    if has_too_many_values(data):
        raise _too_many()


class ValueCount:
    """Counts the values that are kept of one stream, whose events may each be small."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, count: int) -> None:
        self._count += count
        if self._count > MAX_VALUES:
            raise _too_many()

    def add_value(self, value: Any) -> None:
        left = [value]
        self.add(1)
        while left:
            if isinstance(value := left.pop(), dict | list):
                self.add(len(value))
                left += value.values() if isinstance(value, dict) else value


def _too_many() -> ModelError:
    return ModelError(f"The server's answer holds more than {MAX_VALUES:,} JSON values.")
