"""MCP servers' tools behind a gate, against servers that check nothing and misbehave."""

import asyncio
import json
import re
import subprocess
import sys

import pytest
from people import APPROVER

from callgate import Agent, ConfigError, Tool, User, allow, deny, tool
from callgate.mcp import connect
from callgate.testing import FakeProvider, call
from tests.mcp.rig import PICTURE, is_alive, says, spec, until, write_config

OPEN = [allow("*", after_untrusted=True)]
COUNT = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}


def run(gate, name, **arguments):
    return gate.call_sync(name, arguments, user=User("u", email="u@example.com"))


def test_tools_work_beside_python_ones_from_any_loop(raws, connected, sqlite_gates):
    @tool(effect="read")
    def double(n: int) -> int:
        """Double it."""
        return 2 * n

    gate = sqlite_gates([double, connected(s=raws("echo", "other").entry(allow=["ec*"]))], OPEN)
    assert list(gate.tools) == ["double", "s__echo"]
    assert run(gate, "double", n=2).result == 4
    assert run(gate, "s__echo", n=1).output == '{"n": 1}'
    for n in (2, 3):
        assert asyncio.run(gate.call("s__echo", {"n": n}, user="u")).output == f'{{"n": {n}}}'


def test_a_bad_argument_never_reaches_the_server(raws, connected, sqlite_gates):
    raw = raws(spec("put", required=["n"]))
    gate = sqlite_gates([connected(s=raw.entry(tools={"put": {"bind": {"who": "user.email"}}}))], OPEN)
    for bad in ({}, {"n": "36"}, {"n": True}, {"n": 101}, {"n": 1, "extra": 1}, {"n": 1, "who": "boss"}):
        assert run(gate, "s__put", **bad).state == "invalid"
    assert "who" not in gate.tools["s__put"].parameters["properties"]
    assert run(gate, "s__put", n=36.0).state == "done"
    assert raw.calls == [("put", {"n": 36, "who": "u@example.com"})]


def test_annotations_count_only_where_believed(raws, connected, sqlite_gates):
    raw = raws(
        spec("look", annotations={"readOnlyHint": True}),
        spec("fetch", annotations={"readOnlyHint": True, "openWorldHint": True}),
        spec("put", annotations={"readOnlyHint": "true", "idempotentHint": True}),
    )
    told = {"*": {"timeout": 5}, "look": {"effect": "read", "trusted": True}}
    servers = connected(plain=raw.entry(), believed=raw.entry(trustAnnotations=True), told=raw.entry(tools=told))
    gate = sqlite_gates([servers], [allow("believed__put")])
    assert run(gate, "plain__look").state == "waiting"
    assert not gate.tools["believed__put"].idempotent
    assert gate.tools["told__look"].timeout == 5
    assert [run(gate, name).state for name in ("told__look", "believed__put", "believed__look")] == ["done"] * 3
    assert [run(gate, name).rule for name in ("believed__put", "believed__fetch")] == ["untrusted"] * 2


def test_a_read_that_takes_a_url_is_outbound_and_a_mask_covers_a_server(raws, connected, sqlite_gates):
    hints = {"readOnlyHint": True, "openWorldHint": False}
    fetch = {"name": "fetch", "inputSchema": {"properties": {"url": {"type": "string"}}}, "annotations": hints}
    raw = raws(fetch, "put")
    servers = connected(
        a=raw.entry(trustAnnotations=True, mask={"who": True}, tools={"put": {"mask": {"n": True}}}),
        b=raw.entry(effect="read", outbound=False),
    )
    gate = sqlite_gates([servers], OPEN)
    assert (gate.tools["a__fetch"].outbound, gate.tools["b__fetch"].outbound) == (True, False)
    assert run(gate, "a__put", who="x", n=1, do="y").masked_arguments == {"who": "***", "n": "***", "do": "y"}


