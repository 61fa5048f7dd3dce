"""Crossing between blocking and async code, on daemon threads that can't keep the process alive."""

import asyncio
import atexit
import contextvars
import functools
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from callgate.errors import CallgateError, ConfigError
from callgate.forks import PerProcess
from callgate.protected_tasks import cancel_protected

P = ParamSpec("P")
T = TypeVar("T")
_IDLE_SECONDS = 20
_LAST_RECORD_SECONDS = 2


class _Threads:
    """A pool with no upper size, so that a hung function holds up no other. `thread_limits.py` bounds each one."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._idle: list[None] = []  # One token for each free thread; append and pop are atomic.

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        if not self._take_idle():
            threading.Thread(target=self._work, name="callgate-worker", daemon=True).start()
        self._jobs.put((future, job))
        return future

    def _take_idle(self) -> bool:
        with suppress(IndexError):
            self._idle.pop()
            return True
        return False

    def _work(self) -> None:
        while True:
            try:
                self._run(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                if self._take_idle():
                    return

    def _run(self, future: Future[Any], job: Callable[[], Any]) -> None:
        settle: Callable[[], object] = bool
        if future.set_running_or_notify_cancel():
            try:
                settle = functools.partial(future.set_result, job())
            except BaseException as error:
                settle = functools.partial(future.set_exception, error)
        self._idle.append(None)
        settle()


class _Background:
    """What one process shares. A forked child starts with a new one, since threads don't survive a fork."""

    def __init__(self) -> None:
        self.threads = _Threads()
        self.lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None


_background = PerProcess(_Background)


def background_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop behind every `_sync` method, and behind work that outlives its caller's loop."""
    background = _background.get()
    with background.lock:
        if background.loop is None:
            loop = asyncio.new_event_loop()
            try:
                threading.Thread(target=loop.run_forever, name="callgate-loop", daemon=True).start()
            except RuntimeError as error:
                loop.close()
                raise CallgateError(f"The system would not start a thread ({error}). Try again later.") from None
            background.loop = loop
        return background.loop


@atexit.register
def _close_connections() -> None:
    if loop := _background.get().loop:
        wait([asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop)], timeout=2)


def start_thread(function: Callable[..., T], *args: Any) -> Future[T]:
    return _background.get().threads.submit(functools.partial(contextvars.copy_context().run, function, *args))


def in_thread(function: Callable[..., T], *args: Any) -> Awaitable[T]:
    return asyncio.wrap_future(start_thread(function, *args))


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the background loop.

    Ctrl-C cancels it, and waits until a write that has started is finished and recorded. A second one cuts that short.
    """
    try:
        _refuse_green_threads()
        loop = background_loop()
        if asyncio._get_running_loop() is loop:
            raise ConfigError("A `_sync` method can't be called from an async tool. Await the async form.")
    except CallgateError:
        coroutine.close()
        raise
    outcome: list[asyncio.Task[T]] = []
    finished = threading.Lock()
    finished.acquire()

    def start() -> None:
        outcome.append(loop.create_task(coroutine))
        outcome[0].add_done_callback(lambda _: finished.release())

    def wait_unless_done(seconds: float = -1) -> None:
        # The interruption may have come just after the lock was taken, and then nobody would release it again.
        if not (outcome and outcome[0].done()):
            finished.acquire(timeout=seconds)

    loop.call_soon_threadsafe(start)
    try:
        finished.acquire()
    except BaseException:
        try:
            loop.call_soon_threadsafe(lambda: outcome[0].cancel())
            wait_unless_done()
        except BaseException:
            loop.call_soon_threadsafe(cancel_protected)
            wait_unless_done(_LAST_RECORD_SECONDS)
            raise
        raise
    return outcome[0].result()


def _refuse_green_threads() -> None:
    """Refuse where threads are greenlets. Those go on in a forked child, which would run a write a second time."""
    if (library := threading.get_ident.__module__.partition(".")[0]) in ("gevent", "eventlet"):
        raise ConfigError(
            f"callgate needs real threads, and {library} has replaced them in this process. Use a worker with threads "
            "(gunicorn -k gthread, celery -P threads), or run `callgate serve` and call its HTTP API."
        )


def blocking(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Make the `_sync` form of an async method."""

    @functools.wraps(method)
    def blocking_method(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(method(*args, **kwargs))

    return blocking_method
