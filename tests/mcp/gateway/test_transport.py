"""The gateway as a part of the service: its address, its guards, its other client, and its end."""

import asyncio
import json
import signal
import subprocess
import sys
from pathlib import Path

from fastapi import FastAPI
from mcp import types
from service.rig import in_process

from callgate import allow
from tests.mcp.gateway.team import LEAD, begin, handshake, message, say
from tests.mcp.rig import eventually, installed


def mounted(app):
    host = FastAPI()
    host.mount("/tools", app)
    return host


async def test_a_mounted_gateway_serves_and_lets_its_holds_and_writes_end(team, mode):
    team.serve(1, wrap=mounted, prefix="/tools", mcp_hold="1h")
    worker = team.app.state.service.worker
    async with team.client(mode) as ann:
        (held, _), (writing, _) = [await begin(ann, name) for name in ("pay", "slow")]
        worker.is_stopping = True
        assert "waiting" in await held
        assert "ran nothing" in await say(ann, "note")
        team.release.set()
        assert await writing == "0"
        worker.is_stopping = False


async def test_requests_are_checked_before_they_are_read(team):
    url = team.serve(1, max_body=2000, public_url="http://gate.test:80/x").urls[0]
    async with team.http() as http:

        async def status(path="", body=message("ping"), **headers):  # noqa: B008
            return (await http.post(url + path, json=body, headers=headers)).status_code

        assert [await status(), await status("/"), await status(host="gate.example.com")] == [200] * 3
        assert [await status(origin=own) for own in (url.removesuffix("/mcp"), "http://gate.test")] == [200] * 2
        assert await status(host="gate.example.com", origin="https://gate.example.com") == 200
        for foreign in ("https://other.test", "null", "", "http://gate.test.other.test", "http://localhost:1"):
            assert [await status(path, origin=foreign) for path in ("", "/afresh")] == [403] * 2
        assert await status(host="rebound.test", origin="http://rebound.test") == 403
        assert [await status(path, authorization="Bearer cg_no") for path in ("", "/afresh")] == [401] * 2
        assert await status(body=message("ping", {"pad": "x" * 2000})) == 413
        assert [await status(body=body) for body in ([], {}, "x", message("ping", id=1.5))] == [400] * 4
        assert await status(**{"mcp-protocol-version": "1999-01-01"}) == 400
        assert await status(accept="text/html") == 406
        session = await handshake(http, url)
        assert [(await http.request(verb, url, headers=session)).status_code for verb in ("GET", "DELETE")] == [405] * 2
        assert (await http.post(url, json=message("nothing"))).json()["error"]["code"] == -32601
    url = team.serve(1, rate_limit=1).urls[0]
    async with team.http() as http:
        assert [await status(), await status()] == [200, 429]


async def test_clients_of_both_eras_hear_of_new_tools(team, raws, connected):
    raw, heard = raws("notify"), []
    team.serve(1, more=[connected(s=raw.entry())], policy=[allow("*", after_untrusted=True)])

    async def hear(message):
        heard.append(isinstance(message, types.ToolListChangedNotification))

    async with team.client("legacy", message_handler=hear) as old, team.client("auto") as new:
        assert old.server_capabilities.tools.list_changed
        async with new.listen(tools_list_changed=True) as events:
            raw.lists("notify", "new")
            await say(old, "s__notify")
            await anext(events)
            await eventually(lambda: any(heard))
        assert "s__new" in [tool.name for tool in (await old.list_tools()).tools]


async def test_the_official_typescript_client(team):
    home = installed("client/node_modules")
    team.serve(mcp_hold="1m").release.set()
    words = ["node", Path(__file__).with_name("client.mjs"), home, team.key(), *team.urls]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as node:
        for _ in range(2):
            found = await eventually(lambda: node.poll() or [c for c in team.gate.pending_sync() if c.tool == "pay"])
            await team.gate.approve(found[0].id, LEAD)
        eras = [json.loads(line) for line in await asyncio.to_thread(node.stdout.readlines)]
    assert [era.pop("version") for era in eras] == ["2026-07-28", "2025-11-25"]
    assert all(era.pop("progress")[:1] == [0] for era in eras)
    assert eras == [{"asked": 2, "tools": 9, "results": ["3"] * 3}] * 2


HOST = """
import socket, sys, time, pathlib, uvicorn, fastapi
from callgate import Context, Gate, allow, ask, tool
from callgate.service import create_app

@tool
def slow(ctx: Context) -> int:
    "Take long."
    ctx.progress("Begun")
    while not pathlib.Path("release").exists():
        time.sleep(0.02)
    return 1

@tool
def pay() -> int:
    "Pay."

host = fastapi.FastAPI()
host.mount("/in", create_app(Gate([slow, pay], [allow("slow"), ask("pay")], "ledger.db"), mcp_hold="1h"))
assert "mcp" not in sys.modules
listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]} ", flush=True)
uvicorn.Server(uvicorn.Config(host, log_level="warning")).run([listener])
"""


async def test_a_signal_ends_streams_and_holds_but_no_write(team, tmp_path):
    team.serve(1)
    with in_process([sys.executable, "-c", HOST], tmp_path / "log", cwd=tmp_path) as (process, url):
        team.urls = [await asyncio.to_thread(url) + "/in/mcp"]
        async with team.client("auto") as new, team.client("legacy", "bob") as old, new.listen(tools_list_changed=True):
            for client in (new, old):  # Or it would list them after its call.
                await client.list_tools()
            held, writing = [[(await begin(each, name))[0] for each in (new, old)] for name in ("pay", "slow")]
            process.send_signal(signal.SIGTERM)
            assert all("waiting" in text for text in await asyncio.gather(*held))
            (tmp_path / "release").touch()
            assert await asyncio.gather(*writing) == ["1", "1"]
            await asyncio.to_thread(process.wait, 60)
    assert "Traceback" not in (tmp_path / "log").read_text()


async def test_without_the_extra_the_gateway_says_what_to_install(team, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("callgate.mcp")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mcp", None)
    url = team.serve(1).urls[0]
    async with team.http() as http:
        response = await http.post(url, json=message("ping"))
    assert response.status_code == 501 and ".[mcp]" in response.json()["detail"]
