"""A scripted server refuses a request in a known way, and the model sends one that it takes."""

import json
from itertools import pairwise

import pytest
from exchanges import APIS, STOCK, request
from hypothesis import given
from hypothesis import strategies as st

from callgate import Agent, Gate, ask, tool
from callgate.models import CODECS, ModelError, alternate_roles
from callgate.testing import ScriptedModel, call, http_error
from callgate.testing.history import functions

OTHER = STOCK._replace(name="other")
TOO_COMPLEX = http_error(400, "Schema is too complex for compilation.")


def strict_tools(body):
    return [each["name"] for each in functions(body) if each.get("strict")]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("on_text", [None, len])
async def test_a_refused_strict_schema_is_sent_again_without_strict_and_that_is_remembered(api, on_text):
    model = ScriptedModel(TOO_COMPLEX, "Hi", repeat=True, api=api)
    for tools in ([STOCK], [STOCK], [OTHER]):
        assert (await model.request(request(api, tools=tools), on_text)).text == "Hi"
    assert [strict_tools(body) for body in model.requests] == [["stock"], [], [], ["other"]]
    assert functions(model.requests[1])[0].get("strict") is (False if api == "responses" else None)


@pytest.mark.parametrize(("faulty", "left"), [(1, 11), (10, 0)])
async def test_tools_that_a_refusal_does_not_name_stay_strict_unless_many_are_faulty(faulty, left):
    tools = [STOCK._replace(name=f"t{number}") for number in range(12)]

    def serve(asked):
        bad = [name for name in strict_tools(asked.body) if int(name[1:]) < faulty]
        return http_error(400, f"Invalid schema for function '{bad[0]}': \\n is not allowed.") if bad else "Hi"

    model = ScriptedModel(serve, repeat=True, api="responses")
    assert (await model.request(request("responses", tools=tools))).text == "Hi"
    assert len(strict_tools(model.requests[-1])) == left


@pytest.mark.parametrize("api", ["responses", "anthropic"])
async def test_a_tool_that_was_added_among_the_messages_loses_strict_too(api):
    codec, model = CODECS[api], ScriptedModel(TOO_COMPLEX, "Hi", api=api)
    await model.request(request(api, codec.add_tools(codec.definitions([OTHER])))._replace(adds_tools=True))
    assert [strict_tools(body) for body in model.requests] == [["stock", "other"], []]


@pytest.mark.parametrize(
    "errors",
    [
        [TOO_COMPLEX, TOO_COMPLEX],
        [TOO_COMPLEX, http_error(401)],
        [http_error(400, "Invalid 'temperature'.")],
        [http_error(400, "Invalid schema for response_format 'answer'.")],
        [http_error(429, "Too many schemas were compiled.")],
        [http_error(500, "The schema service is down.")],
    ],
)
async def test_another_failure_leaves_strict_on(errors):
    model = ScriptedModel(*errors, "Hi")
    with pytest.raises(ModelError):
        await model.request(request("chat"))
    await model.request(request("chat"))
    assert (len(model.requests), strict_tools(model.requests[-1])) == (len(errors) + 1, ["stock"])


async def test_a_field_that_the_server_sent_and_refuses_is_left_out_from_then_on():
    turn = [{"role": "assistant", "content": "Hi", "novel": 1, "reasoning": "Hm."}, {"role": "user", "content": "So?"}]
    model = ScriptedModel(http_error(400, "'messages.2' : property 'novel' is unsupported"), "Yes.", repeat=True)
    for _ in range(2):
        await model.request(request("chat", turn))
    kept = {"role": "assistant", "content": "Hi", "reasoning": "Hm."}
    assert [body["messages"][2] for body in model.requests] == [turn[0], kept, kept]


def has_user_after_tool(messages):
    return ("tool", "user") in pairwise(each["role"] for each in messages)


def fails_to_alternate(messages):
    spoken = [each["role"] for each in messages if each["role"] in ("user", "assistant") and not each.get("tool_calls")]
    return any((role == "user") != (index % 2 == 0) for index, role in enumerate(spoken))


@pytest.mark.parametrize(
    ("is_faulty", "refusal"),
    [
        (has_user_after_tool, http_error(400, "Unexpected role 'user' after role 'tool'")),
        (fails_to_alternate, http_error(500, "After the optional system message, conversation roles must alternate.")),
    ],
)
async def test_a_user_may_write_while_a_call_waits_where_the_template_is_strict(is_faulty, refusal):
    @tool
    def refund(order: int) -> bool:
        """Refund an order."""
        return True

    def serve(asked):
        return refusal if is_faulty(asked.body["messages"]) else f"You said: {asked.message}"

    model, gate = (
        ScriptedModel(call("refund", order=7), serve, repeat=True),
        Gate([refund], [ask("refund")], "sqlite://"),
    )
    agent, here = Agent(model, gate, instructions="Be brief."), {"user": "u", "conversation": "c"}
    assert (await agent.run("Refund 7.", **here)).status == "waiting"
    assert [(await agent.run(text, **here)).text for text in ("Well?", "Hello?")] == [
        "You said: Well?",
        "You said: Hello?",
    ]
    gate.close()
    assert len(model.requests) == 4
    roles = [each["role"] for each in model.requests[-1]["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "assistant", "user", "assistant", "user"]


TURNS = [
    [{"role": "user", "content": "Hi"}],
    [{"role": "assistant", "content": "Hi"}],
    [{"role": "assistant", "tool_calls": [{"id": "a"}, {"id": "b"}]}, {"role": "tool"}, {"role": "tool"}],
]


@given(st.lists(st.sampled_from(TURNS), max_size=8))
def test_any_history_is_made_to_alternate_by_additions_alone(turns):
    messages = json.loads(json.dumps([message for turn in turns for message in turn]))
    ordered = alternate_roles(messages)
    assert not fails_to_alternate(ordered) and not has_user_after_tool(ordered)
    assert [each for each in ordered if any(each is own for own in messages)] == messages
    assert alternate_roles(ordered) == ordered
    assert all(alternate_roles(messages[:end]) == ordered[: len(alternate_roles(messages[:end]))] for end in range(9))