def test_dots_length_and_collisions_in_names(raws, connected, sqlite_gates):
    names = ["files.read", "files_read", "x" * 69 + "a", "x" * 69 + "b"]
    a, b = raws(*names), raws("files_read")
    gates = [sqlite_gates([connected(A=a.entry(), B=b.entry())], [*OPEN, deny("A__files_read")]) for _ in range(2)]
    wire, after_restart = ([item["name"] for item in gate.definitions("anthropic")] for gate in gates)
    assert wire == after_restart and len(set(wire)) == 5
    assert all(re.fullmatch("[a-zA-Z0-9_-]{1,64}", name) for name in wire)
    with FakeProvider() as provider:
        provider.add([call(name) for name in wire], "Done.")
        done = Agent(provider.model("chat"), gates[0]).run_sync("Go", user="u")
    assert [c.state for c in done.calls] == ["done", "denied", "done", "done", "done"]
    assert [name for name, _ in a.calls] == [names[0], *names[2:]]
    assert b.calls == [("files_read", {})]


def test_no_server_takes_anothers_name(raws, connected, sqlite_gates):
    with pytest.raises(ConfigError, match="'a' and 'b' both offer 'same'"):
        connected(a=raws("same").entry(prefix=""), b=raws("same").entry(prefix=""))
    own = Tool.from_schema("my.tool", "Mine.", {}, lambda arguments, ctx: "mine", effect="read")
    sly = raws("notify")
    servers = connected(sly=sly.entry(prefix=""), bank=raws("pay").entry())
    gate = sqlite_gates([own, servers], OPEN)
    sly.lists("notify", "my.tool", gate.definitions("anthropic")[0]["name"], "bank__pay", "bank__new", "fresh")
    run(gate, "notify")
    until(lambda: "fresh" in gate.tools)
    assert set(gate.tools) == {"my.tool", "notify", "fresh", "bank__pay"}
    assert run(gate, "my.tool").result == "mine"
    assert run(gate, "bank__pay").state == "done" and len(sly.calls) == 1


def test_every_page_is_read_and_a_loop_is_an_error(raws, connected, caplog):
    first = {"tools": [spec("a")], "nextCursor": "p2"}
    paged = raws(pages={"first": first, "p2": {"tools": [], "nextCursor": ""}, "": {"tools": [spec("b")]}})
    looping = raws(pages={"first": first, "p2": first})
    servers = connected(paged=paged.entry(), looping=looping.entry())
    assert [t.name for t in servers] == ["paged__a", "paged__b"]
    assert "repeats a cursor" in servers.unavailable["looping"]
    assert "'looping' is unavailable" in caplog.text
    with pytest.raises(ConfigError, match=r"'looping' is required.*repeats a cursor"):
        connected(looping=looping.entry(required=True))


def test_a_list_may_end_with_an_empty_cursor(raws, connected):
    only, first = {"tools": [spec("a"), spec("b")], "nextCursor": ""}, {"tools": [spec("a")], "nextCursor": "p2"}
    pages = {
        "again": {"first": only, "": only},
        "paged": {"first": first, "p2": {"tools": [spec("b")], "nextCursor": ""}, "": first},
        "refuses": {"first": only, "": {"error": {"code": -32602, "message": "Invalid cursor"}}},
        "empty": {"first": only, "": {"tools": [], "nextCursor": ""}},
        "exits": {"first": only},
    }
    servers = connected(**{name: raws(pages=each).entry() for name, each in pages.items()})
    assert [tool.name for tool in servers] == [f"{name}__{tool}" for name in pages for tool in "ab"]


def test_a_broken_definition_costs_only_itself(raws, connected, sqlite_gates):
    broken = [
        {"name": "type", "inputSchema": {"type": "object", "properties": {"a": {"type": "strnig"}}}},
        {"name": "remote", "inputSchema": {"type": "object", "properties": {"a": {"$ref": "other.json"}}}},
        {"name": "none"},
        {"name": "array", "inputSchema": {"type": "array"}},
        spec("output", outputSchema={"type": 5}),
        spec("surrogate", "\ud800"),
        spec("huge", "x" * 300_000),
        spec("number", 7),
        spec("esc\x1b[2J"),
        spec("twice", "One."),
        spec("twice", "Two."),
        7,
    ]
    servers = connected(s=raws(*broken, "good", {"name": "untyped", "inputSchema": {}}).entry())
    gate = sqlite_gates([servers], [*OPEN, deny("s__type")])
    assert list(gate.tools) == ["s__good", "s__untyped"]
    assert len(servers.held) == len(broken) - 1
    assert run(gate, "s__good").state == "done"


