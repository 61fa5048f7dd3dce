"""Telling the application's `on_alert`. It runs beside the work that raised the alert, and holds none of it up."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

from callgate.ledger.rows import EventRow
from callgate.user_code import call_hook

log = logging.getLogger("callgate")
_of_this_request: ContextVar[list[asyncio.Task[None]]] = ContextVar("alerts")
_under_way: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to its tasks.


@asynccontextmanager
async def awaiting_alerts(deadline: float = math.inf) -> AsyncIterator[None]:
    """Wait, when the block has ended, until the alerts raised in it are delivered or `deadline` has come."""
    tasks: list[asyncio.Task[None]] = []
    token = _of_this_request.set(tasks)
    try:
        yield
    finally:
        _of_this_request.reset(token)
    if tasks:
        await asyncio.wait(tasks, timeout=max(deadline - time.monotonic(), 0))


def send_alert(event: EventRow, on_alert: Callable[[dict[str, Any]], Any] | None) -> None:
    log.warning("Alert for user %r: %s", event.user_id, event.reason)
    if on_alert:
        task = asyncio.create_task(_deliver(event, on_alert))
        _of_this_request.get([]).append(task)
        _under_way.add(task)
        task.add_done_callback(_under_way.discard)


async def _deliver(event: EventRow, on_alert: Callable[[dict[str, Any]], Any]) -> None:
    from callgate.ledger.exports import as_dict

    try:
        await call_hook(on_alert, as_dict(event))
    except Exception:
        log.exception("on_alert failed.")
