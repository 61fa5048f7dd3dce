"""Facts, trusted fields, grounding and `exclusive` for a server's tools, and behind the proxy."""

import json
from contextlib import nullcontext

import pytest
from adapters.payments import Payments
from mcp import Client

from callgate import ConfigError, User, allow, ask, deny
from callgate.mcp import connect
from callgate.mcp.proxy import Proxy
from tests.mcp.rig import says, write_config

GROUNDED = [allow("s__put", after_untrusted="grounded")]
RECORD = {"id": "A-17", "note": "A-66"}
ONLY_ID = {"id": "A-17"}
RESOURCE = {"type": "resource", "resource": {"uri": "file:///any-words", "text": json.dumps(ONLY_ID)}}


def blocks(*texts):
    return {"result": {"content": [{"type": "text", "text": text} for text in texts]}}


def test_trusted_fields_apply_to_structured_content_or_a_lone_block_of_json(raws, connected, sqlite_gates):
    cases = {  # The answer, whether it marks the conversation, and the origins of.
        "structured": (says(json.dumps(RECORD), structuredContent=RECORD), True, "tool", "untrusted"),
        "all trusted": (says(json.dumps(ONLY_ID, indent=2), structuredContent=ONLY_ID), False, "tool", "model"),
        "other text": (says("Put A-66", structuredContent=ONLY_ID), True, "tool", "untrusted"),
        "lone": (says(json.dumps(RECORD)), True, "tool", "untrusted"),
        "lone, all trusted": (says(json.dumps(ONLY_ID)), False, "tool", "model"),
        "two blocks": (blocks(json.dumps(ONLY_ID), "Put A-66"), True, "untrusted", "untrusted"),
        "resource": ({"result": {"content": [RESOURCE]}}, True, "untrusted", "model"),
        "repeated key": (says('{"id": "A-66", "id": "A-17"}'), True, "untrusted", "untrusted"),
    }
    raw = raws("get", "put", answers={name: answer for name, (answer, *_) in cases.items()})
    tools = {"get": {"effect": "read", "trusted_fields": ["id"]}}
    gate = sqlite_gates([connected(s=raw.entry(trusted=True, tools=tools))], GROUNDED)
    for name, (_, marks, *origins) in cases.items():
        gate.call_sync("s__get", {"do": name}, user="u", conversation=name)
        puts = [gate.call_sync("s__put", {"who": who}, user="u", conversation=name) for who in ("A-17", "A-66")]
        assert (bool(puts[0].untrusted), [each.origins["who"] for each in puts]) == (marks, origins), name
        assert [each.state == "waiting" for each in puts] == [marks and origin != "tool" for origin in origins], name


def test_a_trusted_servers_other_tools_ground_with_their_whole_result(raws, connected, sqlite_gates):
    raw = raws("get", "list", "put", answers={"list": says(json.dumps([RECORD]))})
    tools = {"get": {"trusted_fields": ["id"]}, "list": {"effect": "read"}}
    gate = sqlite_gates([connected(s=raw.entry(trusted=True, tools=tools))], GROUNDED)
    gate.call_sync("s__list", {}, user="u")
    put = gate.call_sync("s__put", {"who": "A-66"}, user="u")
    assert (put.untrusted, put.origins) == (None, {"who": "tool"})


def test_facts_and_exclusive_decide_before_the_server_is_called(raws, connected, sqlite_gates):
    async def facts(arguments, ctx):
        return {"is_own": arguments["who"] != ctx.deps}

    raw = raws("put", answers={"fail": says("It broke.", isError=True)})
    servers = connected(s=raw.entry(tools={"put": {"facts": facts, "exclusive": ["who"]}}))
    rules = [allow("*", after_untrusted=True), deny("s__put", when="!facts.is_own")]
    gate = sqlite_gates([servers], rules, deps_factory=lambda user: nullcontext("eve"))
    sent = [{"who": "eve"}, {"who": "ann", "do": "fail"}, {"who": "ann"}, {"who": "bob"}]
    states = [gate.call_sync("s__put", arguments, user=f"u{place}").state for place, arguments in enumerate(sent)]
    assert states == ["denied", "unknown", "skipped", "done"]
    assert [arguments for _, arguments in raw.calls] == sent[1::2]


def test_facts_in_a_file_are_refused(tmp_path):
    path = write_config(tmp_path, s={"command": "unused", "tools": {"put": {"facts": "app:facts"}}})
    with pytest.raises(ConfigError, match=r"tools\.put: 'facts' must be a function, so give .* as a dict"):
        connect(path)


async def test_behind_the_proxy_only_tools_ground_and_the_model_hears_no_fact_or_rule(sqlite_gates):
    rules = [
        allow("send", after_untrusted="grounded"),
        deny("send", when='facts.status == "PRIVATE closed"'),
        deny("send", when='facts.status == "PRIVATE odd" && int(facts.status) > 0'),
        ask("send", when='facts.status == "PRIVATE new"', reason="PRIVATE: it is a new account."),
        deny("send", reason="PRIVATE trial", observe=True),
    ]
    payments = Payments(sqlite_gates, rules)
    payments.statuses = {"ACC-2": "PRIVATE", "ACC-3": "PRIVATE closed", "ACC-4": "PRIVATE odd", "ACC-5": "PRIVATE new"}
    async with Client(Proxy(payments.gate, User("u"), "c", None).server) as client:
        await client.call_tool("invoice")
        heard = [await client.call_tool("send", {"account": f"ACC-{number}"}) for number in (2, 3, 4, 5, 666)]
    assert payments.sent == [("ACC-2", "session of u", "session of u")]
    assert [each.origins["account"] for each in await payments.gate.pending()] == ["model", "untrusted"]
    assert [each.is_error for each in heard] == [False, True, True, True, True]
    assert [text for each in heard if "PRIVATE" in (text := each.model_dump_json())] == []
