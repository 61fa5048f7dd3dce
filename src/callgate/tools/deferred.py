"""What a tool returns when it has handed its work over to an outside system."""

from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin
from uuid import UUID

from callgate.durations import Duration, duration
from callgate.errors import ConfigError
from callgate.jsontext import storable

_LONGEST_REFERENCE = 1000


class Deferred:
    """Return this from a tool whose work goes on elsewhere. `Gate.complete` or `Gate.fail` ends its call later.

    Args:
        reference: The outside system's own id for the work, which people see as `Call.reference`.
        timeout: How long to wait for the end. After that a write is `unknown`, and a read is `failed`.
    """

    __slots__ = ("reference", "seconds")

    def __init__(self, reference: str | int | UUID | None = None, timeout: Duration = "24h") -> None:
        if not isinstance(reference, str | int | UUID | None):
            raise ConfigError(f"A reference must be text, a number or a UUID, not a {type(reference).__name__}.")
        # The work has been handed over by now, so a long reference is cut and not refused.
        self.reference = None if reference is None else storable(str(reference)[:_LONGEST_REFERENCE])
        self.seconds = duration("timeout", timeout)

    def __repr__(self) -> str:
        return f"Deferred(reference={self.reference!r}, timeout={self.seconds:g})"


def is_deferral(value: Any) -> bool:
    """Tell whether a value says that work was handed over, even if its author forgot the parentheses."""
    return value is Deferred or isinstance(value, Deferred)


def result_type(annotation: Any) -> Any:
    """Return the type of a function's results, which is its return annotation without `Deferred`."""
    options = _options(annotation)
    results = tuple(option for option in options if option is not Deferred)
    if len(results) == len(options):
        return annotation
    return Union[results] if results else Any  # noqa: UP007


def _options(annotation: Any) -> list[Any]:
    """Return the members of a union, also of one that is inside `Annotated`."""
    if get_origin(annotation) in (Union, UnionType):
        return [option for member in get_args(annotation) for option in _options(member)]
    if get_origin(annotation) is Annotated and Deferred in (inner := _options(annotation.__origin__)):
        return inner
    return [annotation]
