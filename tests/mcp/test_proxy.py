"""The proxy through the official client, in both eras of the protocol."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from mcp import Client, MCPError, types

from callgate import User, allow, ask, deny, limit
from callgate.mcp.proxy import Proxy
from tests.mcp.rig import PICTURE, eventually, proxy_client, says, spec, write_config

OPEN = [allow("*", after_untrusted=True)]
OPEN_FILE = '[[rule]]\ntools = "*"\nthen = "allow"\nafter_untrusted = true\n'


@pytest.fixture(params=["auto", "legacy"])
def mode(request):
    return request.param


class Person:
    """At the client's confirmation, with answers to give in turn."""

    def __init__(self, *actions):
        self.actions, self.asked = list(actions), []

    async def __call__(self, context, params):
        self.asked.append(params.message)
        return types.ElicitResult(action=self.actions.pop(0))


def client_of(gate, mode="auto", person=None, conversation="c", approver="ann"):
    return Client(Proxy(gate, User("u"), conversation, approver).server, mode=mode, elicitation_callback=person)


def text(result):
    return result.content[0].text


async def test_content_passes_and_refusals_are_errors(mode, raws, connected, sqlite_gates):
    link = {"type": "resource_link", "name": "a", "uri": "file:///a"}
    answers = {
        "rich": {"result": {"content": [PICTURE, link], "structuredContent": {"a": None}}},
        "long": {"result": {"content": [{"type": "text", "text": "x" * 900}, PICTURE], "structuredContent": {}}},
        "bad": says("quota reached", isError=True),
    }
    raw = raws(spec("get", title="Get"), "a.b", "hidden", answers=answers)
    gate = sqlite_gates([connected(s=raw.entry(effect="read", maxResult=200))], [deny("s__hidden")])
    async with client_of(gate, mode) as client:
        get, dotted = (await client.list_tools()).tools
        assert (get.name, get.title, get.annotations.read_only_hint) == ("s__get", "Get", True)
        assert not (await client.call_tool(dotted.name)).is_error
        rich = await client.call_tool("s__get", {"do": "rich"})
        assert [block.model_dump(by_alias=True, exclude_none=True) for block in rich.content] == [PICTURE, link]
        assert rich.structured_content == {"a": None}
        long = await client.call_tool("s__get", {"do": "long"})
        assert (len(text(long)), long.content[1].type, long.structured_content) == (200, "image", None)
        for name, arguments, words in [
            ("s__get", {"do": "bad"}, "quota reached"),
            ("s__get", {"n": "1"}, "invalid"),
            ("s__hidden", {}, "denied"),
        ]:
            refused = await client.call_tool(name, arguments)
            assert refused.is_error and words in text(refused)
        with pytest.raises(MCPError) as caught:
            await client.call_tool("s__nothing")
    assert caught.value.code == -32602
    assert [name for name, _ in raw.calls] == ["a.b", "get", "get", "get"]


async def test_confirmation_in_the_client(mode, raws, connected, sqlite_gates):
    raw, person = raws("put"), Person("cancel", "accept", "decline")
    gate = sqlite_gates([connected(s=raw.entry())])
    async with client_of(gate, mode, person) as client:
        assert "waiting" in text(await client.call_tool("s__put", {"who": "a\u202eb"}))
        (waiting,) = await gate.pending()
        assert not (await client.call_tool("s__put", {"who": "a\u202eb"})).is_error
        assert "rejected" in text(await client.call_tool("s__put", {"who": "a\u202eb"}))
    assert "s__put" in person.asked[0] and '"who": "a\\u202eb"' in person.asked[0]
    done = await gate.get_call(waiting.id)
    assert (done.state, done.approver, len(raw.calls)) == ("done", "ann", 1)


