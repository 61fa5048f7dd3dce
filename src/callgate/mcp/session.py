"""One session with a server, from its start to its end. All of it runs on the background loop."""

import asyncio
import json
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import anyio
from mcp import Client, MCPError, types
from mcp.client import NotificationFilter
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp_types.methods import validate_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from callgate import __version__
from callgate.mcp.entry import Command, Entry
from callgate.mcp.failures import ErrorAnswer, NotRun, ServerFailure, SessionExpired, is_servers_answer, was_refused
from callgate.mcp.stdio import MAX_MESSAGE, Child
from callgate.mcp.streamable import http_streams, statuses

MAX_PAGES, MAX_TOOLS = 1000, 5000
_RELISTEN_SECONDS = 5


class Session:
    def __init__(self, entry: Entry, on_change: Callable[[], None]) -> None:
        self.entry, self._on_change = entry, on_change
        self.ended: str | None = None
        """Why it is over."""
        self.calls, self.was_called = 0, False
        self._ending, self._opened = anyio.CancelScope(), asyncio.Event()
        self._child = Child(entry.address, self.end) if isinstance(entry.address, Command) else None
        self._statuses: list[int] = []
        self._page: list[Any] = []

    async def open(self, mode: str) -> None:
        self._task = asyncio.create_task(self._live(mode))
        await self._opened.wait()
        if self.ended:
            raise ServerFailure(self.ended)

    def end(self, reason: str) -> None:
        self.ended = self.ended or reason
        self._ending.cancel()

    async def close(self, reason: str) -> None:
        self.end(reason)
        await asyncio.wait([self._task])

    def last_words(self) -> str:
        """The end of its stderr. Once it `was_called`, that may hold a call's arguments."""
        text = self.entry.scrub(self._child.stderr.decode(errors="backslashreplace")) if self._child else ""
        return self.entry.quote(text[-500:])

    async def list_tools(self) -> list[Any]:
        """Every page, as the server sent it."""
        tools: list[Any] = []
        cursor, cursors, size = None, set(), 0
        if self._client.server_capabilities.tools is None and self._offers_other_things():
            return tools
        for _ in range(MAX_PAGES):
            cursor = (await self._list_page(cursor)).next_cursor
            tools += self._page
            size += len(json.dumps([self._page, cursor]))
            if len(tools) > MAX_TOOLS or size > MAX_MESSAGE:
                raise ServerFailure(f"its list holds more than {MAX_TOOLS:,} tools or {MAX_MESSAGE:,} bytes")
            if cursor is None:
                return tools
            if cursor in cursors:
                raise ServerFailure("its list of tools repeats a cursor, and would never end")
            cursors.add(cursor)
        raise ServerFailure(f"its list of tools has more than {MAX_PAGES:,} pages")

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        if self.ended:
            raise NotRun(self.ended)
        seen: list[int] = []
        statuses.set(seen)
        self.calls, self.was_called = self.calls + 1, True
        try:
            return await self._client.call_tool(name, arguments)
        except Exception as error:
            if self._may_be_forgotten(error, seen) and await self._is_forgotten():
                self._on_change()
                raise NotRun(self._describe(error, seen)) from None
            if is_servers_answer(error, seen) and not was_refused(error, seen):
                raise ErrorAnswer(str(error)) from None
            raise self._failure(error, seen) from None
        finally:
            self.calls -= 1

    async def _live(self, mode: str) -> None:
        """The SDK's client must be entered and left by one task."""
        statuses.set(self._statuses)
        address = self.entry.address
        transport = self._child.streams() if self._child else http_streams(address)  # type: ignore[arg-type]
        try:
            # The transport is outside the scope, so that ending the session doesn't cut its clean-up short.
            async with asyncio.timeout(None) as clean_up, transport as streams:
                with self._ending:
                    await self._converse(streams, mode)
                clean_up.reschedule(asyncio.get_running_loop().time() + (10 if self._child else 2))
        except Exception as error:
            self.end(self._describe(error, self._statuses))
        finally:
            self.end("it has stopped")
            self._opened.set()

    async def _converse(self, streams: Any, mode: str) -> None:
        self._client = Client(
            nullcontext(streams),
            mode=mode,
            client_info=types.Implementation(name="callgate", version=__version__),
            cache=None,
            validate_tool_results=False,  # Done here, offline and in linear time.
            middleware=[self._keep_page, NotificationFilter(self._hear)],
        )
        async with self._client:
            tools = self._client.server_capabilities.tools
            if tools and tools.list_changed and self._client.protocol_version in MODERN_PROTOCOL_VERSIONS:
                await self._listen()
            self._opened.set()
            await anyio.sleep_forever()

    async def _listen(self) -> None:
        """In the current revision, changes are told only to a client that subscribes."""
        while True:
            with suppress(MCPError, RuntimeError):
                async with self._client.listen(tools_list_changed=True) as events:
                    if self._opened.is_set():
                        self._on_change()  # One may have been missed.
                    self._opened.set()
                    async for _ in events:
                        pass  # `_hear` has seen it.
            self._opened.set()
            await asyncio.sleep(_RELISTEN_SECONDS)

    def _hear(self, message: Any) -> Any:
        """Runs before the next message is read, so a change is known by the time its call returns."""
        if message.method == "notifications/tools/list_changed":
            self._on_change()
        return message if message.method.startswith(("notifications/subscriptions/", "notifications/cancel")) else None

    async def _list_page(self, cursor: str | None) -> types.ListToolsResult:
        seen: list[int] = []
        statuses.set(seen)
        try:
            return await self._client.list_tools(cursor=cursor)
        except Exception as error:
            if self._may_be_forgotten(error, seen):
                self.end(self._describe(error, seen))
            raise self._failure(error, seen) from None

    async def _keep_page(self, message: Any, call_next: Any) -> Any:
        """The SDK refuses a whole page for one broken tool, so it gets the sound ones and we keep them all."""
        result = await call_next(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        self._page = result["tools"]
        version = self._client.protocol_version
        return {**result, "tools": [tool for tool in self._page[:MAX_TOOLS] if fits_protocol(tool, version)]}

    def _offers_other_things(self) -> bool:
        capabilities = self._client.server_capabilities
        return capabilities.resources is not None or capabilities.prompts is not None

    def _failure(self, error: Exception, seen: list[int]) -> ServerFailure:
        reason = self.ended or self._describe(error, seen)
        if isinstance(error, SessionNotFoundError):
            self.end(reason)
            return SessionExpired(reason)
        return NotRun(reason) if was_refused(error, seen) else ServerFailure(reason)

    def _may_be_forgotten(self, error: Exception, seen: list[int]) -> bool:
        """Tell whether the transport refused a request with 400, as many servers do for a session that they lost."""
        has_sessions = self._client.protocol_version not in MODERN_PROTOCOL_VERSIONS
        return has_sessions and seen == [400] and not is_servers_answer(error, seen)

    async def _is_forgotten(self) -> bool:
        """Tell whether a harmless request is refused too. If not, the 400 came from the tool, which may have run."""
        seen: list[int] = []
        statuses.set(seen)
        try:
            await self._client.list_tools()
        except Exception as error:
            return self._may_be_forgotten(error, seen)
        return False

    def _describe(self, error: BaseException, seen: list[int]) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ValidationError):  # Its text would quote the result.
            return "its answer breaks the protocol"
        if isinstance(error, FileNotFoundError):
            return self.entry.quote(f"{error.filename} was not found. Check the entry's command and cwd")
        if isinstance(error, ConnectionClosedError) and error.__cause__:
            error = error.__cause__
        status = f"HTTP {seen[-1]}: " if seen and seen[-1] >= 300 else ""
        return status + self.entry.quote(str(error) or type(error).__name__)


def fits_protocol(tool: Any, version: str) -> bool:
    page = {"tools": [tool], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    try:
        validate_server_result("tools/list", version, page)
        types.Tool.model_validate(tool)
    except ValidationError:
        return False
    return True
