"""One configured server: the tools that it offers now, and the way of a call to it."""

import asyncio
from collections.abc import Callable
from typing import Any

from mcp import types
from mcp.shared.dispatcher import ProgressFnT

from callgate.blocking import background_loop, in_thread
from callgate.jsontext import digest
from callgate.mcp.entry import Entry, Unusable, matches
from callgate.mcp.failures import ErrorAnswer, NotRun, ServerFailure, SessionExpired
from callgate.mcp.link import Link, Listed
from callgate.mcp.listing import Listing, Offer, make_offer, misnamed, read_listing
from callgate.mcp.pin_store import PinStore
from callgate.mcp.remote import RemoteTool


class Server:
    def __init__(self, entry: Entry, store: PinStore, on_change: Callable[[], None]) -> None:
        self.entry, self._store, self._on_change = entry, store, on_change
        self._pins = store.of(entry.name)
        self.listing: Listing | None = None
        self.offer = Offer()
        self._digest = ""
        self._settings_fit = False
        # One for each process. A forked worker must neither use nor finalise those of its parent.
        self._links: dict[asyncio.AbstractEventLoop, Link] = {}

    def link(self) -> Link:
        loop = asyncio.get_running_loop()
        if loop not in self._links:
            self._links[loop] = Link(self.entry, self._take_list, listed=self.listing is not None)
        return self._links[loop]

    @property
    def fault(self) -> str | None:
        if isinstance(self.entry.address, Unusable):
            return self.entry.address.reason
        link = self._links.get(background_loop())
        return (link and link.fault) or (None if self.listing else "it has not answered yet")

    @property
    def instructions(self) -> str | None:
        return self.offer.instructions

    def follow_pins(self) -> None:
        if self._store.of(self.entry.name) != self._pins:
            self._sort()

    def may_offer(self, pattern: str, *, unless_excluded: bool = False) -> bool:
        if self.listing is None:
            return self.entry.could_name(pattern)
        known = {*self.listing.names, *self._pins.tools, *(self.entry.allow or ())} - self.offer.tools.keys()
        if unless_excluded:
            known = set(filter(self.entry.admits, known))
        return any(matches(self.entry.prefix + name, pattern) for name in known if "*" not in name)

    async def send(self, tool: RemoteTool, arguments: dict[str, Any], report: ProgressFnT) -> types.CallToolResult:
        """From any loop. Cancelling it tells the server so."""
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(self._send(tool, arguments, report), background_loop())
        )

    async def _send(self, tool: RemoteTool, arguments: dict[str, Any], report: ProgressFnT) -> types.CallToolResult:
        try:
            return await self._send_once(tool, arguments, report)
        except SessionExpired:
            return await self._send_once(tool, arguments, report)

    async def _send_once(
        self, tool: RemoteTool, arguments: dict[str, Any], report: ProgressFnT
    ) -> types.CallToolResult:
        # Half of the tool's time at most, so that a call which was never sent doesn't time out as unknown.
        session = await self.link().ready(tool.timeout / 2)
        present = self.offer.tools.get(tool.own_name)
        if present is None or present.digest != tool.digest:
            raise NotRun("the server has just changed or removed this tool")
        try:
            return await session.call(tool.own_name, arguments, report)
        except (NotRun, ErrorAnswer):
            raise
        except (asyncio.CancelledError, ServerFailure):  # With no answer, the session may be of no more use.
            self.link().doubt()
            raise

    async def _take_list(self, listed: Listed) -> None:
        if (seen := digest(list(listed))) == self._digest:
            return
        listing = read_listing(self.entry, listed)
        await in_thread(self._store.see, self.entry, listing.to_pin)
        self._digest, self.listing = seen, listing
        self._sort()

    def _sort(self) -> None:
        self._pins = self._store.of(self.entry.name)
        if self.listing is None:
            return
        offer = make_offer(self, self.listing, self._pins)
        # A misspelt name would leave the real tool without its settings. Once all have matched, tools may go.
        if not self._settings_fit:
            # A pinned tool that is gone excuses its name only where no new tool can take its place.
            gone = self._pins.tools if self._pins.is_reviewed else {}
            if fault := misnamed(self.entry, self.listing, gone):
                fault = self.entry.quote(fault)
                offer = Offer(held=dict.fromkeys(self.listing.sound, fault), mistakes=[fault])
            self._settings_fit = not fault
        self.offer = offer
        self._on_change()
