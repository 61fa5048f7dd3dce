"""Keeping one server within reach: starting it, starting it again, and keeping its list of tools fresh."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from callgate.mcp.entry import Command, Entry
from callgate.mcp.failures import NotRun, ServerFailure
from callgate.mcp.session import Session

log = logging.getLogger("callgate.mcp")
_RELIST_SECONDS = 60
_SHORTEST_GAP = 0.2


class Listed(NamedTuple):
    """What a server says of itself, as it sent it."""

    tools: list[Any]
    instructions: str | None


class Link:
    """It lives on the background loop of one process."""

    def __init__(self, entry: Entry, on_list: Callable[[Listed], Awaitable[None]], *, listed: bool = False) -> None:
        self.entry, self._on_list, self._listed = entry, on_list, listed
        self.fault: str | None = None
        """Why the last attempt to reach it failed."""
        self._session: Session | None = None
        self._stale, self._closed = asyncio.Event(), False
        self._attempt: asyncio.Task[None] | None = None
        self._watcher = asyncio.create_task(self._watch())

    async def ready(self, seconds: float | None = None) -> Session:
        """A live session whose tools are the ones last reported. Callers share one attempt to get it."""
        if self._closed:
            raise NotRun("its gate is closed")
        if not self._is_trying() and (self._stale.is_set() or not self._is_up()):
            self._attempt = asyncio.create_task(self._refresh())
        if self._attempt and self._is_trying():
            await asyncio.wait([self._attempt], timeout=seconds)
            if self._is_trying():
                raise NotRun("it is starting, or is not answering")
        if self.fault or not self._session:
            # The model hears this. The fault, with the server's stderr and what to check, is in the log.
            raise NotRun("it is unavailable")
        return self._session

    def doubt(self) -> None:
        """Have the list fetched again before the next call, which also shows whether the server still answers."""
        self._stale.set()

    async def close(self) -> None:
        self._closed = True
        self._watcher.cancel()
        if self._attempt:
            self._attempt.cancel()
        if self._session:
            await self._session.close("its gate is closed")

    def _is_up(self) -> bool:
        return self._session is not None and not self._session.ended

    def _is_trying(self) -> bool:
        return self._attempt is not None and not self._attempt.done()

    async def _refresh(self) -> None:
        try:
            async with asyncio.timeout(self.entry.start_timeout):
                listed = await self._fetch()
        except (TimeoutError, ServerFailure) as error:
            await self._give_up(str(error) or f"it did not answer in {self.entry.start_timeout:g} s")
        else:
            self.fault, self._listed = None, True
            await self._on_list(listed)

    async def _fetch(self) -> Listed:
        if self._session and self._is_up():
            try:
                return await self._list(self._session)
            except ServerFailure:
                if self._is_up():
                    raise
        try:
            return await self._list(await self._start("auto"))
        except ServerFailure:
            if self._is_up() or not isinstance(self.entry.address, Command):
                raise
        # Some older servers exit on a method that they don't know, such as the probe for the revision,
        # or on the cursor "".
        return await self._list(await self._start("legacy"))

    async def _start(self, mode: str) -> Session:
        if self._session:
            await self._session.close("it was started again")
        self._session = Session(self.entry, self.doubt)
        await self._session.open(mode)
        return self._session

    async def _list(self, session: Session) -> Listed:
        self._stale.clear()
        return Listed(await session.list_tools(), session.instructions)

    async def _give_up(self, fault: str) -> None:
        self._stale.set()
        # One that is busy with a call may only be slow, and stopping it would make that call unknown.
        if self._session and not self._session.calls:
            await self._session.close(fault)
            if not self._session.was_called and (words := self._session.last_words()):
                fault = f"{fault}. Its stderr ends: {words}"
        if fault != self.fault:
            log.error("MCP server %r is unavailable: %s", self.entry.name, fault)
        self.fault = fault

    async def _watch(self) -> None:
        """Follow changes, also untold ones. A server that died is started again by its next call, not here."""
        pause = _SHORTEST_GAP
        while True:
            if self._is_up() or not self._listed:
                with suppress(NotRun):
                    await self.ready()
            pause = min(4 * pause, _RELIST_SECONDS) if self.fault else _SHORTEST_GAP
            await asyncio.sleep(pause)
            try:
                async with asyncio.timeout(_RELIST_SECONDS):
                    await self._stale.wait()
            except TimeoutError:
                if self._session and self._is_up() and not self._session.calls:
                    self.doubt()
