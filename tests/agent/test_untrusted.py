"""Attachments and a provider's own tools mark the conversation. The models are scripted, or replay a recording."""

import copy
import gzip
import json
import re

import pytest
from exchanges import read
from hosted import ATTACHMENTS, HOSTED, TEXTS, hosted_reply
from servers import shared

from callgate import Agent, allow, ask, tool
from callgate.testing import ScriptedModel, call


@tool
def reserve(order: int) -> int:
    return order


@pytest.fixture
def gate(sqlite_gates):
    return sqlite_gates([reserve], [allow("*")])


def say(agent, message, streamed=False):
    options = {"user": "u", "conversation": "c"}
    return [*agent.stream_sync(message, **options)][-1] if streamed else agent.run_sync(message, **options)


@pytest.mark.parametrize(("api", "part"), ATTACHMENTS)
def test_an_attachment_makes_a_write_ask_and_text_does_not(gate, api, part):
    agent = Agent(ScriptedModel(call("reserve", order=1), "Done.", call("reserve", order=2), api=api), gate)
    assert say(agent, [TEXTS[api]]).status == "done"
    (waiting,) = say(agent, [TEXTS[api], part]).waiting
    assert (waiting.rule, waiting.untrusted) == ("untrusted", f"an attachment ({part['type']})")


@pytest.mark.parametrize("kind", HOSTED)
@pytest.mark.parametrize("how", ["same reply", "streamed", "earlier reply"])
def test_a_hosted_tool_makes_an_agents_write_ask(gate, kind, how):
    api, body = hosted_reply(kind, with_call=how != "earlier reply")
    agent = Agent(ScriptedModel(body, call("reserve", order=1), api=api), gate)
    run = say(agent, "Look it up", streamed=how == "streamed")
    if how == "earlier reply":
        run = say(agent, "Go on")
    assert [(each.state, each.rule) for each in run.calls] == [("waiting", "untrusted")]
    assert run.calls[0].untrusted.startswith("the provider's ")


@pytest.mark.parametrize("kind", HOSTED)
@pytest.mark.parametrize("with_call", [True, False])
def test_a_hosted_tool_makes_a_write_ask_in_an_own_loop(gate, kind, with_call):
    handled = gate.handle_sync(hosted_reply(kind, with_call)[1], user="u", conversation="c")
    (made,) = handled.calls or [gate.call_sync("reserve", {"order": 1}, user="u", conversation="c")]
    assert (made.state, made.rule) == ("waiting", "untrusted")


def test_a_search_that_the_request_asks_for_needs_no_sign_in_the_reply(gate):
    model = ScriptedModel(call("reserve", order=1), extra={"web_search_options": {}})
    assert say(Agent(model, gate), "Look it up").waiting[0].untrusted == "the provider's web_search_options"


@pytest.mark.parametrize(
    "extra", [{"disable_search": True}, {"search_parameters": {"mode": "off"}}, {"use_beam_search": True}]
)
def test_an_option_that_asks_for_no_search_marks_nothing(gate, extra):
    assert say(Agent(ScriptedModel(call("reserve", order=1), "Done.", extra=extra), gate), "Go").status == "done"


def test_fields_that_hold_nothing_from_outside_mark_nothing(gate):
    body = copy.deepcopy(hosted_reply("chat citations", with_call=True)[1]) | {"model": "nousresearch/hermes"}
    body["usage"] = {"server_tool_use": {"web_search_requests": 0}}
    body["choices"][0]["message"] |= {
        "annotations": [],
        "provider_specific_fields": {"refusal": None, "reasoning_content": "Hm."},
        "extra_content": {"google": {"thought_signature": "abc"}},
    }
    assert gate.handle_sync(body, user="u", conversation="c").calls[0].state == "done"


def test_recorded_replies_are_marked_when_the_provider_ran_a_tool_and_only_then():
    signs = re.compile(
        r'"type": ?"(server_tool_use|mcp_\w+|\w+_tool_result|(web|file|tool)_search_call|code_interpreter_call'
        r'|image_generation_call|\w+_citation|\w+_location)"|"executed_tools": ?\[|"server_tool_use_details": ?\{'
        r'|"annotations": ?\[\s*\{|-search-preview'
    )
    with gzip.open(shared("data/replies/replies.jsonl.gz"), "rt", encoding="utf-8") as lines:
        records = [record for record in map(json.loads, lines) if record["expect"].get("finish")]
    marked = {record["id"] for record in records if read(record["api"], record["body"].encode()).untrusted}
    assert marked and marked == {record["id"] for record in records if signs.search(record["body"])}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("marked", [False, True])
def test_an_agent_that_a_tool_starts_inherits_the_mark(gate, sqlite_gates, is_async, marked):
    inner, runs = Agent(ScriptedModel(call("reserve", order=1), "Done."), gate, name="inner"), []

    def plain() -> None:
        runs.append(inner.run_sync("Reserve order 1", user="u"))

    async def awaited() -> None:
        runs.append([event async for event in inner.stream("Reserve order 1", user="u")][-1])

    delegate = tool(effect="read", name="delegate")(awaited if is_async else plain)
    outer = Agent(ScriptedModel(call("delegate"), "Done."), sqlite_gates([delegate]))
    say(outer, [ATTACHMENTS[2][1] if marked else TEXTS["chat"]])
    assert [each.state for each in runs[0].calls] == ["waiting" if marked else "done"]


@pytest.mark.parametrize("marked", [False, True])
def test_a_waiting_run_and_the_text_of_its_stream_give_no_rule_away(sqlite_gates, marked):
    gate = sqlite_gates([reserve], [allow("*") if marked else ask("*", approvers="fraud", reason="Check for fraud.")])
    agent = Agent(ScriptedModel(["One moment.", call("reserve", order=1)]), gate)
    *events, run = agent.stream_sync([ATTACHMENTS[2][1] if marked else TEXTS["chat"]], user="u")
    assert (run.reason, run.text) == ("This is waiting for a person's approval.", "")
    assert "".join(event.text for event in events if event.type == "text") == "One moment."
    assert not re.search("fraud|untrusted", run.waiting[0].output)
