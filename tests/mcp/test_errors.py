"""What a server's error means for a call: `unknown` if a write may have run, and `failed` if it did not."""

import asyncio
import sqlite3
import sys

import pytest

from callgate import allow
from tests.mcp.rig import RawHttp, says

OPEN = [allow("*", after_untrusted=True)]


def error(code, message="CANARY words"):
    return {"error": {"code": code, "message": message}}


MAY_HAVE_RUN = {
    "is error": says("CANARY words", isError=True),
    "internal": error(-32603),
    "its own code": error(7),
    "a model in its handler": error(-32602, "Invalid request parameters CANARY words"),
}
OUTPUT_ERROR = "MCP error -32602: Output validation error: Invalid structured content for tool put"
HAS_RUN = {
    "as an error": error(-32602, OUTPUT_ERROR),
    "as a result": says(OUTPUT_ERROR, isError=True),
    "like a refusal": error(-32602, "Invalid params: structuredContent does not match the outputSchema"),
    "in its data": {"error": {"code": -32602, "message": "Invalid params", "data": {"why": "Invalid tool result"}}},
}
REFUSED = {
    "sign-in": error(-32042),
    "capability": error(-32021),
    "revision": error(-32022),
    "method": error(-32601),
    "tool": error(-32602, "Unknown tool: CANARY words"),
    "arguments": error(-32602, "MCP error -32602: Invalid arguments for tool put: CANARY words"),
}


def run(gate, name, deed):
    return gate.call_sync(name, {"do": deed}, user=f"{name} {deed}")


def test_a_write_that_answers_with_an_error_is_unknown(raws, connected, sqlite_gates, tmp_path, caplog):
    raw = raws("put", "other", answers=MAY_HAVE_RUN)
    gate = sqlite_gates([connected(s=raw.entry())], [allow("*")])
    for deed in MAY_HAVE_RUN:
        first = run(gate, "s__put", deed)
        assert first.state == "unknown" and "CANARY words" in first.output
        assert run(gate, "s__put", deed).state == "repeat"
        assert gate.call_sync("s__other", {}, user=first.user).rule == "untrusted"
    assert len(raw.calls) == len(MAY_HAVE_RUN)
    events = sqlite3.connect(tmp_path / "ledger.db").execute("SELECT * FROM callgate_events").fetchall()
    assert events and "CANARY" not in f"{events} {caplog.text}"


def test_a_refusal_a_read_and_an_error_that_is_said_to_have_no_effect_are_failed(raws, connected, sqlite_gates):
    raw = raws("put", "get", "risky", answers=MAY_HAVE_RUN | REFUSED)
    servers = connected(
        plain=raw.entry(tools={"get": {"effect": "read"}}),
        told=raw.entry(on_error="failed", tools={"risky": {"onError": "Unknown"}}),
    )
    gate = sqlite_gates([servers], OPEN)
    for name, deeds in [("plain__put", REFUSED), ("plain__get", MAY_HAVE_RUN), ("told__put", MAY_HAVE_RUN)]:
        for deed in deeds:
            call = run(gate, name, deed)
            assert call.state == "failed" and "CANARY words" in call.output
    assert run(gate, "told__risky", "is error").state == "unknown"
    assert run(gate, "told__put", "latin-1").reason == "It raised ServerFailure."
    assert run(gate, "told__put", "die").state == "unknown"


def test_a_server_that_finds_fault_with_its_own_result_has_run_the_write(raws, connected, sqlite_gates):
    raw = raws("put", "told", answers=HAS_RUN)
    gate = sqlite_gates([connected(s=raw.entry(tools={"told": {"on_error": "failed"}}))], OPEN)
    for name in ("s__put", "s__told"):
        for deed in HAS_RUN:
            assert [run(gate, name, deed).state for _ in range(2)] == ["unknown", "repeat"], deed
    assert len(raw.calls) == 2 * len(HAS_RUN)


@pytest.mark.parametrize(
    ("status", "state"), [(403, "failed"), (413, "failed"), (400, "unknown"), (409, "unknown"), (502, "unknown")]
)
def test_an_http_status_is_not_the_servers_own_error(status, state, raws, connected, sqlite_gates):
    with RawHttp(raws("put", answers={"put": {"status": status}})) as web:
        gate = sqlite_gates([connected(s={"url": web.url, "on_error": "failed"})], OPEN)
        assert gate.call_sync("s__put", {}, user="u").state == state


