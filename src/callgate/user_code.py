"""Calling the application's functions, plain or async, with a time-out and without blocking the event loop."""

import asyncio
import inspect
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from callgate.held_thread import HeldThread
from callgate.protected_tasks import start_task
from callgate.thread_limits import NoThread, start_limited

HOOK_SECONDS = 10.0
"""The time-out of every function but a tool and its `verify`, which have the tool's own."""


class HookTimeout(Exception):
    """One of the application's functions did not return in time, or was not started because it had no thread."""


class Attempt(NamedTuple):
    """How one invocation ended: with a value, an error, a refusal, or a time-out, which sets no field."""

    returned: bool = False
    value: Any = None
    error: BaseException | None = None
    refusal: str | None = None
    """Why the function was not started."""

    @property
    def fault(self) -> str:
        """Say how it failed, as in "timed out", without quoting its error."""
        if self.refusal:
            return f"was not started: {self.refusal}"
        return "timed out" if self.error is None else f"raised {type(self.error).__name__}"


Invocation = Future[Attempt] | asyncio.Task[Attempt]


def seconds_until(deadline: float) -> float:
    """Return how long one of the application's functions may take, given a run's deadline by `time.monotonic`."""
    return max(min(HOOK_SECONDS, deadline - time.monotonic()), 0)


async def call_hook(
    function: Callable[..., Any], *args: Any, seconds: float | None = None, per: Hashable = None
) -> Any:
    """Return what the function returns, or raise what it raises. Raise `HookTimeout` after `seconds`."""
    seconds = HOOK_SECONDS if seconds is None else seconds
    attempt = await invoke(function, args, seconds, is_async=inspect.iscoroutinefunction(function), per=per)
    if attempt.returned:
        return attempt.value
    if attempt.error is None:
        raise HookTimeout(attempt.refusal or f"it did not return within {seconds:.3g} s")
    if isinstance(attempt.error, Exception):
        raise attempt.error
    raise RuntimeError(f"it raised {type(attempt.error).__name__}") from attempt.error


async def invoke(
    function: Callable[..., Any],
    args: Sequence[Any],
    seconds: float,
    *,
    is_async: bool,
    per: Hashable = None,
    abandoned: list[Invocation] | None = None,
    runner: Callable[..., Any] | None = None,
    hold: Callable[[Any], HeldThread | None] | None = None,
) -> Attempt:
    """Call a function, and stop waiting on time even if it ignores its cancel or runs on a thread.

    An invocation that may still return after that is added to `abandoned`. A function that works for many tools
    names the tool in `per`, so that its threads are counted for each apart. A plain function is called
    through `runner(function, *args)`, if that is given. `hold` gets what a plain function returns, on its thread,
    which then stays to serve any `HeldThread` that `hold` gives.
    """
    loop = asyncio.get_running_loop()
    ended = loop.create_future()

    def end(attempt: Attempt | None) -> None:
        if not ended.done():
            ended.set_result(attempt)

    def end_from_thread(attempt: Attempt) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(end, attempt)

    invocation: Invocation
    if is_async:
        invocation = start_task(_await(function, args, end))
    else:
        plain = partial(runner, function) if runner else function
        try:
            key = thread_key(function, per)
            invocation = await start_limited(key, seconds, _call, plain, args, end_from_thread, hold)
        except NoThread as error:
            return Attempt(refusal=str(error))
    deadline = loop.time() + seconds
    timer = loop.call_at(deadline, end, None)
    attempt: Attempt | None = None
    try:
        attempt = await ended
    finally:
        timer.cancel()
        if attempt is None:
            invocation.cancel()
            if abandoned is not None:
                abandoned.append(invocation)
    if attempt and not is_async and _is_pending(value := attempt.value):
        # The plain function only wrapped an async one, or handed its work to a pool.
        return await invoke(lambda: value, (), deadline - loop.time(), is_async=True, abandoned=abandoned)
    return attempt or Attempt()


async def resolve(value: Any) -> Any:
    """Await a coroutine or a future, and then any that it gives, as a function does that forgot an `await`."""
    while _is_pending(pending := value):
        value = await (asyncio.wrap_future(pending) if isinstance(pending, Future) else pending)
        if value is pending:  # Some clients and ORM objects give themselves.
            break
    return value


def takes(function: Callable[..., Any], *args: Any, **keywords: Any) -> bool:
    """Tell whether a function's signature accepts these values. One whose signature is not known may."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **keywords)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def thread_key(function: Callable[..., Any], per: Hashable) -> Hashable:
    """Return what a function's threads count against."""
    # A bound method is a new object each time, and a callable object may have no hash.
    return function if inspect.isroutine(function) else id(function), per


def _is_pending(value: Any) -> bool:
    return inspect.isawaitable(value) or isinstance(value, Future)


def _call(
    function: Callable[..., Any],
    args: Sequence[Any],
    end: Callable[[Attempt], None],
    hold: Callable[[Any], HeldThread | None] | None,
) -> Attempt:
    try:
        attempt = Attempt(returned=True, value=function(*args))
    except BaseException as error:
        attempt = Attempt(error=error)
    held = hold(attempt.value) if hold and not _is_pending(attempt.value) else None
    end(attempt)
    if held:
        held.serve()
    return attempt


async def _await(function: Callable[..., Any], args: Sequence[Any], end: Callable[[Attempt], None]) -> Attempt:
    try:
        attempt = Attempt(returned=True, value=await resolve(function(*args)))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # The function's own CancelledError or SystemExit must not end the run.
        attempt = Attempt(error=error)
    end(attempt)
    return attempt