@pytest.mark.parametrize("why", ["approvers", "no form", "switched off", "too long"])
async def test_an_answer_from_elsewhere_runs_the_call_once(why, mode, raws, connected, sqlite_gates):
    raw, person = raws("put"), Person()
    gate = sqlite_gates([connected(s=raw.entry())], [ask("s__put", approvers=["lead"] if why == "approvers" else None)])
    arguments, lead = {"who": "x" * (30_000 if why == "too long" else 1)}, User("lee", roles=["lead", "approver"])
    options = {"person": None if why == "no form" else person, "approver": None if why == "switched off" else "ann"}
    async with client_of(gate, mode, **options) as client:
        first, second = [await client.call_tool("s__put", arguments) for _ in range(2)]
        (waiting,) = await gate.pending()
        assert first.is_error and waiting.id in text(first) and text(second) == text(first)
        await gate.approve(waiting.id, lead)
        both = await asyncio.gather(*(client.call_tool("s__put", arguments) for _ in range(2)))
        assert any(not result.is_error for result in both)
        await client.call_tool("s__put", arguments)
        await gate.reject((await gate.pending())[0].id, lead, "Once is enough.")
        assert "Once is enough." in text(await client.call_tool("s__put", arguments))
    assert (len(raw.calls), person.asked) == (1, [])


async def test_an_answer_counts_only_with_its_own_nonce_and_once(raws, connected, sqlite_gates):
    raw = raws("put")
    yes = {"approval": types.ElicitResult(action="accept")}
    async with client_of(sqlite_gates([connected(s=raw.entry())]), person=Person()) as client:

        async def send(n, state=None):
            return await client.session.call_tool(
                "s__put", {"n": n}, input_responses=yes, request_state=state, allow_input_required=True
            )

        unasked = await send(1)
        assert isinstance(unasked, types.InputRequiredResult)
        assert (await send(1, "invented")).is_error
        assert (await send(2, unasked.request_state)).is_error
        assert raw.calls == []
        nonce = (await send(1)).request_state
        assert not (await send(1, nonce)).is_error
        assert (await send(1, nonce)).is_error
    assert raw.calls == [("put", {"n": 1})]


async def test_a_conversation_outlasts_the_proxy(raws, connected, sqlite_gates):
    raw = raws("get", "put", "once")
    policy = [allow("s__put"), allow("s__once", after_untrusted=True), limit("s__once", max=1, per="conversation")]
    gate = sqlite_gates([connected(s=raw.entry(tools={"get": {"effect": "read"}}))], policy)
    async with client_of(gate) as client:
        await client.call_tool("s__once")
        assert "untrusted" in text(await client.call_tool("s__put"))
    async with client_of(gate, person=Person("accept")) as client:
        assert "Over the limit" in text(await client.call_tool("s__once"))
        assert not (await client.call_tool("s__put")).is_error
    assert await gate.pending() == []
    async with client_of(gate, conversation="new") as client:
        assert [(await client.call_tool(name)).is_error for name in ("s__put", "s__once")] == [False, False]


async def test_a_cancelled_write_ends_and_answers_the_retry(mode, raws, connected, sqlite_gates):
    raw = raws("hang", "echo")
    gate = sqlite_gates([connected(s=raw.entry())], OPEN)
    async with client_of(gate, mode) as client:
        impatient = asyncio.create_task(client.call_tool("s__hang"))
        await eventually(lambda: raw.calls)
        impatient.cancel()
        await asyncio.wait([impatient])
        await client.list_tools()  # The proxy has the cancel by now.
        raw.release()
        await client.call_tool("s__echo")
        retry = await client.call_tool("s__hang")
        assert not retry.is_error and text(retry) == "{}" and "earlier" in retry.content[-1].text
        assert (raw.calls.count(("hang", {})), raw.cancels, await gate.pending()) == (1, [], [])
        assert len((await client.call_tool("s__hang")).content) == 1
    assert raw.calls.count(("hang", {})) == 2


async def test_nobody_at_the_client_is_told_how_to_switch_a_guard_off(raws, connected, sqlite_gates):
    raw, person = raws("get", "put", "pay"), Person("cancel", "accept")
    policy = [allow("s__put"), ask("s__pay", approvers=["*"], reason="Check the payee.")]
    gate = sqlite_gates([connected(s=raw.entry(tools={"get": {"effect": "read"}}))], policy)
    async with client_of(gate, person=person) as client:
        await client.call_tool("s__get")
        heard = [text(await client.call_tool("s__put"))]
        assert not (await client.call_tool("s__pay")).is_error
    async with client_of(gate, approver=None) as client:
        heard.append(text(await client.call_tool("s__pay")))
    async with Client(Proxy(gate, User("another"), "c", None).server) as client:
        heard.append(text(await client.call_tool("s__put")))
    assert "Check the payee." in person.asked[1] and "payee" not in heard[1]
    assert heard[2].startswith("Error") and "belongs" not in heard[2]
    assert not re.search("after_untrusted|trusted ?=|callgate|`", " ".join(heard + person.asked))


