"""A run's progress as events."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from dataclasses import replace
from typing import Any

from callgate import events
from callgate.blocking import run_blocking
from callgate.cancellation import wait_despite_cancels
from callgate.gate.states import UNSTARTED, State
from callgate.gate.views import Run, call_view
from callgate.ledger.rows import CallRow


class Watcher:
    """Turns the model's text and each change of a call into events."""

    def __init__(self) -> None:
        # Unbounded, so that a slow consumer can't hold up a write. The run's budget bounds it.
        self.queue: asyncio.Queue[events.Event | None] = asyncio.Queue()
        self._seen: dict[str, str] = {}

    def text(self, text: str) -> None:
        self.queue.put_nowait(events.Text(text))

    def call(self, row: CallRow) -> None:
        before = self._seen.get(row.id)
        if before == row.state:
            if row.progress and row.state == State.RUNNING:
                self.queue.put_nowait(events.CallProgress(call_view(row)))
            return
        self._seen[row.id], call, emit = row.state, call_view(row), self.queue.put_nowait
        if before is None:
            emit(events.CallProposed(replace(call, state="proposed", reason=None, rule=None, output="")))
        if row.state != State.PROPOSED and before in (None, *UNSTARTED):
            emit(events.CallDecided(call))
        if row.state == State.WAITING:
            emit(events.CallWaiting(call))
        elif row.state == State.DEFERRED:
            emit(events.CallDeferred(call))
        elif row.state not in (*UNSTARTED, State.RUNNING):
            emit(events.CallFinished(call))


async def stream(start: Callable[[Watcher], Coroutine[Any, Any, Run]]) -> AsyncGenerator[events.Event, None]:
    watcher = Watcher()
    task = asyncio.create_task(start(watcher))
    task.add_done_callback(lambda _: watcher.queue.put_nowait(None))
    try:
        while event := await watcher.queue.get():
            yield event
        yield task.result()
    finally:
        if task.cancel():  # The consumer has stopped reading.
            if cancelled := await wait_despite_cancels(task):
                raise cancelled


def blocking_stream(source: AsyncGenerator[events.Event, None]) -> Iterator[events.Event]:
    async def next_event() -> events.Event | None:
        return await anext(source, None)

    try:
        while event := run_blocking(next_event()):
            yield event
    finally:
        run_blocking(source.aclose())
