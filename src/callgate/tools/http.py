"""Make a tool of an HTTP endpoint in the user's own service."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import jiter

from callgate import http
from callgate.errors import ConfigError
from callgate.jsontext import dumps
from callgate.tools.arguments import printable
from callgate.tools.endpoint import Endpoint
from callgate.tools.facts import facts_as_json
from callgate.tools.schema_walk import Json
from callgate.tools.tool import Context, Options, Tool, ToolError

if TYPE_CHECKING:
    from aiohttp import ClientResponse

log = logging.getLogger("callgate")
_CONNECT_SECONDS = 5.0
# A proxy sends these when it stops waiting. The service behind it may still do the work.
_PROXY_TIMEOUTS = (408, 460, 499)
# These are about the call. Any other answer to a request for facts, such as 401 or 429, must not use up an approval.
_REFUSALS = (400, 403, 404, 409, 410, 422)


class EndpointError(Exception):
    """The service did not say whether it did the work."""


class _Undecodable(Exception):
    """The body is not in the charset that its Content-Type declares, or else in UTF-8."""


class _Response(NamedTuple):
    status: int
    content_type: str
    charset: str
    body: bytes | None
    """None if the body is larger than `max_response`."""

    def value(self) -> Any:
        """Return the body as a JSON value if it is JSON, and else as text. Raise `_Undecodable` if it isn't text."""
        try:
            text = (self.body or b"").decode(self.charset).removeprefix("\ufeff")
        except (LookupError, ValueError):
            raise _Undecodable(f"is not text in the charset {printable(self.charset, 40)}") from None
        if "json" not in self.content_type or not text.strip():
            return text or None
        try:
            return jiter.from_json(text.encode(), allow_inf_nan=False)
        except ValueError:
            return text  # The call took effect, even if its result is malformed.


def http_tool(
    name: str,
    description: str,
    parameters: Json,
    url: str,
    *,
    secret: str,
    verify_url: str | None = None,
    facts_url: str | None = None,
    headers: Mapping[str, str] | None = None,
    max_response: int = 1_000_000,
    **options: Unpack[Options],
) -> Tool:
    """Make a tool that posts its arguments, the user and the idempotency key to `url`, signed with `secret`.

    A 2xx response holds the result, and a 4xx response means that nothing happened. After any other response, or
    none, a write is unknown. `verify_url` gets the same body plus the `result`, and answers with JSON `true` or
    `false`. `facts_url` gets the same body before each decision, and answers with a JSON object.
    """
    try:
        if type(max_response) is not int or max_response < 1:
            raise ConfigError(f"max_response must be a number of bytes above 0, not {max_response!r}.")
        for option, given in (("verify", verify_url), ("facts", facts_url)):
            if given and options.get(option):
                raise ConfigError(f"Give `{option}` or `{option}_url`, not both.")
        endpoint = Endpoint(url, secret)
        verify_endpoint = Endpoint(verify_url, secret) if verify_url else None
        facts_endpoint = Endpoint(facts_url, secret) if facts_url else None
    except ConfigError as error:
        raise ConfigError(f"Tool {name!r}: {error}") from None

    async def post(target: Endpoint, kind: str, ctx: Context, **content: Any) -> _Response:
        body = dumps({"type": kind, "tool": name, **content, **_context_fields(ctx)}).encode()
        all_headers = {"Accept": "application/json", **(headers or {}), "Idempotency-Key": ctx.idempotency_key}
        # Connecting times out well before the gate does, so that we can tell when nothing was sent.
        connect_seconds = min(_CONNECT_SECONDS, tool.timeout / 2)
        async with target.post(await http.session(), ctx.call_id, body, all_headers, connect_seconds) as response:
            answer = await _read_body(response, max_response)
            return _Response(response.status, response.content_type, response.charset or "UTF-8", answer)

    async def execute(arguments: Json, ctx: Context) -> Any:
        import aiohttp

        try:
            response = await post(endpoint, "tool.call", ctx, arguments=arguments)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            if tool.effect == "read":
                raise EndpointError(f"No connection: {type(error).__name__}.") from None  # The gate retries it.
            log.warning("%s (%s) got no connection: %s.", name, ctx.call_id, type(error).__name__)
            raise ToolError("The tool's service could not be reached, so nothing was done.") from None
        except aiohttp.ClientError as error:  # Its message may quote the URL or the response.
            raise EndpointError(f"The exchange broke off: {type(error).__name__}.") from None
        return _interpret_response(tool, response, max_response)

    async def verify(arguments: Json, result: Any, ctx: Context) -> Any:
        assert verify_endpoint
        response = await post(verify_endpoint, "tool.verify", ctx, arguments=arguments, result=result)
        if response.status != 200:
            raise EndpointError(f"The check answered HTTP {response.status}.")
        try:
            return response.value()
        except _Undecodable as error:
            raise EndpointError(f"The check's answer {error}.") from None

    async def facts(arguments: Json, ctx: Context) -> Any:
        import aiohttp

        assert facts_endpoint
        try:
            response = await post(facts_endpoint, "tool.facts", ctx, arguments=arguments)
        except aiohttp.ClientError as error:  # Its message may quote the URL or the response.
            raise EndpointError(f"The exchange broke off: {type(error).__name__}.") from None
        if response.status in _REFUSALS:
            raise ToolError(_error_message(response))
        if response.status != 200 or response.body is None:
            raise EndpointError(f"The service answered HTTP {response.status}, or with more than max_response.")
        return response.value()

    if facts_endpoint:
        options["facts"] = facts
    if verify_endpoint:
        options["verify"] = verify
    tool = Tool(name, description, parameters, execute, **options)
    return tool


