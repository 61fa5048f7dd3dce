import json
from contextlib import suppress

import pytest
from exchanges import APIS, STOCK, answered, body_with, request
from sdk_types import anthropic, check_request, openai

from callgate.models import CODECS, ModelError, wire_names
from callgate.models.wire import Request, WireResult
from callgate.testing import FakeProvider, ScriptedModel, call


@pytest.mark.parametrize("api", APIS)
async def test_a_function_is_told_what_was_asked(api):
    seen = []
    model = ScriptedModel(lambda asked: seen.append(asked) or ["Hm.", call("a.b"), call("x")], api=api, repeat=True)
    tools = [STOCK._replace(name=wire_names(["a.b"])["a.b"])]
    reply = await model.request(request(api, tools=tools))
    await model.request(request(api, answered(api, reply), CODECS[api].user("Well?"), tools=tools))
    assert [each.name for each in reply.calls] == [tools[0].name, "x"]
    assert [(each.turn, each.message, each.results) for each in seen] == [
        (0, "Hi", []),
        (1, "Well?", ["4", "4"]),
    ]
    assert (seen[1].tools, seen[1].body, model.name) == ([tools[0].name], model.requests[1], "scripted")


async def test_scripted_errors_and_running_out():
    model = ScriptedModel(ModelError("Stop.", "halt"))
    with pytest.raises(ModelError, match="Stop") as raised:
        await model.request(request("chat"))
    assert raised.value.kind == "halt"
    with pytest.raises(ModelError, match="ran out of replies after 1"):
        await model.request(request("chat"))


async def test_a_failed_assertion_in_a_script_reaches_the_test():
    with (
        pytest.raises(ZeroDivisionError),
        FakeProvider(lambda _: 1 / 0) as provider,
        pytest.raises(ModelError),
    ):
        await provider.model().request(request("chat"))


@pytest.mark.parametrize("api", APIS)
async def test_broken_histories_are_refused(api):
    codec = CODECS[api]
    turn, result = codec.decode(body_with(api)).items, codec.results([WireResult("c1", "4", False)])
    histories = [
        (turn, "No result"),
        (result, "answers no open call|very next"),
        (turn + codec.user("Well?") + result, "No result|very next"),
        (turn + result + result, "answers no open call|very next"),
        (turn + result + turn + result, "used twice"),
    ]
    if api == "chat":
        histories.append((codec.decode(body_with(api, "{")).items + result, "Failed to parse"))
        histories.append(([{"role": "assistant", "content": None}], "no content"))
    if api == "responses":
        histories.append(([{"type": "reasoning", "id": "rs_1", "summary": []}], "following item"))
    if api == "anthropic":
        histories.append((codec.assistant("Yes."), "end with a user"))
        histories.append(([{"role": "user", "content": ""}], "empty content"))
    with FakeProvider() as provider:
        for model in (provider.model(api), ScriptedModel(api=api)):
            for history, reason in histories:
                with pytest.raises(ModelError, match=f"HTTP 400.*({reason})"):
                    await model.request(request(api, history))
    assert len(provider.refused) == len(histories)


async def test_a_paused_turn_may_end_the_history():
    block = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    model = ScriptedModel({"content": [block], "stop_reason": "pause_turn"}, "Found.", api="anthropic")
    paused = await model.request(request("anthropic"))
    assert (await model.request(request("anthropic", answered("anthropic", paused)))).text == "Found."


CLOSED = {"type": "object", "additionalProperties": False}


@pytest.mark.parametrize(
    ("api", "name", "schema", "reason"),
    [
        ("responses", "a.b", CLOSED, "Invalid tool name"),
        ("responses", "f", {"type": "object"}, "additionalProperties"),
        ("responses", "f", {**CLOSED, "properties": {"n": {"type": "integer"}}}, "must be required"),
        ("anthropic", "f", {**CLOSED, "properties": {"n": {"type": "integer", "minimum": 1}}}, "minimum"),
        ("anthropic", "f", {**CLOSED, "properties": {"n": {"$ref": "#"}}}, "recursive"),
        ("anthropic", "f", {**CLOSED, "properties": {f"n{n}": {"type": "string"} for n in range(25)}}, "24"),
        ("anthropic", "f", {**CLOSED, "anyOf": [CLOSED]}, "top level"),
    ],
)
async def test_bad_tools_are_refused(api, name, schema, reason):
    tool = {"input_schema": schema} if api == "anthropic" else {"type": "function", "parameters": schema}
    tools = json.dumps([{"name": name, "strict": True, **tool}]).encode()
    model = ScriptedModel("Hi", api=api)
    with suppress(ModelError):  # A refused strict schema is sent again without `strict`, and may pass then.
        await model.request(Request(None, tools, request(api).history))
    assert reason in model.refused[0]


@pytest.mark.parametrize("api", APIS)
async def test_lost_or_altered_reasoning_is_stale(api):
    model = ScriptedModel(call("stock").with_id("c1"), api=api, reasoning=True)
    turn = answered(api, await model.request(request(api)))
    altered = json.dumps(turn).replace("Scripted reasoning", "Other").replace('_content": "', '_content": "x')
    asking = [
        request(api, answered(api, CODECS[api].decode(body_with(api)))),
        request(api, json.loads(altered)),
    ]
    if api == "anthropic":
        asking += [request(api, turn, instructions="New."), request(api, turn, tools=[])]
    for each in asking:
        with pytest.raises(ModelError) as raised:
            await model.request(each)
        assert raised.value.kind == "stale"


@pytest.mark.parametrize("api", APIS)
async def test_a_long_request_overflows(api):
    with FakeProvider("Hi", context=1000) as provider, pytest.raises(ModelError) as raised:
        await provider.model(api).request(request(api, instructions="x" * 1000))
    assert raised.value.kind == "overflow"


def test_the_sdks_own_stream_helpers_read_the_fake():
    hello = [{"role": "user", "content": "Hi"}]
    with FakeProvider(["Let me look.", call("stock", item="ink")], repeat=True, reasoning=True) as provider:
        with openai.OpenAI(base_url=provider.env["OPENAI_BASE_URL"], api_key="k") as client:
            with client.responses.stream(model="m", input="Hi") as stream:
                assert stream.get_final_response().output[2].arguments == '{"item": "ink"}'
            with client.chat.completions.stream(model="m", messages=hello) as stream:
                assert stream.get_final_completion().choices[0].message.tool_calls[0].function.name == "stock"
        client = anthropic.Anthropic(base_url=provider.url, api_key="k")
        with client, client.messages.stream(model="m", max_tokens=99, messages=hello) as stream:
            assert stream.get_final_message().content[2].input == {"item": "ink"}


@pytest.mark.parametrize(
    "fault",
    [{"unheard_of": 1}, {"store": "no"}, {"messages": [{"role": "tool", "content": "4"}]}, {"tools": [{}]}],
)
def test_the_type_checker_refuses_broken_bodies(fault):
    good = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    check_request("chat", good)
    with pytest.raises(AssertionError):
        check_request("chat", good | fault)
