"""Working on a run while following it."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import ExitStack, aclosing, suppress
from typing import Any, TypeVar

from callgate.agent.cursor import Cursor
from callgate.agent.following import Follower, start_of_work
from callgate.agent.live import Inbox, hub_of
from callgate.agent.loop import Watcher
from callgate.agent.ownership import ClaimedRun
from callgate.agent.timeline import Timeline
from callgate.blocking import run_blocking
from callgate.cancellation import wait_despite_cancels
from callgate.errors import LedgerError
from callgate.events import Event
from callgate.gate.gate import Gate, runtime_of
from callgate.gate.runtime import Runtime
from callgate.gate.views import Run

T = TypeVar("T")


async def stream(gate: Gate, work: Callable[[Watcher], Coroutine[Any, Any, Run]]) -> AsyncGenerator[Event, None]:
    """Yield the events of `work`, and stop it if the reader leaves."""
    runtime, claimed = runtime_of(gate), asyncio.get_running_loop().create_future()
    opened: list[Inbox] = []
    with ExitStack() as stack:

        def on_claim(run: ClaimedRun) -> None:
            opened.append(inbox := stack.enter_context(hub_of(runtime).inbox(run.run.id)))
            inbox.is_behind = not run.is_new
            claimed.set_result(run)

        task = asyncio.create_task(work(Watcher(on_claim, is_stream=True)))
        try:
            await asyncio.wait([claimed, task], return_when=asyncio.FIRST_COMPLETED)
            if not opened:  # There was nothing to do, or it was refused.
                yield task.result()
                return
            async with aclosing(_events_of(runtime, opened[0], claimed.result(), task)) as events:
                async for event in events:
                    yield event
        finally:
            if task.cancel():  # The consumer has stopped reading.
                if cancelled := await wait_despite_cancels(task):
                    raise cancelled


async def _events_of(
    runtime: Runtime, inbox: Inbox, claimed: ClaimedRun, task: asyncio.Task[Run]
) -> AsyncGenerator[Event, None]:
    run = claimed.run
    cursor = Cursor(0 if claimed.is_new else run.events, steps=run.steps)
    # A read that fails must not stop the run. If the ledger is down, the run's own error says what has happened.
    with suppress(LedgerError):
        if not claimed.is_new:
            cursor = (await runtime.ledger.read(lambda tx: start_of_work(tx, run)))._replace(steps=run.steps)
    follower = Follower(runtime, inbox, Timeline(run.id, cursor, introduces=True))
    task.add_done_callback(lambda _: inbox.wake())
    while True:
        if has_ended := task.done():
            inbox.is_behind |= follower.ended is None
            if not task.cancelled() and isinstance(error := task.exception(), LedgerError):
                raise error
        events = []
        with suppress(LedgerError):
            events = await follower.new_events()
        for event in events:
            yield event
        if has_ended:
            break
        await inbox.wait()  # The run works here, so there is no need to poll.
    for event in follower.last_events(task.result()):
        yield event


def blocking_stream(source: AsyncGenerator[T, None]) -> Iterator[T]:
    async def next_event() -> T | None:
        return await anext(source, None)

    try:
        while event := run_blocking(next_event()):
            yield event
    finally:
        if not sys.is_finalizing():  # By then the loop's thread no longer runs, and waiting for it would hang.
            run_blocking(source.aclose())
