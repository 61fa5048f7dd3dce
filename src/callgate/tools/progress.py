"""What a tool says about how far it has come. People see this, and the model never does."""

import math
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, Self

from callgate.errors import ConfigError
from callgate.jsontext import loads

listeners: dict[str, Callable[["Progress"], None]] = {}
"""Who takes the reports of each call that is running in this process, by the call's id."""


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a running or deferred call has come."""

    message: str | None
    done: float | None
    total: float | None

    @classmethod
    def read(cls, stored: str) -> Self:
        return cls(*loads(stored))

    @classmethod
    def of(cls, message: Any, done: Any, total: Any) -> Self:
        if not isinstance(message, str | None):
            raise ConfigError('Progress takes its text first, and numbers by name: ("Copying", done=3, total=10).')
        return cls(message, _number("done", done), _number("total", total))


class Reported:
    """What `Context.progress` returns. Other libraries' reports are awaited, and that habit must not break a write."""

    def __await__(self) -> Generator[None]:
        yield from ()


def _number(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, Real | Decimal):
        raise ConfigError(f"The {name} of a progress report must be a number, not a {type(value).__name__}.")
    # A share that came out as NaN, or is too large for a float, is no reason to break off a write.
    with suppress(ArithmeticError, ValueError):
        return number if math.isfinite(number := float(value)) else None
    return None
