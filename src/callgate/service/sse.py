"""A run's progress as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from fastapi.sse import EventSourceResponse, format_sse_event

from callgate.events import Event, Text
from callgate.gate import Run
from callgate.jsontext import dumps
from callgate.service import problems
from callgate.service.worker import Worker

MEDIA_TYPE = EventSourceResponse.media_type
_HEARTBEAT_SECONDS = 15


async def respond(worker: Worker, events: AsyncGenerator[Event, None], run_id: str) -> EventSourceResponse:
    """Stream a run's events. They pass through a queue, so a reader that leaves or lags stops nothing."""
    queue: asyncio.Queue[Event | None] = asyncio.Queue()

    async def feed() -> None:
        async with aclosing(events):
            async for event in events:
                queue.put_nowait(event)

    task = await worker.launch(feed(), run_id)
    task.add_done_callback(lambda _: queue.put_nowait(None))
    headers = {"X-Accel-Buffering": "no"}  # Or nginx would hold the events back.
    return EventSourceResponse(_frames(queue, task, run_id), headers=headers)


async def _frames(queue: asyncio.Queue[Event | None], task: asyncio.Task[None], run_id: str) -> AsyncIterator[bytes]:
    yield _frame("started", {"run_id": run_id})
    while True:
        try:
            async with asyncio.timeout(_HEARTBEAT_SECONDS):
                event = await queue.get()
        except TimeoutError:
            # FastAPI sends its own heartbeat only for a route that always streams.
            yield format_sse_event(comment="still working")
            continue
        if event is None:
            break
        yield _frame(event.type, _data(event))
    if not task.cancelled() and (error := task.exception()):
        yield _frame("error", problems.describe(error, run_id))


def _data(event: Event) -> dict[str, Any]:
    if isinstance(event, Text):
        return {"text": event.text}
    return (event if isinstance(event, Run) else event.call).as_dict()


def _frame(name: str, data: dict[str, Any]) -> bytes:
    # Some readers split lines at these too.
    line = dumps(data).replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085")
    return format_sse_event(event=name, data_str=line)
