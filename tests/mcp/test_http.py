"""Streamable HTTP: the official SDK's server in the current revision, and a raw one in the older."""

import asyncio
import socket
import threading

import pytest
import uvicorn
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

from callgate import allow
from tests.mcp.rig import RawHttp, spec, until

OPEN = [allow("*", after_untrusted=True)]


@pytest.fixture
def official():
    """Its URL, and the authorization and revision of each request. A call adds a tool."""
    names, seen, bus = ["grow"], [], InMemorySubscriptionBus()

    async def on_list(ctx, params):
        return types.ListToolsResult(tools=[types.Tool.model_validate(spec(name)) for name in names])

    async def on_call(ctx, params):
        names.append("grown")
        await bus.publish(ToolsListChanged())
        return types.CallToolResult(content=[], structured_content=[1, 2])

    server = Server("s", on_list_tools=on_list, on_call_tool=on_call, on_subscriptions_listen=ListenHandler(bus))
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        if headers := dict(scope.get("headers", ())):
            seen.append((headers.get(b"authorization"), headers.get(b"mcp-protocol-version")))
        await inner(scope, receive, send)

    web = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(web.serve([listener])), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", seen
        web.should_exit = True
        thread.join()


@pytest.fixture
def web(raws):
    server = RawHttp(raws("put", "echo", answers={"hang up": None}), "CANARY-token")
    yield server
    server.stop()


def entry(url, token="CANARY-token"):
    return {"type": "http", "url": url, "headers": {"Authorization": f"Bearer {token}"}}


def test_the_current_revision_with_a_token_and_a_list_change(official, connected, sqlite_gates, monkeypatch):
    url, seen = official
    monkeypatch.setenv("TOKEN", "t0ken\n")
    gate = sqlite_gates([connected(s=entry(url, "${TOKEN}"))], OPEN)
    assert gate.call_sync("s__grow", {}, user="u").output == "[1,2]"
    until(lambda: "s__grown" in gate.tools)
    assert set(seen) == {(b"Bearer t0ken", b"2026-07-28")}


def test_a_refused_token_is_named_but_not_shown(web, connected, caplog):
    servers = connected(s=entry(web.url, "CANARY-wrong"))
    assert servers.unavailable == {"s": "HTTP 401: Bearer *** is no good"}
    assert "CANARY" not in caplog.text


def test_only_a_call_that_may_have_arrived_is_unknown(web, connected, sqlite_gates):
    gate = sqlite_gates([connected(s=entry(web.url))], OPEN)

    def state(name, **arguments):
        return gate.call_sync(f"s__{name}", arguments, user=str(arguments)).state

    assert state("echo", n=1) == "done"
    web.session = "restarted"
    assert state("echo", n=2) == "done"
    assert state("put", do="hang up") == "unknown"
    assert state("put", do="flood") == "unknown"
    web.token = "rotated"
    assert state("echo", n=3) == "failed"
    web.stop()
    assert state("echo", n=4) == "failed"
    assert [arguments for _, arguments in web.raw.calls] == [{"n": 1}, {"n": 2}, {"do": "hang up"}, {"do": "flood"}]
