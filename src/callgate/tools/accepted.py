"""Read an HTTP tool's 202 response. The work has been handed over by then, so nothing in it is an error."""

import asyncio
import json
import logging
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from callgate.durations import duration
from callgate.errors import ConfigError
from callgate.tools.deferred import Deferred
from callgate.tools.tool import Tool

if TYPE_CHECKING:
    from aiohttp import ClientResponse

log = logging.getLogger("callgate")
_MAX_BYTES = 1_000_000
_BODY_SECONDS = 2.0
_UNREAD = "The 202 of %s has a `%s` that can't be read, so it was left out. Send %s."


async def read_deferral(response: "ClientResponse", tool: Tool, default_seconds: float, deadline: float) -> Deferred:
    """Return the `reference` and the `timeout` that a response gives, with defaults for what it doesn't.

    Waiting for the body ends well before `deadline`, the monotonic time at which the call would time out.
    """
    fields = await _read_fields(response, min(_BODY_SECONDS, (deadline - time.monotonic()) / 4))
    reference, seconds = fields.get("reference"), default_seconds
    if reference is not None and type(reference) not in (str, int):
        log.warning(_UNREAD, tool.name, "reference", "text or a whole number")
        reference = None
    if fields.get("timeout") is not None:
        try:
            seconds = duration("timeout", fields["timeout"])
        except ConfigError:  # Its message quotes the response.
            log.warning(_UNREAD, tool.name, "timeout", 'a time such as "90m", or a number of seconds above 0')
    if reference in (None, ""):
        reference = response.headers.get("Location") or None
    return Deferred(reference, seconds)


async def _read_fields(response: "ClientResponse", seconds: float) -> dict[str, Any]:
    """Return the JSON object that the body starts with. A script may send it, and print more while it works."""
    import aiohttp

    body = bytearray()
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(seconds):
            while len(body) <= _MAX_BYTES and (chunk := await response.content.readany()):
                body += chunk
    try:
        text = body.decode(response.charset or "UTF-8", "replace").removeprefix("\ufeff")
        fields, _ = json.JSONDecoder().raw_decode(text.lstrip())
    except (LookupError, ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
