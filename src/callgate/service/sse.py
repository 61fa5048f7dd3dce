"""A run's events as server-sent events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

from fastapi.sse import EventSourceResponse

from callgate.agent.cursor import RunId, exact_id
from callgate.agent.following import start_of_work
from callgate.errors import LedgerError
from callgate.event_frames import event_frame
from callgate.events import CustomerEvent, Event, Text
from callgate.gate import Run
from callgate.ledger import queries
from callgate.service import problems
from callgate.service.state import Service
from callgate.service.worker import Worker

MEDIA_TYPE = EventSourceResponse.media_type
_HEADERS = {"X-Accel-Buffering": "no"}  # Or nginx would hold the events back.
_HEARTBEAT_SECONDS = 15
_CHECK_SECONDS = 0.5


async def respond(service: Service, events: AsyncGenerator[Event, None], run_id: str) -> EventSourceResponse:
    """Work on a run and stream its events. They pass through a queue, so a reader that leaves or lags stops nothing."""
    queue: asyncio.Queue[Event | None] = asyncio.Queue()

    async def feed() -> None:
        async with aclosing(events):
            async for event in events:
                queue.put_nowait(event)

    async def frames() -> AsyncGenerator[str, None]:
        last_id = None
        with suppress(LedgerError):  # The reader must learn the run's id all the same.
            last_id = await service.ledger.read(lambda tx: start_of_work(tx, queries.run(tx, run_id)).id_in(run_id))
        yield event_frame("started", last_id, {"run_id": run_id})
        while event := await queue.get():
            # A run that needed no work comes alone, and its reader has had none of its events.
            last_id = last_id if isinstance(event, Run) and not isinstance(event.id, RunId) else exact_id(event.id)
            yield event_frame(event.type, last_id, _data(event))
        if not task.cancelled() and (error := task.exception()):
            yield event_frame("error", last_id, problems.describe(error, run_id))

    task = await service.worker.launch(feed(), run_id)
    task.add_done_callback(lambda _: queue.put_nowait(None))
    return EventSourceResponse(_with_heartbeats(frames()), headers=_HEADERS)


def relay(
    worker: Worker, events: AsyncGenerator[Event | CustomerEvent, None], is_allowed: Callable[[], Awaitable[bool]]
) -> EventSourceResponse:
    """Stream the events of a run that is followed, for as long as the reader `is_allowed` to.

    At a shutdown or an outage the stream just ends, which tells an `EventSource` to connect again.
    """
    checked_at = time.monotonic()

    async def may_go_on() -> bool:
        nonlocal checked_at
        if worker.is_stopping or time.monotonic() < checked_at + _HEARTBEAT_SECONDS:
            return not worker.is_stopping
        checked_at = time.monotonic()
        return await is_allowed()

    async def frames() -> AsyncGenerator[str, None]:
        async with aclosing(events):
            async for event in events:
                yield event_frame(event.type, exact_id(event.id), _data(event))

    return EventSourceResponse(_with_heartbeats(frames(), may_go_on), headers=_HEADERS)


async def _with_heartbeats(
    frames: AsyncGenerator[str, None], may_go_on: Callable[[], Awaitable[bool]] | None = None
) -> AsyncGenerator[str, None]:
    """Pass frames on, with a comment in each long silence. FastAPI does that only for a route that always streams."""
    coming, sent_at = asyncio.ensure_future(anext(frames, None)), time.monotonic()
    try:
        with suppress(LedgerError):
            while may_go_on is None or await may_go_on():
                await asyncio.wait([coming], timeout=min(_CHECK_SECONDS, _HEARTBEAT_SECONDS))
                if coming.done():
                    if (frame := coming.result()) is None:
                        return
                    coming = asyncio.ensure_future(anext(frames, None))
                elif time.monotonic() >= sent_at + _HEARTBEAT_SECONDS:
                    frame = ": still working\n\n"
                else:
                    continue
                yield frame
                sent_at = time.monotonic()
    finally:
        if not coming.cancel() and not coming.cancelled() and not coming.exception():
            await frames.aclose()


def _data(event: Event | CustomerEvent) -> dict[str, Any]:
    if isinstance(event, CustomerEvent):
        return event.data
    return (event if isinstance(event, Run | Text) else event.call).as_dict()
