"""Passing a tool's progress into the event stream of a Pydantic AI run."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from callgate.adapters.base import shown_progress
from callgate.errors import needs_extra
from callgate.gate.views import Call

with needs_extra("pydantic-ai"):
    from pydantic_ai import CustomEvent, RunContext, UserError


@dataclass(kw_only=True)
class CallgateProgress(CustomEvent):
    """What a running tool has said with `ctx.progress`."""

    callgate_id: str
    tool: str
    message: str | None
    done: float | None
    total: float | None


@asynccontextmanager
async def emitting_progress(ctx: RunContext[Any]) -> AsyncIterator[Callable[[Call], None]]:
    """Give a plain function that emits a call's report. All reports are in the stream when the block ends."""
    context, pending = copy_context(), set[asyncio.Task[None]]()

    async def emit(call: Call) -> None:
        with suppress(UserError):  # There is no stream, or the tools are a capability's, which may not emit these.
            await ctx.emit(CallgateProgress(**shown_progress(call)))

    def start(call: Call) -> None:
        pending.add(task := asyncio.create_task(emit(call), context=context))
        task.add_done_callback(pending.discard)

    yield start
    if pending:
        await asyncio.wait(pending)