def _context_fields(ctx: Context) -> Json:
    ids = {name: getattr(ctx, name) for name in ("conversation", "run_id", "call_id", "idempotency_key")}
    return {"user": ctx.user.as_dict(), **ids, **({"facts": facts_as_json(ctx.facts)} if ctx.facts else {})}


async def _read_body(response: "ClientResponse", max_bytes: int) -> bytes | None:
    """Read a response's body. Return None if it is larger than `max_bytes`."""
    body = bytearray()
    async for chunk in response.content.iter_chunked(2**16):
        body += chunk
        if len(body) > max_bytes:
            return None
    return bytes(body)


def _interpret_response(tool: Tool, response: _Response, max_bytes: int) -> Any:
    """Return the tool's result. Raise `ToolError` if nothing happened, and `EndpointError` if that is unknown."""
    if 400 <= response.status < 500 and response.status not in _PROXY_TIMEOUTS:
        if response.status in (401, 405):
            log.warning("%s got HTTP %d. Check its URL and its signing secret.", tool.name, response.status)
        raise ToolError(_error_message(response))
    if not 200 <= response.status < 300:
        hint = " Redirects are not followed: give the final URL." if 300 <= response.status < 400 else ""
        raise EndpointError(f"The service answered HTTP {response.status}.{hint}")
    if response.body is None:
        fault, advice = f"is larger than {max_bytes:,} bytes", " Ask for less."
    else:
        try:
            return response.value()
        except _Undecodable as error:
            log.warning("The answer of %s %s. Declare its charset in Content-Type, or send UTF-8.", tool.name, error)
            fault, advice = str(error), ""
    if tool.effect == "read":
        raise ToolError(f"The answer {fault}.{advice}")
    return f"The call succeeded, but its result {fault} and was not read."


def _error_message(response: _Response) -> str:
    """Pick the text of a 4xx response for the model. An HTML error page is left out: it may show internals."""
    message = None
    if "json" in response.content_type or response.content_type == "text/plain":
        with suppress(_Undecodable):
            message = response.value()
    if isinstance(message, dict):
        candidates = [message.get(key) for key in ("error", "detail", "message")]
        message = next((text for text in candidates if isinstance(text, str)), None)
    return message if isinstance(message, str) else f"The tool's service refused the call (HTTP {response.status})."
