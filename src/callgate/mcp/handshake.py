"""Streamable HTTP for the revisions with a handshake, with no session in any process's memory.

The SDK's own transport either keeps its sessions in memory or can't ask the client anything. Here the session's id
says what the client can do, and an answer or a cancel, which comes as a POST of its own, goes through the ledger.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import anyio
from mcp import MCPError, types
from mcp.server.connection import Connection
from mcp.server.lowlevel import NotificationOptions
from mcp.server.runner import ServerRunner, modern_error_data
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER
from mcp.shared.jsonrpc_dispatcher import progress_token_from_params
from mcp.shared.transport_context import TransportContext
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from callgate.errors import LedgerError
from callgate.event_frames import event_frame
from callgate.gate import collecting
from callgate.jsontext import digest, dumps
from callgate.ledger import Ledger, relay
from callgate.mcp.elicitation import ANSWER_SECONDS
from callgate.mcp.proxy import Proxy
from callgate.user import User

Message = types.JSONRPCRequest | types.JSONRPCNotification | types.JSONRPCResponse | types.JSONRPCError
_POLL_SECONDS = 0.25
_PING_SECONDS = 15.0
_PING = b": ping\n\n"
_STREAM_HEADERS = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}
_UNANSWERED, _NOT_ASKED = "unanswered", "error"
_ACTIONS = ("accept", "decline", "cancel")


class Session(NamedTuple):
    """A session, which is all in its id. That grants nothing: each request is authenticated anew."""

    id: str
    has_form: bool

    @classmethod
    def begin(cls, user: User, params: Mapping[str, Any] | None) -> Self:
        match params:
            case {"capabilities": {"elicitation": dict(modes)}}:
                has_form = modes.get("form") is not None or modes.get("url") is None
            case _:
                has_form = False
        return cls._of(user, secrets.token_hex(16), has_form=has_form)

    @classmethod
    def find(cls, user: User, session_id: str) -> Self | None:
        """Return the session, or None if the id was not made for this user."""
        both = (cls._of(user, session_id[:32], has_form=has_form) for has_form in (False, True))
        return next((session for session in both if session.id == session_id), None)

    @classmethod
    def _of(cls, user: User, nonce: str, *, has_form: bool) -> Self:
        return cls(nonce + digest([user.tenant, user.id, nonce, has_form]), has_form)

    def key(self, user: User, kind: str, request_id: Any) -> str:
        """Return the relay's key for a request, whether the client or the server made it."""
        return digest([user.tenant, user.id, self.id, kind, str(request_id)])


async def relay_message(ledger: Ledger, user: User, session: Session, message: Message) -> None:
    """Leave an answer or a cancel where the process that serves its request will find it."""
    match message:
        case types.JSONRPCNotification(method="notifications/cancelled", params={"requestId": str() | int() as id_}):
            await ledger.write(partial(collecting.cancel, receipt=session.key(user, "request", id_)))
        case types.JSONRPCResponse() | types.JSONRPCError():
            action = message.result.get("action") if isinstance(message, types.JSONRPCResponse) else None
            key, answer = session.key(user, "question", message.id), action if action in _ACTIONS else _NOT_ASKED
            await ledger.write(partial(relay.change, key=key, old=_UNANSWERED, new=str(answer)))


def changes_stream(proxy: Proxy) -> Response:
    """Return the stream on which the client hears that the list of tools has changed."""
    changes, notice = (
        proxy.changes(),
        types.JSONRPCNotification(jsonrpc="2.0", method="notifications/tools/list_changed"),
    )

    async def events() -> AsyncIterator[bytes]:
        yield _PING
        while True:
            change = asyncio.ensure_future(anext(changes, False))
            try:
                while not (await asyncio.wait([change], timeout=_PING_SECONDS))[0]:
                    yield _PING
            finally:
                change.cancel()
            if change.result() is False:
                return
            yield _event(notice)

    return StreamingResponse(events(), headers=_STREAM_HEADERS, media_type="text/event-stream")


