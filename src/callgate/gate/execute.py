"""Running a claimed call: time-outs, retries and `verify`. It ends in an outcome, whatever the tool does."""

import asyncio
import copy
import inspect
import logging
import math
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from callgate.blocking import start_thread
from callgate.gate.screen import Valid
from callgate.jsontext import storable
from callgate.retry import retrying
from callgate.tools import ToolError
from callgate.tools.results import Rendered, cut, render

log = logging.getLogger("callgate")
_ATTEMPTS = 3
# What a bug raises on odd input. One user's odd input must not open the breaker for everyone.
_NO_OUTAGE = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError)
CONFIRMED = Rendered(None, "The call took effect: a check confirmed it. Its result was not received.")


class Outcome(NamedTuple):
    state: str
    reason: str | None = None
    rule: str | None = None
    rendered: Rendered | None = None
    refusal: str | None = None
    """A `ToolError`'s text."""
    taints: bool = False
    healthy: bool | None = None
    """For the breaker: it answered, it is out, or this says neither."""


class Attempt(NamedTuple):
    """How one invocation ended: with a value, an error, or (no field set) a time-out."""

    returned: bool = False
    value: Any = None
    error: BaseException | None = None


Work = Future[Attempt] | asyncio.Task[Attempt]


class Execution:
    def __init__(self, valid: Valid, *, deadline: float = math.inf, in_doubt: bool = False) -> None:
        self.valid, self.tool = valid, valid.tool
        self.is_write = valid.tool.effect == "write"
        # A write is never cut short for the run's budget: that would only make it unknown.
        self._deadline = math.inf if self.is_write else deadline
        self._in_doubt = in_doubt
        self._began: float | None = None
        self._may_retry = valid.tool.idempotent or not self.is_write
        self.outcome: Outcome | None = None
        self.seconds: float | None = None
        self.stragglers: list[Work] = []
        """Invocations that we stopped waiting for, and that may still return."""

    async def run(self) -> None:
        self._began = time.monotonic()
        attempt = await retrying(self.tool.name, self._attempt, self._worth_retrying, _ATTEMPTS)
        self.outcome = await (self.accept(attempt.value) if attempt.returned else self._explain(attempt))
        self.seconds = time.monotonic() - self._began

    async def check(self) -> None:
        """Ask `verify` about a call that is unknown. Only a yes settles it: the write may be on its way."""
        if await self._verify(None):
            self.outcome = Outcome("done", "A check found its effect.", "verify", CONFIRMED)

    def interrupted(self) -> Outcome:
        if self._began is None and not self._in_doubt:
            return Outcome("failed", "It was interrupted before it started.", "interrupted")
        return Outcome("unknown" if self.is_write else "failed", "It was interrupted.", "interrupted")

    async def accept(self, value: Any) -> Outcome:
        """The outcome of a call that returned `value`."""
        rendered = render(value, self.tool.max_result)
        present = await self._verify(value) if self.tool.verify else True
        if present is None:
            return Outcome("unknown", "It returned, but the check of its effect failed.", "verify")
        if not present:
            return Outcome("no_effect", "It returned, but a check found no effect.", "verify", healthy=True)
        taints = not self.tool.trusts(rendered.result or '"unseen"')
        return Outcome("done", rendered=rendered, taints=taints, healthy=True)

    async def _attempt(self) -> Attempt:
        payload, values = self.valid.read.payload, self.valid.read.values
        if payload is values or self._may_retry:
            # A handler may change what it gets; a retry or `verify` must not see that.
            is_nested = any(type(value) in (dict, list) for value in values.values())
            payload = copy.deepcopy(payload) if is_nested else copy.copy(payload)
        seconds = min(self.tool.timeout, self._deadline - time.monotonic())
        attempt = await _invoke(
            self.tool.handler, (payload, self.valid.ctx), self.tool.is_async, seconds, self.stragglers
        )
        if not attempt.returned and not isinstance(attempt.error, ToolError):
            self._in_doubt = True
            self._log("", attempt)
        return attempt

    def _worth_retrying(self, attempt: Attempt) -> bool:
        if attempt.returned or isinstance(attempt.error, ToolError) or time.monotonic() >= self._deadline:
            return False
        return self._may_retry and isinstance(attempt.error, Exception | None)

    async def _explain(self, attempt: Attempt) -> Outcome:
        error = attempt.error
        if isinstance(error, ToolError) and not (self.is_write and self._in_doubt):
            text = cut(storable(self._scrub(str(error))), self.tool.max_result)
            taints = not self.tool.trusts(None)
            return Outcome("failed", "The tool raised ToolError.", refusal=text, taints=taints, healthy=True)
        if error is None and time.monotonic() >= self._deadline:
            return Outcome("failed", "The run's time ran out.", "budget")
        reason = f"It raised {type(error).__name__}." if error else f"It timed out after {self.tool.timeout:g} s."
        healthy = None if isinstance(error, (ToolError, *_NO_OUTAGE)) else False
        if self.is_write and self.tool.verify and await self._verify(None):
            return Outcome("done", f"{reason} A check found its effect.", "verify", CONFIRMED, healthy=healthy)
        return Outcome("unknown" if self.is_write else "failed", reason, healthy=healthy)

    async def _verify(self, result: Any) -> bool | None:
        verify = self.tool.verify
        assert verify
        given = copy.deepcopy(self.valid.read.values), result, self.valid.ctx
        attempt = await _invoke(verify, given, inspect.iscoroutinefunction(verify), self.tool.timeout, [])
        if isinstance(attempt.value, bool):
            return attempt.value
        if attempt.returned:
            attempt = Attempt(error=TypeError(f"it must return a bool, not {type(attempt.value).__name__}"))
        self._log("verify of ", attempt)
        return None

    def _log(self, part: str, attempt: Attempt) -> None:
        # As text, not exc_info: a handler that got the exception could print what we scrub.
        detail = self._scrub("".join(traceback.format_exception(attempt.error))) if attempt.error else ""
        what = f"raised {type(attempt.error).__name__}" if attempt.error else "timed out"
        log.warning("%s%s (%s) %s.\n%s", part, self.tool.name, self.valid.ctx.call_id, what, storable(detail).rstrip())

    def _scrub(self, text: str) -> str:
        return self.tool.schema.secrets.scrub(text, self.valid.read.values)