def test_a_lost_session_is_opened_again_however_it_is_told(raws, connected, sqlite_gates):
    ways = [
        (400, None),
        (400, error(-32000, "Unknown session id")),
        (400, error(-32602, "Bad request")),
        (401, None),
        (410, None),
        (500, error(-32603, "No transport for this session")),
        (200, error(-32002, "Server not initialized")),
    ]
    with RawHttp(raws("put")) as web:
        gate = sqlite_gates([connected(s={"url": web.url})], OPEN)
        for n, (status, answer) in enumerate(ways):
            web.session, web.lost_status, web.lost_error = f"restart{n}", status, answer and answer["error"]
            assert [run(gate, "s__put", f"{deed}{n}").state for deed in "ab"] == ["failed", "done"], (status, answer)
    assert web.raw.calls == [("put", {"do": f"b{n}"}) for n in range(len(ways))]


@pytest.mark.parametrize("status", [400, 404])
async def test_calls_that_meet_a_lost_session_together_are_not_unknown(status, raws, connected, sqlite_gates):
    with RawHttp(raws("put")) as web:
        gate = sqlite_gates([connected(s={"url": web.url})], OPEN)
        web.session, web.lost_status = "restarted", status
        calls = await asyncio.gather(*(gate.call("s__put", {"n": n}, user=f"u{n}") for n in range(4)))
    assert {call.state for call in calls} <= {"failed", "done"}
    assert sorted(each["n"] for _, each in web.raw.calls) == [n for n, c in enumerate(calls) if c.state == "done"]


def test_a_tools_own_words_about_a_session_are_no_refusal(raws, connected, sqlite_gates):
    with RawHttp(raws("put", answers={"put": error(-32000, "Your session at the bank has ended")})) as web:
        gate = sqlite_gates([connected(s={"url": web.url})], OPEN)
        assert [run(gate, "s__put", "put").state for _ in range(2)] == ["unknown", "repeat"]
    assert len(web.raw.calls) == 1


@pytest.mark.parametrize(("status", "words"), [(200, "Session terminated"), (500, "Internal error")])
def test_a_session_that_may_have_ended_in_mid_call_leaves_the_write_unknown(
    status, words, raws, connected, sqlite_gates
):
    with RawHttp(raws("put", "get")) as web:
        gate = sqlite_gates([connected(s={"url": web.url, "tools": {"get": {"effect": "read"}}})], OPEN)
        web.session, web.lost_status, web.lost_error = "restarted", status, error(-32000, words)["error"]
        assert run(gate, "s__put", "a").state == "unknown"
        assert [run(gate, "s__get", deed).state for deed in "bc"][-1] == "done"


BANK = '''
from mcp.server import MCPServer

server = MCPServer("bank")

@server.tool()
def pay(cents: int) -> str:
    """Pay."""
    with open("payments", "a") as file:
        print(cents, file=file)
    raise RuntimeError("the receipt could not be printed")

server.run()
'''


def test_an_exception_after_the_effect_in_the_official_server_pays_once(connected, sqlite_gates, tmp_path):
    bank = {"command": sys.executable, "args": ["-c", BANK], "cwd": str(tmp_path), "startTimeout": 90}
    gate = sqlite_gates([connected(bank=bank)], OPEN)
    assert [gate.call_sync("bank__pay", {"cents": 5}, user="u").state for _ in range(2)] == ["unknown", "repeat"]
    assert (tmp_path / "payments").read_text() == "5\n"


def test_the_model_does_not_hear_why_a_server_cannot_start(raws, connected, sqlite_gates, caplog):
    raw = raws("die", "put")
    gate = sqlite_gates([connected(s=raw.entry())], OPEN)
    (raw.folder / "plan.json").unlink()
    run(gate, "s__die", "die")
    call = run(gate, "s__put", "put")
    assert call.state == "failed" and "unavailable" in call.output and "plan.json" not in call.output
    assert "plan.json" in caplog.text
