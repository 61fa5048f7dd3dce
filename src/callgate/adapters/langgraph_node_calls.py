"""Keeps an async `ToolNode` from pausing while the gate still works on another of its calls.

The node ends at its first interrupt. Its other calls would go on unseen, or never start if the event loop ends then.
"""

import asyncio
from collections.abc import Hashable
from typing import Self
from weakref import WeakValueDictionary


class NodeCalls:
    """The gate's calls in one task of a graph. Each enters this for as long as the gate works on it."""

    def __init__(self) -> None:
        self._count, self._all_returned = 0, asyncio.Event()

    @staticmethod
    def of(task: Hashable) -> "NodeCalls":
        return _by_task.setdefault(task, NodeCalls())

    def __enter__(self) -> Self:
        self._count += 1
        self._all_returned.clear()
        return self

    def __exit__(self, *error: object) -> None:
        self._count -= 1
        if not self._count:
            self._all_returned.set()

    async def wait_for_all(self) -> None:
        await asyncio.sleep(0)  # The call that returned first then pauses first, so the interrupt names it.
        await self._all_returned.wait()


_by_task = WeakValueDictionary[Hashable, NodeCalls]()