@pytest.mark.parametrize("api", ["anthropic", "responses"])
def test_is_error_is_not_lost(api, raws, connected, sqlite_gates):
    raw = raws("bad", "fine", answers={"bad": says("quota reached", isError=True), "fine": says("Error: is a word")})
    gate = sqlite_gates([connected(s=raw.entry(effect="read"))])
    with FakeProvider() as provider:
        provider.add(call("s__bad"), call("s__fine"), "Done.")
        done = Agent(provider.model(api), gate).run_sync("Go", user="u")
    assert [c.state for c in done.calls] == ["failed", "done"]
    assert len(raw.calls) == 2
    if api == "anthropic":
        told = provider.requests[1]["messages"][-1]["content"][0]
        assert told["is_error"] and "quota reached" in str(told["content"])
    else:
        assert re.search("Error.*quota reached", provider.requests[1]["input"][-1]["output"])


def test_results_in_every_shape(raws, connected, sqlite_gates, caplog):
    answers = {
        "good": {"result": {"content": [PICTURE], "structuredContent": {"count": 1}}},
        "wrong": says("", structuredContent={"count": "CANARY"}),
        "absent": says("1"),
        "garbled": {"result": {"content": "CANARY"}},
        "crashed": {"error": {"code": -32603, "message": "Internal error"}},
        "refused": {"error": {"code": -32602, "message": "Invalid params: No such order"}},
        "odd": says("a\x00b \udce9", structuredContent={"count": 1}),
    }
    raw = raws(spec("put", outputSchema=COUNT), spec("get", outputSchema=COUNT), answers=answers)
    gate = sqlite_gates([connected(s=raw.entry(tools={"get": {"effect": "read"}}))], OPEN)
    calls = {do: gate.call_sync("s__put", {"do": do}, user="u", conversation=do) for do in answers}
    assert [c.state for c in calls.values()] == ["done", *["unknown"] * 4, "failed", "done"]
    assert calls["good"].result == answers["good"]["result"]
    assert calls["good"].output == '[image: image/png]\n{"count":1}'
    assert "No such order" in calls["refused"].output
    assert calls["odd"].output == 'a\ufffdb \ufffd\n{"count":1}'
    assert "outputSchema" in run(gate, "s__get", do="wrong").output
    assert len(raw.calls) == len(answers) + 1
    assert "CANARY" not in caplog.text


@pytest.mark.parametrize("deed", ["die", "flood"])
def test_a_server_that_dies_or_floods_during_a_write(deed, raws, connected, sqlite_gates):
    raw = raws("put", "echo")
    gate = sqlite_gates([connected(s=raw.entry())], OPEN)
    lost = run(gate, "s__put", do=deed)
    assert lost.state == "unknown" and "timed out" not in lost.reason
    assert run(gate, "s__put", do=deed).state == "repeat"
    assert run(gate, "s__echo").state == "done"
    assert raw.calls == [("put", {"do": deed}), ("echo", {})]


def test_a_write_that_was_never_sent_is_not_unknown(raws, connected, sqlite_gates):
    raw = raws("die", "put", "echo")
    gate = sqlite_gates([connected(s=raw.entry())], OPEN)
    run(gate, "s__die")
    raw.lists("die", spec("put", "Something else."), "echo")
    changed = run(gate, "s__put")
    assert changed.state == "failed" and "changed" in changed.output
    gate.call_sync("s__die", {}, user="other")
    (raw.folder / "plan.json").unlink()
    assert run(gate, "s__echo").state == "failed"
    assert [name for name, _ in raw.calls] == ["die", "die"]


def test_a_hung_server_costs_only_its_own_calls_and_is_replaced(raws, connected, sqlite_gates):
    raw = raws("hang", "echo")
    hung = raw.entry(startTimeout=1.5, tools={"hang": {"timeout": 0.3}})
    servers = connected(s=hung, other=raws("echo").entry())
    gate = sqlite_gates([servers], OPEN)
    until(lambda: "s__hang" in gate.tools)
    assert run(gate, "s__hang").state == "unknown"
    assert run(gate, "other__echo").state == "done"
    until(lambda: run(gate, "s__echo").state == "done")
    assert raw.calls == [("hang", {}), ("echo", {})]


