"""Passing a call's progress on to a client that has sent a progress token."""

import asyncio
import math
from collections import deque
from typing import Any, Self

from callgate.gate.states import UNDER_WAY
from callgate.ledger.rows import CallRow
from callgate.tools.progress import Progress

_STEP = 0.001
_MOST_UNSENT = 100


class ProgressSender:
    """Sends one request's reports in order, for the length of an `async with` block. A slow client delays no call."""

    def __init__(self, ctx: Any) -> None:
        self._session = ctx.session
        self._unsent: deque[Progress] = deque(maxlen=_MOST_UNSENT)
        self._latest: Progress | None = None
        self._value: float | None = None
        self._sending: asyncio.Task[None] | None = None
        self._is_open = True

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *error: object) -> None:
        self._is_open = False
        if self._sending:
            try:
                if kind is None:  # No report may follow the result.
                    await asyncio.wait([self._sending])
            finally:
                self._sending.cancel()

    def follow(self, call: CallRow) -> None:
        if call.progress and call.state in UNDER_WAY:
            self.send(Progress.read(call.progress))

    def send(self, report: Progress | None) -> None:
        if self._is_open and report and report != self._latest:
            self._latest = report
            self._unsent.append(report)
            if self._sending is None or self._sending.done():
                self._sending = asyncio.create_task(self._send_all())

    async def _send_all(self) -> None:
        while self._unsent:
            report = self._unsent.popleft()
            value = report.done or 0.0
            if self._value is not None and value <= self._value:  # The protocol wants each value above the last.
                value = max(self._value + _STEP, math.nextafter(self._value, math.inf))
            if math.isfinite(value):
                self._value = value
                total = None if report.total is None else max(report.total, value)
                await self._session.report_progress(value, total, report.message)
