"""How large a request may be, and how many may come."""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from callgate.errors import CallgateError
from callgate.service import problems

if TYPE_CHECKING:
    from callgate.service.state import Service

MAX_BODY = 2_000_000
RATE_LIMIT = 6000
_BODY_SECONDS = 30
_UPLOAD_SECONDS = 120
_UPLOAD_ROUTE = ("POST", "/v1/runs")
_ENCODED_SIZE = 1.5
"""Base64 takes a third more than the file, and encoders add line breaks and escapes."""
_MOST_CALLERS = 50_000
_NOT_COUNTED_BY_ADDRESS = ("/healthz", "/livez", "/mcp", "/mcp/", "/mcp/afresh")


class RateLimiter:
    """A token bucket for each caller, in this process: a minute's worth at once, refilled evenly."""

    def __init__(self, per_minute: int) -> None:
        self.per_minute = per_minute
        self._buckets: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def wait(self, caller: str) -> int:
        """Count one request. Gives 0, or the seconds until there is room for it."""
        now, per_second = time.monotonic(), self.per_minute / 60
        tokens, then = self._buckets.pop(caller, (self.per_minute, now))
        tokens = min(self.per_minute, tokens + (now - then) * per_second)
        self._buckets[caller] = (tokens - 1 if tokens >= 1 else tokens), now
        if len(self._buckets) > _MOST_CALLERS:
            self._buckets.popitem(last=False)
        return 0 if tokens >= 1 else math.ceil((1 - tokens) / per_second)

    def check(self, caller: str) -> None:
        """Count one request, or raise a 429."""
        if seconds := self.wait(caller):
            detail = f"The limit is {self.per_minute:,} requests a minute. Try again in {seconds} s."
            raise HTTPException(429, detail, {"Retry-After": str(seconds)})


def count_by_address(service: "Service", request: Request) -> None:
    """Count a request whose sender has not shown who they are, or raise a 429."""
    service.limiter.check(f"address {service.client_ip(request)}")


class Limits:
    """The middleware in front of every route."""

    def __init__(self, app: ASGIApp, service: "Service", admit_upload: Callable[[Request], Awaitable[None]]) -> None:
        self._app, self._service, self._admit_upload = app, service, admit_upload

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        self._service.worker.start()  # A mounted app has no lifespan.
        request = Request(scope, receive)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            # The API counts for each key and `/mcp` for each person, since many of them may share an address.
            if path not in _NOT_COUNTED_BY_ADDRESS and not path.startswith("/v1/"):
                count_by_address(self._service, request)
            takes_files = (request.method, path) == _UPLOAD_ROUTE
            unread: list[Message] = [
                {"type": "http.request", "body": await self._read(request, takes_files=takes_files)}
            ]
        except (HTTPException, CallgateError) as error:
            await problems.respond(request, error)(scope, receive, send)
            return
        except ClientDisconnect:
            return

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    async def _read(self, request: Request, *, takes_files: bool) -> bytes:
        """Read a body. Only a caller who shows a key may go past `max_body`, and only where files are taken."""
        service, body, seconds, began = self._service, bytearray(), _BODY_SECONDS, asyncio.get_running_loop().time()
        most = service.max_body + takes_files * _ENCODED_SIZE * service.max_upload
        is_admitted, declared = False, request.headers.get("content-length", "")

        async def allow(size: float) -> None:
            nonlocal is_admitted, seconds
            if size > most:
                raise too_large(service, takes_files=takes_files)
            if size > service.max_body and not is_admitted:
                await self._admit_upload(request)
                is_admitted, seconds = True, _UPLOAD_SECONDS
                timeout.reschedule(began + seconds)

        try:
            async with asyncio.timeout(seconds) as timeout:
                await allow(float(declared) if declared.isdecimal() else 0)
                async for chunk in request.stream():
                    body += chunk
                    await allow(len(body))
        except TimeoutError:
            raise HTTPException(408, f"The request's body took more than {seconds} s to arrive.") from None
        return bytes(body)


def too_large(service: "Service", *, takes_files: bool) -> HTTPException:
    detail = f"The request's body is larger than {service.max_body:,} bytes."
    if takes_files:
        limits = f"{service.max_upload:,} bytes of files, and {service.max_body:,} bytes besides"
        detail = f"The request is too large: it may have {limits}."
    return HTTPException(413, detail)
