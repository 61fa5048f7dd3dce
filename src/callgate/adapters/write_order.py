"""Keeps a reply's writes in order under the Agents SDK, which starts its calls in order but runs them side by side."""

import asyncio
from typing import Any, NamedTuple


class _Turn(NamedTuple):
    task: asyncio.Task[Any]
    ended: asyncio.Event


class WriteOrder:
    """The writes of one reply. It lives for as long as a task works on one of them."""

    def __init__(self) -> None:
        self.running = asyncio.Lock()
        """Held while a write runs. A lock is first come, first served."""
        self._turns: dict[str, _Turn] = {}

    async def begin_turn(self, call_id: str) -> None:
        """Wait until the write before this one has ended, since that may make this one ask for approval.

        The SDK can pause only before it starts a tool.
        """
        task, before = asyncio.current_task(), next(reversed(self._turns.values()), None)
        assert task
        self._turns[call_id] = _Turn(task, asyncio.Event())
        task.add_done_callback(lambda _: self.end_turn(call_id))  # A guardrail may keep the tool from starting.
        if before and before.task is not task:  # One task asks about all calls where a stored run has yet to start any.
            await before.ended.wait()

    def end_turn(self, call_id: str) -> None:
        if turn := self._turns.pop(call_id, None):
            turn.ended.set()
