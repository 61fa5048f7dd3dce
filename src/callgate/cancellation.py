"""Waiting for work that must end even though the task that waits for it is cancelled."""

import asyncio
import sys
from contextlib import nullcontext
from typing import Any


async def wait_despite_cancels(*futures: asyncio.Future[Any]) -> asyncio.CancelledError | None:
    """Wait until all have ended. Return any cancel that came meanwhile, for the caller to raise."""
    cancelled = None
    # Starlette and the MCP SDK cancel through anyio, which would keep a core busy with cancelling again.
    with sys.modules["anyio"].CancelScope(shield=True) if "anyio" in sys.modules else nullcontext():
        while unfinished := [future for future in futures if not future.done()]:
            try:
                await asyncio.wait(unfinished)
            except asyncio.CancelledError as error:
                cancelled = error
    return cancelled
