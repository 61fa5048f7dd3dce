"""Putting off SIGTERM, which would end the process in the middle of a write, until the workers have stopped."""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

_workers: list[Callable[[], object]] = []
"""How to stop each worker that the signal would wait for."""
_has_come = threading.Event()


@contextmanager
def stopping_on_sigterm(stop: Callable[[], Coroutine[Any, Any, None]]) -> Iterator[None]:
    """Run `stop` when SIGTERM comes, and let the signal end the process once every such block has ended.

    A second SIGTERM ends it at once. An application that handles the signal itself is left to do so.
    """
    is_unhandled = signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _stop_workers)
    if not is_unhandled or threading.current_thread() is not threading.main_thread():
        yield
        return
    loop = asyncio.get_running_loop()

    def stop_worker() -> None:
        asyncio.run_coroutine_threadsafe(stop(), loop)

    _workers.append(stop_worker)
    signal.signal(signal.SIGTERM, _stop_workers)
    try:
        yield
    finally:
        _workers.remove(stop_worker)
        if not _workers and signal.getsignal(signal.SIGTERM) is _stop_workers:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if not _workers and _has_come.is_set():
            signal.raise_signal(signal.SIGTERM)


def _stop_workers(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _has_come.set()
    for stop_worker in _workers:
        stop_worker()
