"""Passing a call's progress on: to whoever watches it in this process, and to the ledger for all others."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from callgate.errors import LedgerError
from callgate.gate.states import UNDER_WAY
from callgate.gate.validate import ValidCall
from callgate.jsontext import dumps, storable
from callgate.ledger import Ledger, Transaction
from callgate.ledger.rows import CallRow
from callgate.tools.progress import Progress, listeners

_LONGEST_MESSAGE = 500
_LONGEST_SECRET = 10_000
_SECONDS_BETWEEN = 0.25
_MOST_AT_ONCE = 20
_UPDATE = f"UPDATE callgate_calls SET progress = ? WHERE id = ? AND state IN {tuple(map(str, UNDER_WAY))}"


def as_stored(progress: Progress, scrub: Callable[[str], str]) -> str:
    """Return a report as JSON, with its text masked and then cut, so that no cut leaves a part of a secret."""
    text = progress.message and scrub(storable(progress.message[: _LONGEST_MESSAGE + _LONGEST_SECRET]))
    return dumps([text and text[:_LONGEST_MESSAGE], progress.done, progress.total])


def store(tx: Transaction, call_id: str, stored: str | None) -> None:
    """Replace a call's report, unless it has ended. No decision reads this column, so it takes no lock."""
    tx.execute(_UPDATE, stored, call_id)


class Reporter:
    """Takes one running call's reports for the length of a `with` block. Of a flood of them it keeps the latest."""

    def __init__(self, ledger: Ledger, call: CallRow, valid: ValidCall, on_change: Callable[[CallRow], None]) -> None:
        self._ledger, self._call, self._valid, self._on_change = ledger, call, valid, on_change
        self._reports: deque[Progress] = deque(maxlen=_MOST_AT_ONCE)
        self._task: asyncio.Task[None] | None = None
        self._is_due = self._has_ended = False
        self.unstored: str | None = None
        """The latest report, until it is in the ledger."""

    def __enter__(self) -> None:
        self._loop = asyncio.get_running_loop()
        listeners[self._call.id] = self._take

    def __exit__(self, *error: object) -> None:
        if listeners.get(self._call.id) == self._take:  # Unless another attempt has taken the call over.
            del listeners[self._call.id]
        self._has_ended = True
        self._tell_watcher()
        if self._task:
            self._task.cancel()

    def _take(self, progress: Progress) -> None:
        """Note a report, on the tool's thread."""
        self._reports.append(progress)
        if not self._is_due:
            self._is_due = True
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._start, context=contextvars.Context())

    def _start(self) -> None:
        if not self._has_ended and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._pass_on())

    async def _pass_on(self) -> None:
        while self._tell_watcher():
            with suppress(LedgerError):  # The call's own record matters, and this doesn't.
                await self._ledger.write(partial(store, call_id=self._call.id, stored=self.unstored))
                self.unstored = None
            await asyncio.sleep(_SECONDS_BETWEEN)

    def _tell_watcher(self) -> bool:
        """Tell the watcher of each new report. Return whether there was any."""
        self._is_due = False
        for _ in range(count := len(self._reports)):
            self.unstored = as_stored(self._reports.popleft(), self._valid.scrub)
            self._on_change(replace(self._call, progress=self.unstored))
        return count > 0
