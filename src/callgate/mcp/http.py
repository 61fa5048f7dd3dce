"""The proxy over Streamable HTTP. Each request gets a server of its own, so it needs no lifespan and keeps nothing."""

from collections.abc import Callable

from mcp import types
from mcp.server.streamable_http import MCP_SESSION_ID_HEADER, check_accept_headers
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from callgate.gate import Gate
from callgate.mcp import handshake
from callgate.mcp.caller import Terms
from callgate.mcp.proxy import Proxy
from callgate.user import User


async def serve(gate: Gate, user: User, conversation: str, terms: Terms, request: Request, send: Send) -> None:
    """Answer one request of a person who has signed in. Return when any write that it started is recorded."""
    proxies: list[Proxy] = []

    def new_proxy(receipt: str | None) -> Proxy:
        proxies.append(Proxy(gate, user, conversation, None, terms, receipt))
        return proxies[-1]

    app = await _app_for(request, user, new_proxy)
    has_responded = False

    async def note_and_send(message: Message) -> None:
        nonlocal has_responded
        has_responded = True
        await send(message)

    try:
        await app(request.scope, request.receive, note_and_send)
        if not has_responded:  # The client has gone, but the application's middleware may need a response.
            await Response(status_code=400)(request.scope, request.receive, send)
    finally:
        for proxy in proxies:
            await proxy.finish()


async def _app_for(request: Request, user: User, new_proxy: Callable[[str | None], Proxy]) -> ASGIApp:
    body, version = await request.body(), request.headers.get(MCP_PROTOCOL_VERSION_HEADER)
    if version is not None and version not in HANDSHAKE_PROTOCOL_VERSIONS:
        return _by_the_sdk(new_proxy(None), body)

    message, session_id = _message_in(request, body), request.headers.get(MCP_SESSION_ID_HEADER)
    session = None if session_id is None else handshake.Session.find(user, session_id)
    if isinstance(message, types.JSONRPCRequest) and message.method == "initialize":
        session = handshake.Session.begin(user, message.params)
    elif session_id is not None and session is None:
        error = {"code": types.INVALID_REQUEST, "message": "Session not found"}
        return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 404)

    if isinstance(message, types.JSONRPCRequest):
        proxy = new_proxy(session and session.key(user, "request", message.id))
        return handshake.Channel(proxy, session, version or types.DEFAULT_NEGOTIATED_VERSION, message)
    proxy = new_proxy(None)
    if message and session:
        await handshake.relay_message(proxy.caller.runtime.ledger, user, session, message)
        return Response(status_code=202)
    if request.method == "GET" and session and proxy.caller.runtime.catalogue.toolsets:
        return handshake.changes_stream(proxy)
    return _by_the_sdk(proxy, body)


def _message_in(request: Request, body: bytes) -> handshake.Message | None:
    """Return the message of a well-formed POST. The SDK says what is wrong with any other request."""
    is_json = request.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
    if request.method != "POST" or not is_json or not all(check_accept_headers(request)):
        return None
    try:
        message = types.jsonrpc_message_adapter.validate_json(body, by_name=False)
    except ValidationError:
        return None
    # A request whose id is malformed would pass for a notification.
    is_request = isinstance(message, types.JSONRPCNotification) and not message.method.startswith("notifications/")
    return None if is_request else message


def _by_the_sdk(proxy: Proxy, body: bytes) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        # The service has applied its own limit to the body, and has checked the origin.
        manager = StreamableHTTPSessionManager(proxy.server, stateless=True, max_request_body_size=len(body) + 1)
        async with manager.run():
            await manager.handle_request(scope, replay, send)

    return app
