"""Run functions on one particular thread, for objects that work only there, such as a `sqlite3` cursor."""

import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Released(Exception):
    """A function was not run, because its thread had been released."""


class HeldThread:
    """The thread that calls `serve` runs what other threads give to `run`, until `release`."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock, self._is_released = threading.Lock(), False

    def serve(self) -> None:
        while job := self._jobs.get():
            job()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run a function on the held thread, and wait for it."""
        outcome, context = Future[Any](), contextvars.copy_context()

        def job() -> None:
            try:
                outcome.set_result(context.run(function, *args))
            except BaseException as error:
                outcome.set_exception(error)

        with self._lock:  # A job that came after the release would be waited for for ever.
            if self._is_released:
                raise Released
            self._jobs.put(job)
        return outcome.result()

    def release(self) -> None:
        with self._lock:
            self._is_released = True
            self._jobs.put(None)