async def test_the_proxy_holds_on_searches_and_starts_afresh(raws, tmp_path, sqlite_gates):
    raw, gate = raws("put"), sqlite_gates([])
    write_config(tmp_path, s=raw.entry())
    async with proxy_client(tmp_path, "--ledger", "ledger.db", "--hold", "60", "--max-tools", "0") as client:
        assert "s__put" in text(await client.call_tool("find_tools", {"query": "put"}))
        held = asyncio.create_task(client.call_tool("call_tool", {"name": "s__put"}))
        (waiting,) = await eventually(gate.pending_sync)
        await gate.approve(waiting.id, User("lee", ["approver"]))
        assert text(await held) == "{}"
        await client.get_prompt("start_afresh", {"chat_is_new": "Yes"})
    assert (await gate.call("other", {}, user="mcp-user", conversation="mcp:mcp-user")).untrusted is None


async def test_a_proxy_killed_during_a_write_does_not_repeat_it(raws, tmp_path, sqlite_gates):
    raw = raws("hang", "notify")
    write_config(tmp_path, s=raw.entry())
    (tmp_path / "policy.toml").write_text(OPEN_FILE)
    words = ("--config", "mcp.json", "--policy", "policy.toml", "--ledger", "ledger.db")
    heard = asyncio.Event()

    async def hear(message):
        if isinstance(message, types.ToolListChangedNotification):
            heard.set()

    async def change_is_told(client, change):
        raw.lists("hang", "notify", change)
        await client.call_tool("s__notify")

    async with proxy_client(tmp_path, *words, env={"CALLGATE_LEASE_SECONDS": "1"}, mode="2026-07-28") as client:
        async with client.listen(tools_list_changed=True) as events:
            await change_is_told(client, "new")
            await anext(events)
        assert "s__new" in [tool.name for tool in (await client.list_tools()).tools]
        writing = asyncio.create_task(client.call_tool("s__hang"))
        await eventually(lambda: ("hang", {}) in raw.calls)
        os.kill(int((tmp_path / "proxy.pid").read_text()), signal.SIGKILL)
        with pytest.raises(MCPError):
            await writing
    raw.release()
    async with proxy_client(tmp_path, *words, mode="legacy", message_handler=hear) as client:
        assert "did not run again" in text(await client.call_tool("s__hang"))
        (lost,) = await eventually(sqlite_gates([]).pending_sync)
        assert lost.state == "unknown"
        assert "unknown" in text(await client.call_tool("s__hang"))
        await client.list_tools()
        await change_is_told(client, "newer")
        await heard.wait()
    assert raw.calls.count(("hang", {})) == 1


APP = '''
import os
from callgate import Context, Gate, tool

print("importing")

@tool(effect="read")
def whoami(ctx: Context) -> dict:
    """Say who is asking."""
    print("calling")
    os.write(1, b"below Python\\n")
    return {"id": ctx.user.id, "email": ctx.user.email, "conversation": ctx.conversation}

gate = Gate([whoami])
'''


def test_an_app_is_served_with_nothing_but_protocol_on_stdout(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    hello = {"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    words = [
        sys.executable,
        "-c",
        "from callgate.cli import main; exit(main())",
        "mcp",
        "app.py",
        "--email",
        "a@b.test",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, cwd=tmp_path, text=True, **pipes) as proxy:

        def request(method, params):
            print(json.dumps({"jsonrpc": "2.0", "id": method, "method": method, "params": params}), file=proxy.stdin)
            proxy.stdin.flush()
            return json.loads(proxy.stdout.readline())["result"]

        request("initialize", hello)
        print('{"jsonrpc": "2.0", "method": "notifications/initialized"}', file=proxy.stdin)
        assert request("tools/list", {})["tools"][0]["name"] == "whoami"
        answer = json.loads(request("tools/call", {"name": "whoami"})["content"][0]["text"])
        rest, noise = proxy.communicate()
    assert answer == {"id": "mcp-user", "email": "a@b.test", "conversation": "mcp:mcp-user"}
    assert (proxy.returncode, rest) == (0, "")
    assert all(word in noise for word in ("importing", "calling", "below Python"))
