"""The tools of all configured servers, as one set that a gate takes."""

import asyncio
import atexit
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from callgate.blocking import background_loop, in_thread, run_blocking
from callgate.errors import ConfigError
from callgate.forks import this_process
from callgate.gate.catalogue import Toolset, wire_name
from callgate.ledger import Ledger
from callgate.mcp.config import Source, read_config
from callgate.mcp.entry import Entry, Unusable
from callgate.mcp.failures import NotRun
from callgate.mcp.lockfile import lock_path
from callgate.mcp.pin_store import PinStore
from callgate.mcp.pins import INSTRUCTIONS, label_of
from callgate.mcp.remote import RemoteTool
from callgate.mcp.server import Server
from callgate.tools import Tool
from callgate.tools.arguments import printable

log = logging.getLogger("callgate.mcp")
_PIN_POLL_SECONDS = 1


def connect(config: Source, *, lock: str | os.PathLike[str] | None = None, wait: float | None = None) -> "Servers":
    """Start the servers of an `mcpServers` file or dict, for `Gate([my_tool, connect("mcp.json")])`.

    Each tool is pinned when it is first seen. `lock` names a lock file that must exist, and admits only its tools.
    It returns when each server has listed its tools or failed, or after `wait` seconds. The others join later.
    """
    entries, path = read_config(config), lock_path(config, lock)
    if path and lock is not None and not path.exists():
        raise ConfigError(f"The lock file {path} does not exist. Write it with `callgate pin`.")
    servers = Servers(entries, PinStore(path, is_named=lock is not None))
    try:
        servers.start(wait)
        servers.check()
    except BaseException:
        servers.close()
        raise
    return servers


class Servers(Toolset):
    """Made by `connect`. Closing it, or the gate that has it, stops the servers."""

    def __init__(self, entries: Sequence[Entry], pins: PinStore) -> None:
        self._pins = pins
        self.members = [Server(entry, pins, self._gather) for entry in entries]
        self._usable = [server for server in self.members if not isinstance(server.entry.address, Unusable)]
        self._watchers: list[asyncio.Task[None]] = []  # One for each process.
        self._tools: Sequence[RemoteTool] = ()
        self._held: dict[str, str] = {}
        self._clashes: list[str] = []
        self._process, self._closed = this_process(), False
        atexit.register(self.close)

    @property
    def held(self) -> dict[str, str]:
        """The tools that are listed but not offered, and the instructions that are not passed on, with reasons."""
        return dict(self._held)

    @property
    def unavailable(self) -> dict[str, str]:
        """The servers that are left out, or could not be reached when last tried, each with the reason."""
        return {server.entry.name: fault for server in self.members if (fault := server.fault)}

    def current(self) -> Sequence[Tool]:
        if self._process is not this_process() and not self._closed:  # A forked worker.
            self._process = this_process()
            background_loop().call_soon_threadsafe(self._keep_watch)
        return self._tools

    def may_offer(self, pattern: str) -> bool:
        return any(server.may_offer(pattern) for server in self.members)

    def awaits(self, pattern: str) -> bool:
        return any(server.may_offer(pattern, unless_excluded=True) for server in self.members)

    def use_ledger(self, ledger: Ledger) -> None:
        async def follow_pins() -> None:
            self._follow_pins()

        self._pins.use_ledger(ledger)
        if asyncio._get_running_loop() is background_loop():
            self._follow_pins()
        else:
            run_blocking(follow_pins())

    def start(self, wait: float | None) -> None:
        run_blocking(self._start(wait))

    def check(self) -> None:
        """Raise for what the user must put right. What a server does wrong costs only its own tools."""
        for server in self.members:
            if server.offer.mistakes:
                raise ConfigError(f"MCP server {server.entry.name!r}: {server.offer.mistakes[0]}")
            if server.entry.required and server.fault:
                raise ConfigError(f"MCP server {server.entry.name!r} is required, but unavailable: {server.fault}")
        if self._clashes:
            raise ConfigError(self._clashes[0])

    def close(self) -> None:
        atexit.unregister(self.close)
        was_closed, self._closed = self._closed, True
        if not was_closed and self._process is this_process():
            stopping = asyncio.run_coroutine_threadsafe(self._stop(), background_loop())
            if asyncio._get_running_loop() is not background_loop():
                stopping.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def _start(self, wait: float | None) -> None:
        async def first_attempt(server: Server) -> None:
            with suppress(NotRun):
                await server.link().ready(None if server.entry.required else wait)

        for server in self.members:
            if server not in self._usable and not server.entry.required:
                log.warning("MCP server %r is left out: %s", server.entry.name, server.fault)
        self._keep_watch()
        await asyncio.gather(*map(first_attempt, self._usable))

    async def _stop(self) -> None:
        self._watchers[-1].cancel()
        await asyncio.gather(*(server.link().close() for server in self._usable))

    def _keep_watch(self) -> None:
        for server in self._usable:
            server.link()
        self._watchers.append(asyncio.create_task(self._watch_pins()))

    async def _watch_pins(self) -> None:
        while True:
            await asyncio.sleep(_PIN_POLL_SECONDS)
            await in_thread(self._pins.refresh)
            self._follow_pins()

    def _follow_pins(self) -> None:
        for server in self.members:
            server.follow_pins()

    def _gather(self) -> None:
        """Join the servers' offers. A name stays with the server that had it first."""
        offered = [tool for server in self.members for tool in server.offer.tools.values()]
        before = {(tool.entry.name, tool.own_name) for tool in self._tools}
        owners = {wire_name(t.name): source for t in offered if (source := (t.entry.name, t.own_name)) in before}
        held = {s.entry.prefix + name: why for s in self.members for name, why in s.offer.held.items()}
        tools, self._clashes = [], []
        for tool in offered:
            tool.toolset = self
            server, own_name = owners.setdefault(wire_name(tool.name), (tool.entry.name, tool.own_name))
            if other := self._trespassed_by(tool):
                held[tool.name] = f"its name has the prefix of the server {other!r}"
            elif (server, own_name) == (tool.entry.name, tool.own_name):
                tools.append(tool)
            elif server == tool.entry.name:
                held[tool.name] = f"it would reach a model under the same name as {own_name!r}"
            else:
                one, another = sorted([server, tool.entry.name])  # Which came up first is chance.
                clash = f"The MCP servers {one!r} and {another!r} both offer {tool.name!r}."
                self._clashes.append(f"{clash} Give one of them another prefix.")
                held[tool.name] = clash
        for name, why in held.items():
            if self._held.get(name) != why:
                kind = "text" if name.endswith(label_of(INSTRUCTIONS)) else "tool"
                log.warning("The MCP %s %s is held back: %s", kind, printable(name, 200), why)
        self._tools, self._held = tuple(tools), held

    def _trespassed_by(self, tool: RemoteTool) -> str | None:
        """The other server whose rules in the policy this tool would come under."""
        for server in self.members:
            if len(server.entry.prefix) > len(tool.entry.prefix) and tool.name.startswith(server.entry.prefix):
                return server.entry.name
        return None
