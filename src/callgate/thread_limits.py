"""Limit the threads that each of the application's plain functions may hold.

A thread can't be stopped, so a function that hangs keeps its thread for good. Counting by function keeps one that
hangs from taking the threads that the others, and the ledger, need.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from callgate.blocking import start_thread
from callgate.forks import PerProcess

T = TypeVar("T")
MAX_RUNNING = 256
"""The threads of one function. Further calls wait for one."""
MAX_HUNG = 64
"""The threads of one function that are past their time-out. Further calls are refused."""
MAX_HUNG_IN_ALL = 512
"""The same for the process. Past it, a function is refused as soon as it has one such thread."""


class NoThread(Exception):
    """A function was not started. The message says why."""


async def start_limited(
    key: Hashable, seconds: float, function: Callable[..., T], *args: Any, hung_after: float | None = None
) -> Future[T]:
    """Start a function on a thread that counts against `key`, and as hung after `hung_after` or else `seconds`.

    Wait up to `seconds` for a free thread. Raise `NoThread` if there is none.
    """
    counts, ticket = _counts.get(), object()
    turn = counts.enter(key, ticket)
    try:
        if turn:
            async with asyncio.timeout(seconds):
                await asyncio.wrap_future(turn)
        counts.set_deadline(key, ticket, time.monotonic() + (hung_after or seconds))
        started = start_thread(function, *args)
    except BaseException as error:
        counts.leave(key, ticket)
        if isinstance(error, TimeoutError):
            raise NoThread(f"all of its {MAX_RUNNING} threads stayed busy for {seconds:.3g} s") from None
        if isinstance(error, RuntimeError):
            raise NoThread("the system would not start another thread") from None
        raise
    started.add_done_callback(lambda _: counts.leave(key, ticket))
    return started


def has_threads_to_spare(key: Hashable) -> bool:
    """Tell whether so few of a function's threads hang that another try is worth one more."""
    return _counts.get().hung(key) < MAX_HUNG // 8


class _Counts:
    """Who holds a thread and who waits for one, by function, on all event loops of the process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may end a waiting coroutine while we hold it.
        self._deadlines: dict[Hashable, dict[object, float]] = {}
        self._waiting: dict[Hashable, dict[object, Future[None]]] = {}

    def enter(self, key: Hashable, ticket: object) -> Future[None] | None:
        """Take a thread and return None, or return a future that ends when one has been taken for the ticket."""
        with self._lock:
            running = self._deadlines.setdefault(key, {})
            if hung := _hung(running):
                if hung >= MAX_HUNG or sum(map(_hung, self._deadlines.values())) >= MAX_HUNG_IN_ALL:
                    raise NoThread(f"{hung} of its earlier calls timed out and still hold their threads")
            if len(running) < MAX_RUNNING:
                running[ticket] = math.inf
                return None
            turn: Future[None] = Future()
            turn.set_running_or_notify_cancel()  # So that only `leave` takes it out of the queue.
            self._waiting.setdefault(key, {})[ticket] = turn
            return turn

    def hung(self, key: Hashable) -> int:
        with self._lock:
            return _hung(self._deadlines.get(key, {}))

    def set_deadline(self, key: Hashable, ticket: object, deadline: float) -> None:
        with self._lock:
            self._deadlines[key][ticket] = deadline

    def leave(self, key: Hashable, ticket: object) -> None:
        """Give up a thread or a place in the queue, and hand a free thread to whoever has waited longest."""
        with self._lock:
            running, waiting = self._deadlines[key], self._waiting.get(key, {})
            running.pop(ticket, None)
            waiting.pop(ticket, None)
            if waiting and len(running) < MAX_RUNNING:
                running[first := next(iter(waiting))] = math.inf
                waiting.pop(first).set_result(None)
            if not waiting:
                self._waiting.pop(key, None)
            if not running:
                del self._deadlines[key]


def _hung(deadlines: dict[object, float]) -> int:
    return sum(map(time.monotonic().__ge__, deadlines.values()))


_counts = PerProcess(_Counts)