async def _invoke(
    function: Callable[..., Any], args: tuple[Any, ...], is_async: bool, seconds: float, stragglers: list[Work]
) -> Attempt:
    """Stop waiting on time, also for a task that ignores its cancel and a thread that can't have one."""
    loop = asyncio.get_running_loop()
    deadline, ended = loop.time() + seconds, loop.create_future()

    def end(attempt: Attempt | None) -> None:
        if not ended.done():
            ended.set_result(attempt)

    def end_from_thread(attempt: Attempt) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(end, attempt)

    work: Work
    if is_async:
        work = loop.create_task(_awaiting(function, args, end))
    else:
        work = start_thread(_calling, function, args, end_from_thread)
    timer = loop.call_at(deadline, end, None)
    attempt: Attempt | None = None
    try:
        attempt = await ended
    finally:
        timer.cancel()
        if attempt is None:
            work.cancel()
            stragglers.append(work)
    if attempt and not is_async and inspect.isawaitable(value := attempt.value):
        # A plain function that wraps an async one.
        return await _invoke(lambda: value, (), True, deadline - loop.time(), stragglers)
    return attempt or Attempt()


def _calling(function: Callable[..., Any], args: tuple[Any, ...], end: Callable[[Attempt], None]) -> Attempt:
    try:
        attempt = Attempt(True, function(*args))
    except BaseException as error:
        attempt = Attempt(error=error)
    end(attempt)
    return attempt


async def _awaiting(function: Callable[..., Any], args: tuple[Any, ...], end: Callable[[Attempt], None]) -> Attempt:
    try:
        attempt = Attempt(True, await function(*args))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A tool's own CancelledError or SystemExit must not end the run.
        attempt = Attempt(error=error)
    end(attempt)
    return attempt
