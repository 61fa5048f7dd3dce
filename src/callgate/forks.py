"""State that belongs to one process. Threads, locks and connections are of no use to a forked child."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

T = TypeVar("T")

if TYPE_CHECKING:
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property:
        """Compute an attribute once, with no lock. On Python 3.11, a child may inherit that of `functools` locked."""

        def __init__(self, compute):
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            if getattr(type(instance), self._compute.__name__) is not self:  # An override asks, through `super()`.
                return self._compute(instance)
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


def at_fork(**hooks: Callable[[], object]) -> None:
    """Register the hooks of `os.register_at_fork`, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


class PerProcess(Generic[T]):
    """A value that each process makes for itself when it first needs one.

    `make` must be cheap and start nothing, since two threads may both call it and only one value is kept.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        # A child keeps its parent's value too: finalising it could close sockets that the parent still uses.
        self._values: dict[object, T] = {}

    def get(self) -> T:
        if _process not in self._values:
            self._values.setdefault(_process, self._make())
        return self._values[_process]


def this_process() -> object:
    """Return a token for the running process. Unlike a process id, it is never used again."""
    return _process


def _enter_child() -> None:
    global _process
    _process = object()


_process = object()
at_fork(after_in_child=_enter_child)
