"""Letting a retry wait for the cancelled request that it replaces, which may still be recording its write."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any

from callgate.forks import PerProcess

_at_work = PerProcess(dict[Future[None], tuple[Hashable, asyncio.Task[Any] | None]])
"""Each request for writes on any event loop of this process, by the future that ends with it."""


@asynccontextmanager
async def after_cancelled(request: Hashable, seconds: float) -> AsyncIterator[None]:
    """Wait for up to `seconds` for each equal request that is being cancelled, and then count this block as one."""
    at_work, ended = _at_work.get(), Future[None]()
    for other_ended, (other, task) in at_work.copy().items():
        if other == request and task and task.cancelling() and task.get_loop().is_running():
            await asyncio.wait([asyncio.wrap_future(other_ended)], timeout=seconds)
    ended.set_running_or_notify_cancel()  # So that a waiter's own cancel doesn't end it for the others.
    at_work[ended] = request, asyncio.current_task()
    try:
        yield
    finally:
        del at_work[ended]
        ended.set_result(None)
