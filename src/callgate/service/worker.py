"""The work that belongs to no connection: runs, going on after an answer or a crash, and the webhook."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from callgate.agent import Agent
from callgate.agent.agent import due_runs
from callgate.errors import CallgateError, Conflict
from callgate.gate import Gate
from callgate.gate.recovery import sweep
from callgate.gate.runtime import Runtime
from callgate.gate.states import State
from callgate.ledger import access, leases
from callgate.ledger.rows import EventRow
from callgate.service.webhook import Courier, Webhook, type_of

T = TypeVar("T")
log = logging.getLogger("callgate")
DRAIN_SECONDS = 10
_POLL_SECONDS = 1.0
_RETRY_SECONDS = 5.0
_RESUMED_AT_ONCE = 1000


class Worker:
    def __init__(self, gate: Gate, runtime: Runtime, agent: Agent | None, webhook: Webhook | None) -> None:
        self._gate, self._runtime, self._agent, self._webhook = gate, runtime, agent, webhook
        self._loop: asyncio.AbstractEventLoop | None = None
        self._chores: list[asyncio.Task[None]] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._resuming: set[str] = set()
        self._starting: dict[asyncio.Future[None], str] = {}
        self._courier: Courier | None = None
        self._woken = asyncio.Event()

    def start(self) -> None:
        """Begin on the running loop, where the tools' own clients live. It does nothing once begun."""
        if any(not chore.done() for chore in self._chores) and self._loop and not self._loop.is_closed():
            return
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()
        self._courier = Courier(self._webhook) if self._webhook else None
        if self._hear not in self._runtime.listeners:
            self._runtime.listeners.append(self._hear)
        chores = [self._repeat(self._resume_due, self._doze), self._repeat(self._tidy, self._rest)]
        # In a context of their own, or they would be traced as part of the first request.
        self._chores = [asyncio.create_task(chore, context=contextvars.Context()) for chore in chores]

    async def stop(self) -> None:
        """Give the work in hand some time, then leave the rest to the next instance."""
        await _end(set(self._chores), 0)
        await _end(self._tasks, DRAIN_SECONDS)
        await asyncio.sleep(0)  # The last events are on their way to the courier.
        await _end(self._courier.owed if self._courier else set(), 2)
        with suppress(ValueError):
            self._runtime.listeners.remove(self._hear)

    def wake(self) -> None:
        self._soon(self._woken.set)

    def detach(self, work: Coroutine[Any, Any, T], run_id: str | None = None) -> asyncio.Task[T]:
        """Run `work` to its end, whatever becomes of the request that asked for it."""
        task = asyncio.create_task(self._handing_over(work, run_id))
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def finish(self, work: Coroutine[Any, Any, T], run_id: str | None = None) -> T:
        return await asyncio.shield(self.detach(work, run_id))

    async def launch(self, work: Coroutine[Any, Any, T], run_id: str) -> asyncio.Task[T]:
        """Detach an agent's run, and return once it is in the ledger. Raises what kept it from starting."""
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._starting[started] = run_id
        task = self.detach(work, run_id)
        try:
            either: list[asyncio.Future[Any]] = [started, task]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._starting[started]
        if task.done():
            task.result()
        return task

    async def _handing_over(self, work: Coroutine[Any, Any, T], run_id: str | None) -> T:
        try:
            return await work
        except asyncio.CancelledError:
            if run_id:  # Only a shutdown cancels these tasks.
                with suppress(CallgateError):
                    await self._runtime.ledger.write(partial(leases.hand_over, run_id=run_id))
            raise

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, CallgateError):
            log.error("A run or a call was interrupted.", exc_info=error)

    def _hear(self, event: EventRow) -> None:
        if self._courier and type_of(event):
            self._soon(self._courier.send, event)
        elif self._starting and event.kind == "run" and event.outcome in ("started", "resumed"):
            self._soon(self._has_started, event.run_id)

    def _has_started(self, run_id: str) -> None:
        for started, awaited in self._starting.items():
            if awaited == run_id and not started.done():
                started.set_result(None)

    def _soon(self, function: Callable[..., object], *args: object) -> None:
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(function, *args)

    async def _repeat(self, chore: Callable[[], Awaitable[None]], pause: Callable[[], Awaitable[None]]) -> None:
        while not self._runtime.is_closed:
            try:
                await chore()
            except CallgateError as error:
                log.warning("Background work will be tried again: %s", error)
            except Exception:
                log.exception("Background work failed, and will be tried again.")
            await pause()

    async def _doze(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                await self._woken.wait()
        self._woken.clear()

    async def _rest(self) -> None:
        await asyncio.sleep(self._runtime.ledger.leases.seconds)

    async def _resume_due(self) -> None:
        """As `Agent.recover`, but it waits for no run."""
        await sweep(self._runtime)
        if agent := self._agent:
            for run in await self._runtime.ledger.read(partial(due_runs, agent)):
                if run.id not in self._resuming and len(self._resuming) < _RESUMED_AT_ONCE:
                    self._resuming.add(run.id)
                    self.detach(self._resume(agent, run.id), run.id)

    async def _resume(self, agent: Agent, run_id: str) -> None:
        again_in = 0.0
        try:
            run = await agent.resume(run_id)
            if any(call.state == State.APPROVED for call in run.calls) and not run.waiting:
                again_in = _RETRY_SECONDS  # One of the application's functions has failed, and needs time to recover.
        except Conflict:
            pass  # Its conversation is busy, so it stays due.
        except CallgateError as error:
            log.warning("Run %s could not go on: %s", run_id, error)
            again_in = self._runtime.ledger.leases.seconds
        finally:
            asyncio.get_running_loop().call_later(again_in, self._resuming.discard, run_id)

    async def _tidy(self) -> None:
        await self._runtime.ledger.write(access.forget_expired_requests)
        await self._gate.recover()


async def _end(tasks: set[asyncio.Task[Any]], grace_seconds: float) -> None:
    if tasks and grace_seconds:
        await asyncio.wait(tasks, timeout=grace_seconds)
    if unfinished := [task for task in tasks if task.cancel()]:
        await asyncio.wait(unfinished, timeout=DRAIN_SECONDS)