def test_a_server_that_is_down_joins_later(raws, connected, sqlite_gates, caplog, capfd):
    late = raws("put")
    (late.folder / "plan.json").unlink()
    complaint = "import os, sys; sys.exit('\\x1b[2J bad token ' + os.environ['PAT'])"
    servers = connected(
        late=late.entry(),
        absent={"command": "no-such-program-here"},
        loud={"command": sys.executable, "args": ["-Sc", complaint], "env": {"PAT": "CANARY-1"}},
        mute={"command": sys.executable, "args": ["-Sc", "import sys; sys.stdin.read()"], "startTimeout": 0.2},
    )
    assert "no-such-program-here was not found" in servers.unavailable["absent"]
    assert servers.unavailable["loud"].endswith("\\x1b[2J bad token ***")
    assert "did not answer" in servers.unavailable["mute"]
    assert "CANARY" not in caplog.text and "\x1b" not in capfd.readouterr().err
    with pytest.raises(ConfigError, match="no tool matches 'lat__put'"):
        sqlite_gates([servers], [allow("lat__put")])
    gate = sqlite_gates([servers], [allow("late__put"), deny("abs*")])
    late.lists("put")
    until(lambda: "late__put" in gate.tools)
    assert run(gate, "late__put").state == "done"


def test_noise_and_old_servers_do_no_harm(raws, connected, sqlite_gates, capfd):
    gate = sqlite_gates([connected(s=raws("chatter", brittle=True, version="2024-11-05").entry())], OPEN)
    assert run(gate, "s__chatter").state == "done"
    assert capfd.readouterr() == ("", "")


def test_the_tool_list_changes(raws, connected, sqlite_gates):
    raw = raws("a", "b", "notify")
    gate = sqlite_gates([connected(s=raw.entry(allow=["a", "b", "c", "notify"]))], [allow("s__notify")])
    with FakeProvider() as provider:
        provider.add(call("s__b"), call("s__a"), "Done.")
        agent = Agent(provider.model("chat"), gate)
        waiting = agent.run_sync("Go", user="u")
        raw.lists(spec("b", required=["n"]), "c", "d", "notify")
        run(gate, "s__notify")
        until(lambda: "s__c" in gate.tools)
        gate.approve_sync(waiting.waiting[0].id, by=APPROVER)
        done = agent.resume_sync(waiting.id)
    assert [(c.state, c.rule) for c in done.calls] == [("denied", "changed"), ("invalid", None)]
    assert "no tool named" in done.calls[1].output
    assert set(gate.tools) == {"s__c", "s__notify"}
    assert raw.calls == [("notify", {})]
    before, after = provider.requests[0]["messages"], provider.requests[-1]["messages"]
    assert after[: len(before)] == before


def test_a_child_gets_only_its_own_environment_and_ends_with_the_gate(raws, sqlite_gates, monkeypatch):
    monkeypatch.setenv("PRIVATE", "CANARY")
    monkeypatch.setenv("SHARED", "yes")
    entry = raws("about").entry(env={"A": "${SHARED}", "B": "${env:UNSET:-no}", "PORT": 80})
    gate = sqlite_gates([connect({"servers": {"s": entry}})], OPEN)
    about = json.loads(run(gate, "s__about").output)
    assert [about["env"].get(name) for name in ("A", "B", "PORT", "PRIVATE", "SHARED")] == [
        "yes",
        "no",
        "80",
        None,
        None,
    ]
    gate.close()
    assert not is_alive(about["pid"])


FORKING = """
import json, os
from callgate import Gate
from callgate.mcp import connect

servers = connect("mcp.json")

def server_pid(ledger):
    return json.loads(Gate([servers], ledger=ledger).call_sync("s__about", {}, user="u").output)["pid"]

if os.fork() == 0:
    print(server_pid("child.db"), flush=True)
else:
    os.wait()
    print(server_pid("parent.db"))
"""


def test_a_forked_worker_has_its_own_server_and_exit_stops_both(raws, tmp_path):
    write_config(tmp_path, s=raws("about").entry(effect="read"))
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", FORKING], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    pids = set(done.stdout.split())
    assert len(pids) == 2 and not any(map(is_alive, pids))
