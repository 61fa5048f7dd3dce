"""`http_tool`: a tool that lives in the user's own service."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import jiter

from callgate import http
from callgate.errors import ConfigError
from callgate.jsontext import dumps
from callgate.tools.endpoint import Endpoint
from callgate.tools.schema_walk import Json
from callgate.tools.tool import Context, Options, Tool, ToolError

if TYPE_CHECKING:
    from aiohttp import ClientResponse

log = logging.getLogger("callgate")
_CONNECT_SECONDS = 5.0
# Proxies answer so when they stopped waiting, while the service behind them may have gone on.
_GAVE_UP = (408, 460, 499)


class EndpointError(Exception):
    """The service didn't say that it did the work, nor that it didn't."""


class _Answer(NamedTuple):
    status: int
    content_type: str
    body: bytes | None
    """None where it is over the cap."""

    def value(self) -> Any:
        text = (self.body or b"").decode("utf-8-sig", errors="replace")
        if "json" not in self.content_type or not text.strip():
            return text or None
        try:
            return jiter.from_json(text.encode(), allow_inf_nan=False)
        except ValueError:
            return text  # A garbled result doesn't undo what was done.


def http_tool(
    name: str,
    description: str,
    parameters: Json,
    url: str,
    *,
    secret: str,
    verify_url: str | None = None,
    headers: Mapping[str, str] | None = None,
    max_response: int = 1_000_000,
    **options: Unpack[Options],
) -> Tool:
    """A tool that posts its validated arguments, the user and the idempotency key to `url`, signed with `secret`.

    2xx is the result and 4xx says that nothing happened. After any other answer, or none, a write is unknown.
    `verify_url` gets the same body and the `result`, and answers with the JSON `true` or `false`.
    """
    try:
        if type(max_response) is not int or max_response < 1:
            raise ConfigError(f"max_response must be a number of bytes above 0, not {max_response!r}.")
        if verify_url and options.get("verify"):
            raise ConfigError("Give `verify` or `verify_url`, not both.")
        endpoint, checker = Endpoint(url, secret), Endpoint(verify_url, secret) if verify_url else None
    except ConfigError as error:
        raise ConfigError(f"Tool {name!r}: {error}") from None

    async def ask(to: Endpoint, kind: str, ctx: Context, **content: Any) -> _Answer:
        body = dumps({"type": kind, "tool": name, **content, **_describe(ctx)}).encode()
        sent = {"Accept": "application/json", **(headers or {}), "Idempotency-Key": ctx.idempotency_key}
        # Connecting ends well before the gate's time-out, so that we know when nothing was sent.
        patience = min(_CONNECT_SECONDS, tool.timeout / 2)
        async with to.post(await http.session(), ctx.call_id, body, sent, patience) as response:
            return _Answer(response.status, response.content_type, await _read(response, max_response))

    async def execute(arguments: Json, ctx: Context) -> Any:
        import aiohttp

        try:
            answer = await ask(endpoint, "tool.call", ctx, arguments=arguments)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            if tool.effect == "read":
                raise EndpointError(f"No connection: {type(error).__name__}.") from None  # So it is tried again.
            log.warning("%s (%s) got no connection: %s.", name, ctx.call_id, type(error).__name__)
            raise ToolError("The tool's service could not be reached, so nothing was done.") from None
        except aiohttp.ClientError as error:  # Its own text may quote the URL or the answer.
            raise EndpointError(f"The exchange broke off: {type(error).__name__}.") from None
        return _result(tool, answer, max_response)

    async def verify(arguments: Json, result: Any, ctx: Context) -> Any:
        assert checker
        answer = await ask(checker, "tool.verify", ctx, arguments=arguments, result=result)
        if answer.status != 200:
            raise EndpointError(f"The check answered HTTP {answer.status}.")
        return answer.value()

    if checker:
        options["verify"] = verify
    tool = Tool(name, description, parameters, execute, **options)
    return tool


def _describe(ctx: Context) -> Json:
    ids = {name: getattr(ctx, name) for name in ("conversation", "run_id", "call_id", "idempotency_key")}
    return {"user": ctx.user.as_dict(), **ids}


async def _read(response: "ClientResponse", most: int) -> bytes | None:
    body = bytearray()
    async for chunk in response.content.iter_chunked(2**16):
        body += chunk
        if len(body) > most:
            return None
    return bytes(body)


def _result(tool: Tool, answer: _Answer, most: int) -> Any:
    if 400 <= answer.status < 500 and answer.status not in _GAVE_UP:
        if answer.status in (401, 405):
            log.warning("%s got HTTP %d. Check its URL and its signing secret.", tool.name, answer.status)
        raise ToolError(_refusal(answer))
    if not 200 <= answer.status < 300:
        hint = " Redirects are not followed: give the final URL." if 300 <= answer.status < 400 else ""
        raise EndpointError(f"The service answered HTTP {answer.status}.{hint}")
    if answer.body is not None:
        return answer.value()
    if tool.effect == "read":
        raise ToolError(f"The answer is larger than {most:,} bytes. Ask for less.")
    return f"The call succeeded, but its result is larger than {most:,} bytes and was not read."


def _refusal(answer: _Answer) -> str:
    """Only what was written for a reader goes to the model: an error page may show the service's insides."""
    said = answer.value() if "json" in answer.content_type or answer.content_type == "text/plain" else None
    if isinstance(said, dict):
        said = next((said[key] for key in ("error", "detail", "message") if isinstance(said.get(key), str)), None)
    return said if isinstance(said, str) else f"The tool's service refused the call (HTTP {answer.status})."
