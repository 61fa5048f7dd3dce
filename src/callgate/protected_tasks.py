"""Tasks for a write that has started. They outlast a cancel from outside, such as the end of `asyncio.run`."""

import asyncio
import sys
import traceback
from collections.abc import Coroutine
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")
_root: ContextVar["asyncio.Task[Any] | None"] = ContextVar("protected", default=None)


class _ProtectedTask(asyncio.Task[T]):
    """Obeys only a cancel from its own work, such as a time-out in the tool, for as long as that work lasts."""

    root: asyncio.Task[Any]

    def cancel(self, msg: Any = None) -> bool:
        if _root.get() is self.root or self.root.done() or _is_second_ctrl_c():
            return super().cancel(msg)
        return False


def start_protected(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start work that is protected until it ends. It must end by itself."""
    context = copy_context()
    task = _ProtectedTask(coroutine, context=context)
    task.root = task
    context.run(_root.set, task)
    return task


def start_task(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that is protected if the work that starts it is."""
    if (root := _root.get()) is None:
        return asyncio.create_task(coroutine)
    task = _ProtectedTask(coroutine)
    task.root = root
    return task


def cancel_protected() -> None:
    """Cancel the protected work on the running loop after all."""
    for task in asyncio.all_tasks():
        if isinstance(task, _ProtectedTask):
            asyncio.Task.cancel(task)


def _is_second_ctrl_c() -> bool:
    if not isinstance(error := sys.exception(), KeyboardInterrupt):
        return False
    # `asyncio.run` turns a first Ctrl-C into a cancel, and raises KeyboardInterrupt itself once that is over.
    raised_in, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    return raised_in.f_code is not asyncio.Runner.run.__code__
