"""A server over Streamable HTTP: the SDK's transport, with a cap on what a response may hold."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from callgate.mcp.entry import Endpoint
from callgate.mcp.stdio import MAX_MESSAGE

statuses: ContextVar[list[int]] = ContextVar("statuses")
"""Collects the HTTP statuses of a task's requests, which the SDK's errors don't tell."""
_CONNECT_SECONDS = 10
_LOGGERS_OF_URLS = ("httpx2", "mcp.client.streamable_http")


@asynccontextmanager
async def http_streams(endpoint: Endpoint, mask: Callable[[str], str]) -> AsyncIterator[Any]:
    http = httpx2.AsyncClient(
        headers={**endpoint.headers, "Accept-Encoding": "identity"},
        timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),  # Each tool has a time-out of its own.
        event_hooks={"response": [_inspect]},
    )
    streams = streamable_http_client(
        endpoint.url, http_client=http, max_sse_event_size=MAX_MESSAGE, keep_open_on_network_error=True
    )
    with _masking_logs(mask):
        async with http, streams as pair:
            yield pair


def never_connected(error: BaseException) -> bool:
    return isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)


@contextmanager
def _masking_logs(mask: Callable[[str], str]) -> Iterator[None]:
    """Mask what the libraries log. They log each request's URL, which may hold a token."""

    def mask_record(record: logging.LogRecord) -> bool:
        record.msg, record.args = mask(record.getMessage()), ()
        return True

    loggers = [logging.getLogger(name) for name in _LOGGERS_OF_URLS]
    for logger in loggers:
        logger.addFilter(mask_record)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(mask_record)


async def _inspect(response: httpx2.Response) -> None:
    if response.request.method == "POST":
        statuses.get([]).append(response.status_code)
    if response.headers.get("content-encoding", "identity") != "identity":
        # A few bytes can unpack to gigabytes.
        raise httpx2.ReadError("the response is compressed, which was not asked for")
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    response.stream = _Capped(response.stream)


class _Capped(httpx2.AsyncByteStream):
    def __init__(self, inner: httpx2.AsyncByteStream) -> None:
        self._inner = inner

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._inner:
            size += len(chunk)
            if size > MAX_MESSAGE:
                raise httpx2.ReadError(f"the response is larger than {MAX_MESSAGE:,} bytes")
            yield chunk
            await asyncio.sleep(0)

    async def aclose(self) -> None:
        await self._inner.aclose()
