"""What a call's functions get as `ctx.deps`: the gate's one value, or what its `deps_factory` makes for this call.

A context manager is entered and left in one place, as database sessions need: a plain one on one thread, which also
runs the call's plain functions, and an async one in one task.
"""

import asyncio
import contextvars
import inspect
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from callgate import user_code
from callgate.held_thread import HeldThread
from callgate.logtext import log
from callgate.protected_tasks import start_protected
from callgate.thread_limits import start_limited
from callgate.tools import Context, Tool
from callgate.user import User
from callgate.user_code import Attempt, thread_key

DepsFactory = Callable[[User], Any]


class Unfinished(Exception):
    """A context manager is left with this where the call's function timed out, was cancelled or never started."""


class NotLeft(Exception):
    """Leaving the context manager failed, so it is not known whether a write was committed."""


class Deps:
    """The dependencies of one call. With a factory, each use after `leave` enters it anew."""

    def __init__(self, value: Any = None, factory: DepsFactory | None = None) -> None:
        self._value, self.factory = value, factory
        self._entry: _Entry | None = None

    def given_to(self, ctx: Context) -> Context:
        """Return the context with the present value as its `deps`."""
        return ctx if ctx.deps is self._value else replace(ctx, deps=self._value)

    async def enter(self, tool: Tool, ctx: Context, seconds: float) -> bool:
        """Enter the factory's context manager, unless that has been done. Tell whether there is a value."""
        if self.factory is None or self._entry:
            return True
        self._entry = _Entry()
        try:
            self._value = await self._entry.enter(self.factory, ctx.user, seconds, tool.timeout)
        except Exception as error:
            self.abandon()
            log.error("deps_factory failed for %s (%s): %s.", tool.name, ctx.call_id, _describe(error), exc_info=error)
            return False
        except BaseException:
            self.abandon()
            raise
        return True

    async def invoke(
        self, function: Callable[..., Any], args: Sequence[Any], seconds: float, **options: Any
    ) -> Attempt:
        """Call one of the application's functions as `user_code.invoke` does, on the thread that entered."""
        if self._entry and self._entry.is_plain:
            options |= {"runner": self._entry.thread.run, "hold": None}
        tokens = [variable.set(value) for variable, value in self._entry.variables.items()] if self._entry else []
        try:
            return await user_code.invoke(function, args, seconds, **options)
        finally:
            for token in tokens:
                with suppress(ValueError):  # The garbage collector ends a coroutine in a context of its own.
                    token.var.reset(token)

    async def leave(self, after: Attempt | None = None) -> NotLeft | None:
        """Leave the context manager, with the error of the function that used it. Return a failure to leave it."""
        entry, error = self._entry, after.error if after else None
        if entry is None or (after and not after.returned and not isinstance(error, Exception)):
            self.abandon()  # The function may still be running, and would hold us up.
            return None
        self._entry = self._value = None
        try:
            await entry.leave(error)
        except Exception as failure:
            log.error("Leaving deps_factory's context failed: %s.", _describe(failure), exc_info=failure)
            return NotLeft()
        return None

    def abandon(self) -> None:
        """Have the context manager left as after an error, without waiting for that."""
        if entry := self._entry:
            self._entry = self._value = None
            entry.end(Unfinished("The call did not finish."))


class _Entry:
    """One entry of a factory's context manager."""

    def __init__(self) -> None:
        self.is_plain = True
        self.variables: dict[contextvars.ContextVar[Any], Any] = {}
        """The context variables that entering has set, such as a tenant's. The call's functions get them too."""
        self._entered: Future[Any] = Future()
        self._entered.set_running_or_notify_cancel()  # So that our own time-out doesn't cancel it.
        self.thread = HeldThread()
        self._is_ending = asyncio.Event()
        self._error: BaseException | None = None
        self._holder: asyncio.Future[Any] | None = None
        """The thread or the task that is inside the context manager."""

    async def enter(self, factory: DepsFactory, user: User, seconds: float, tool_seconds: float) -> Any:
        deadline, entered = time.monotonic() + seconds, asyncio.wrap_future(self._entered)
        lifetime = 4 * user_code.HOOK_SECONDS + 2 * tool_seconds
        key = thread_key(factory, None)
        thread = await start_limited(key, seconds, self._hold_on_thread, factory, user, hung_after=lifetime)
        await self._wait_until(entered, asyncio.wrap_future(thread), deadline)
        if not entered.done():
            self.is_plain = False
            await self._wait_until(entered, start_protected(self._hold_in_task(thread.result())), deadline)
        return entered.result()

    async def leave(self, error: BaseException | None) -> None:
        assert self._holder
        has_left_early = self._holder.done()  # As when a time-out of its own has passed.
        self.end(error)
        await asyncio.wait([self._holder], timeout=user_code.HOOK_SECONDS)
        if has_left_early or not self._holder.done() or self._holder.cancelled():
            raise TimeoutError
        if (raised := self._holder.exception()) not in (None, error):
            raise raised if isinstance(raised, Exception) else RuntimeError(type(raised).__name__)

    def end(self, error: BaseException | None) -> None:
        self._error = error
        self._is_ending.set()
        self.thread.release()
        if isinstance(task := self._holder, asyncio.Task):
            seconds = user_code.HOOK_SECONDS if self._entered.done() else 0
            timer = task.get_loop().call_later(seconds, asyncio.Task.cancel, task)  # Its own `cancel` would refuse.
            task.add_done_callback(lambda _: timer.cancel())

    async def _wait_until(self, entered: asyncio.Future[Any], holder: asyncio.Future[Any], deadline: float) -> None:
        """Wait until the holder has entered or ended. Raise what it raised."""
        self._holder = holder
        holder.add_done_callback(lambda _: holder.cancelled() or holder.exception())  # Or asyncio would log it.
        first = partial(asyncio.wait, return_when=asyncio.FIRST_COMPLETED)
        if not (await first([entered, holder], timeout=max(deadline - time.monotonic(), 0)))[0]:
            raise TimeoutError
        if holder.done() and (holder.cancelled() or holder.exception()):
            raised = None if holder.cancelled() else holder.exception()
            raise raised if isinstance(raised, Exception) else RuntimeError("it was stopped")

    def _hold_on_thread(self, factory: DepsFactory, user: User) -> Any:
        """Stay inside a plain context manager until the end. Return an async one, for a task to enter."""
        before, manager = contextvars.copy_context(), factory(user)
        if isinstance(manager, AbstractAsyncContextManager) or inspect.iscoroutine(manager):
            return manager
        if not isinstance(manager, AbstractContextManager):
            raise TypeError(f"it must give a context manager, not a {type(manager).__name__}: use nullcontext(value)")
        with manager as value:
            self._hand_over(value, before)
            self.thread.serve()
            if self._error:
                raise self._error
        return None

    async def _hold_in_task(self, manager: Any) -> None:
        before = contextvars.copy_context()
        async with await manager if inspect.iscoroutine(manager) else manager as value:
            self._hand_over(value, before)
            await self._is_ending.wait()
            if self._error:
                raise self._error

    def _hand_over(self, value: Any, before: contextvars.Context) -> None:
        now = contextvars.copy_context()
        self.variables = {name: now[name] for name in now if name not in before or before[name] is not now[name]}
        self._entered.set_result(value)


def _describe(error: Exception) -> str:
    return "it timed out" if isinstance(error, TimeoutError) else f"it raised {type(error).__name__}"