class Channel:
    """Serves one request. To the SDK's server it is that request's `DispatchContext`."""

    message_metadata = None
    can_send_request = True

    def __init__(self, proxy: Proxy, session: Session | None, version: str, request: types.JSONRPCRequest) -> None:
        self.transport = TransportContext(kind="streamable-http", can_send_request=True)
        self.request_id, self.cancel_requested = request.id, anyio.Event()
        self.progress_token = progress_token_from_params(request.params)
        self._proxy, self._session, self._version, self._request = proxy, session, version, request
        self._ledger = proxy.caller.runtime.ledger
        self._outgoing: asyncio.Queue[Message | None] = asyncio.Queue(1)
        """It ends with the response, or with None for a request that is cancelled."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(until_disconnect)
            group.start_soon(self._serve)
            await self._respond(scope, receive, send)
            group.cancel_scope.cancel()

    async def notify(self, method: str, params: Mapping[str, Any] | None, opts: Any = None) -> None:
        await self._outgoing.put(types.JSONRPCNotification(jsonrpc="2.0", method=method, params=dict(params or {})))

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        if self.progress_token is not None:
            report = {"progressToken": self.progress_token, "progress": progress, "total": total, "message": message}
            await self.notify("notifications/progress", {name: v for name, v in report.items() if v is not None})

    async def send_raw_request(self, method: str, params: Mapping[str, Any] | None, opts: Any = None) -> dict[str, Any]:
        """Put a question to the person. Their answer may reach any process."""
        assert self._session, "Only a session tells us that the client has a form."
        caller, nonce = self._proxy.caller, secrets.token_urlsafe(24)
        key, deadline = self._session.key(caller.user, "question", nonce), time.monotonic() + ANSWER_SECONDS
        await self._ledger.write(partial(relay.put, key=key, value=_UNANSWERED, seconds=ANSWER_SECONDS))
        await self._outgoing.put(
            types.JSONRPCRequest(jsonrpc="2.0", id=nonce, method=method, params=dict(params or {}))
        )
        answer: str | None = _UNANSWERED
        pause = 0.02
        while answer == _UNANSWERED and time.monotonic() < deadline and not caller.terms.is_stopping():
            await asyncio.sleep(pause := min(pause * 1.5, 2 * _POLL_SECONDS))
            answer = await self._ledger.read(partial(relay.get, key=key))
        if answer not in _ACTIONS:
            raise MCPError(types.INTERNAL_ERROR, "The question was not answered.")
        return {"action": answer}

    async def _serve(self) -> None:
        response: Message | None = None
        async with anyio.create_task_group() as group:
            if self._proxy.caller.receipt:
                group.start_soon(self._watch_for_cancel, self._proxy.caller.receipt, group.cancel_scope)
            response = await self._response()
            group.cancel_scope.cancel()
        await self._outgoing.put(response)

    async def _response(self) -> Message:
        server, request = self._proxy.server, self._request
        can_do: dict[str, Any] = {"elicitation": {}} if self._session and self._session.has_form else {}
        can_change = bool(self._proxy.caller.runtime.catalogue.toolsets)
        options = server.create_initialization_options(NotificationOptions(tools_changed=can_change))
        runner = ServerRunner(server, Connection.from_envelope(self._version, None, can_do), {}, init_options=options)
        try:
            result = await runner.on_request(self, request.method, request.params)
        except Exception as error:
            return types.JSONRPCError(jsonrpc="2.0", id=request.id, error=modern_error_data(error))
        return types.JSONRPCResponse(jsonrpc="2.0", id=request.id, result=result)

    async def _watch_for_cancel(self, receipt: str, scope: anyio.CancelScope) -> None:
        while not scope.cancel_called:
            await asyncio.sleep(2 * _POLL_SECONDS)
            with suppress(LedgerError):
                if await self._ledger.read(partial(collecting.is_cancelled, receipt=receipt)):
                    scope.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer with plain JSON if the response comes first and soon, and else with a stream of events."""
        headers = {MCP_SESSION_ID_HEADER: self._session.id} if self._session else {}
        message = await self._next()
        if isinstance(message, types.JSONRPCResponse | types.JSONRPCError):
            await Response(dumps(_as_dict(message)), headers=headers, media_type="application/json")(
                scope, receive, send
            )
            return
        start = StreamingResponse((), headers=headers | _STREAM_HEADERS, media_type="text/event-stream")
        await send({"type": "http.response.start", "status": 200, "headers": start.raw_headers})
        while isinstance(message, bytes | types.JSONRPCRequest | types.JSONRPCNotification):
            body = message if isinstance(message, bytes) else _event(message)
            await send({"type": "http.response.body", "body": body, "more_body": True})
            message = await self._next()
        await send({"type": "http.response.body", "body": _event(message) if message else b""})

    async def _next(self) -> Message | bytes | None:
        with anyio.move_on_after(_PING_SECONDS):
            return await self._outgoing.get()
        return _PING


def _as_dict(message: Message) -> dict[str, Any]:
    return message.model_dump(mode="json", by_alias=True, exclude_none=True)


def _event(message: Message) -> bytes:
    return event_frame("message", None, _as_dict(message)).encode()
