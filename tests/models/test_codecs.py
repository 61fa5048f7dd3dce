import copy
import json
import random
import re

import pytest
from exchanges import APIS, answered, body_with, read, request, shared, sse
from sdk_types import anthropic, check_request, openai

from callgate.errors import ConfigError
from callgate.jsontext import dumps, storable
from callgate.models import CODECS, ModelError, Usage, api_of, wire_names
from callgate.testing import FakeProvider, ScriptedModel, call

CAPTURED = {"chat": "chat", "responses": "responses", "anthropic": "messages"}
THINKING = [
    {"type": "thinking", "thinking": "", "signature": "sig1"},
    {"type": "redacted_thinking", "data": "xyz"},
    {"type": "tool_use", "id": "toolu_1", "name": "stock", "input": {}},
]
REASONING = [
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "AAA"},
    {"type": "web_search_call", "id": "ws_1", "status": "completed"},
    {"type": "reasoning", "id": "rs_2", "summary": [], "encrypted_content": "BBB"},
    {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "stock", "arguments": "{}"},
]


def capture(api, name):
    return shared(f"captures/llama-server/{CAPTURED[api]}-{name}").read_bytes()


@pytest.mark.parametrize("api", APIS)
def test_real_replies_decode(api):
    for name in ("call.response.json", "call-stream.response.sse"):
        reply = read(api, capture(api, name))
        ((_, tool, arguments),) = reply.calls
        assert (reply.stop, tool, reply.model, reply.usage.output_tokens) == (
            "calls",
            "get_post",
            "smollm2",
            32,
        )
        assert arguments == ({"post_id": 7} if api == "anthropic" else '{"post_id": 7}')
        assert reply.usage.input_tokens == (578 if api == "responses" else 566)
    assert api_of(json.loads(capture(api, "call.response.json"))) == api
    assert read(api, capture(api, "truncated.response.json"), max_tokens=23).stop == "cut"
    answer = read(api, capture(api, "answer.response.json"))
    assert answer.stop == "calls" if api == "responses" else "Hello world" in answer.text


def test_a_real_error_decodes():
    with pytest.raises(ModelError, match="previous_response_id") as raised:
        read("responses", capture("responses", "error-400.response.json"))
    assert raised.value.kind == "rejected"


REFUSAL = {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
STOPS = [
    ("responses", {}, "calls"),
    *[("responses", {"status": each}, "cut") for each in ("failed", "cancelled", "queued", "in_progress", None)],
    *[
        ("responses", {"status": "incomplete", "incomplete_details": {"reason": reason}}, "cut")
        for reason in ("max_output_tokens", "max_messages", "steered", "reasoning_deadline_exceeded")
    ],
    ("responses", {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "refused"),
    ("responses", {"output": [{**REASONING[3], "status": "incomplete"}]}, "cut"),
    ("responses", {"output": [REFUSAL, REASONING[3]]}, "refused"),
    ("chat", {}, "calls"),
    ("chat", {"finish_reason": "stop"}, "calls"),
    *[("chat", {"finish_reason": each}, "cut") for each in ("length", "function_call", "new", None)],
    ("chat", {"finish_reason": "content_filter"}, "refused"),
    ("chat", {"message": {"refusal": "No."}}, "refused"),
    ("chat", {"usage": {"completion_tokens": 50}}, "cut"),
    ("chat", {"usage": {"completion_tokens": 49}}, "calls"),
    ("anthropic", {}, "calls"),
    *[("anthropic", {"stop_reason": each}, "end") for each in ("end_turn", "stop_sequence")],
    *[("anthropic", {"stop_reason": each}, "cut") for each in ("max_tokens", "compaction", "server_timeout", None)],
    ("anthropic", {"stop_reason": "model_context_window_exceeded"}, "overflow"),
    ("anthropic", {"stop_reason": "refusal"}, "refused"),
    ("anthropic", {"stop_reason": "schema_enforcement_failed"}, "discard"),
    ("anthropic", {"stop_reason": "pause_turn"}, "pause"),
]


@pytest.mark.parametrize(("api", "changes", "stop"), STOPS)
def test_only_a_whole_turn_may_run(api, changes, stop):
    assert CODECS[api].decode(body_with(api, **changes), max_tokens=50).stop == stop


@pytest.mark.parametrize("on_text", [None, len])
@pytest.mark.parametrize(
    ("api", "body", "turn"),
    [
        ("responses", body_with("responses", output=REASONING), REASONING),
        ("anthropic", body_with("anthropic", content=THINKING), [{"role": "assistant", "content": THINKING}]),
    ],
)
async def test_reasoning_goes_back_whole_and_in_order(api, body, turn, on_text):
    model = ScriptedModel(body, "Four.", api=api)
    reply = await model.request(request(api), on_text)
    await model.request(request(api, answered(api, reply)))
    assert model.requests[1]["input" if api == "responses" else "messages"][1:-1] == turn
    assert CODECS[api].depends_on_prefix(reply.items) == (api == "anthropic")


@pytest.mark.parametrize("on_text", [None, len])
async def test_vendors_fields_go_back(on_text):
    body = body_with("chat", message={"reasoning_content": "", "reasoning_details": [{"n": 1}, {"n": 2}]})
    message = body["choices"][0]["message"]
    message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "s"}}
    reply = await ScriptedModel(body).request(request("chat"), on_text)
    assert CODECS["chat"].history_items(reply, ["c1"]) == [message]


@pytest.mark.parametrize(
    ("api", "changes"),
    [
        ("responses", {"output": REASONING[:1]}),
        ("chat", {"message": {"tool_calls": [], "content": ""}}),
        ("anthropic", {"content": [{"type": "text", "text": "\n"}], "stop_reason": "end_turn"}),
        ("anthropic", {"content": THINKING[:1], "stop_reason": "max_tokens"}),
        ("anthropic", {"content": [{"type": "thinking", "thinking": "a"}, THINKING[2]], "stop_reason": None}),
    ],
)
def test_a_turn_that_cannot_go_back_has_no_items_and_no_calls(api, changes):
    reply = CODECS[api].decode(body_with(api, **changes))
    assert (reply.items, reply.calls) == ([], [])


@pytest.mark.parametrize("arguments", ["", "{", "null", "[]", '{"a": NaN}', '"{}"'])
def test_chat_arguments_that_are_no_object_go_back_empty(arguments):
    reply = CODECS["chat"].decode(body_with("chat", arguments))
    assert reply.calls[0].arguments == arguments
    assert CODECS["chat"].history_items(reply, ["x"])[0]["tool_calls"][0]["function"]["arguments"] == "{}"


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_arguments_sent_as_an_object_go_back_as_text(api):
    reply = CODECS[api].decode(body_with(api, {"item": "잉크"}))
    assert reply.calls[0].arguments == {"item": "잉크"}
    assert dumps('{"item":"잉크"}') in dumps(CODECS[api].history_items(reply, ["x"]))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("flawed", ['{"a":[{"n":1,"n":2}]}', '{"n":NaN}', '{"n":-Infinity}', "[]"])
def test_flaws_in_an_arguments_object_reach_the_gate(api, flawed):
    body = json.dumps(body_with(api, '"HERE"' if api == "anthropic" else "HERE")).replace('"HERE"', flawed)
    reply = read(api, body.encode())
    assert reply.calls[0].arguments == flawed
    if api == "anthropic":
        assert CODECS[api].history_items(reply, ["x"])[0]["content"][0]["input"] == {}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("bad", ["", None, 7, "x" * 500, "a\x00", "\ud800"])
def test_an_unusable_id_counts_as_missing_and_is_replaced(api, bad):
    reply = read(api, json.dumps(body_with(api)).replace('"c1"', json.dumps(bad)).encode())
    assert reply.calls[0].id == ""
    assert CODECS[api].history_items(reply, ["c1"]) == CODECS[api].decode(body_with(api)).items


def test_a_namespaced_call_is_not_ours():
    reply = CODECS["responses"].decode(body_with("responses", output=[{**REASONING[3], "namespace": "crm"}]))
    assert reply.calls[0].name == "crm.stock"
    assert CODECS["responses"].history_items(reply, ["c1"]) == [{**REASONING[3], "namespace": "crm"}]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("on_text", [None, len])
async def test_nul_and_lone_surrogates_go_back_verbatim(api, on_text):
    model = ScriptedModel(["a\x00b\udce9", call("stock")], "Done.", api=api)
    reply = await model.request(request(api), on_text)
    assert reply.text == "a\ufffdb\ufffd"
    await model.request(request(api, answered(api, reply)))
    assert r"a\u0000b\udce9" in json.dumps(model.requests[1])


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("unset", [True, False])
async def test_the_sdks_dumps_decode_and_go_back(api, unset):
    with FakeProvider(["Looking.", call("stock", item="ink")], "Four.", reasoning=True) as provider:
        first = json.loads(CODECS[api].body(b'"model":"m"', request(api)))
        if api == "anthropic":
            with anthropic.Anthropic(base_url=provider.url, api_key="k") as client:
                response = client.messages.create(**first, max_tokens=99)
        else:
            with openai.OpenAI(base_url=provider.url, api_key="k") as client:
                response = (client.responses if api == "responses" else client.chat.completions).create(**first)
        body = response.model_dump(exclude_unset=unset)
        reply = CODECS[api_of(body)].decode(body)
        assert (reply.stop, reply.text) == ("calls", "Looking.")
        assert (await provider.model(api).request(request(api, answered(api, reply)))).text == "Four."
        check_request(api, provider.requests[1])


def test_usage_means_the_same_in_each_format():
    cache, thought = {"cached_tokens": 60, "cache_write_tokens": 30}, {"reasoning_tokens": 5}
    usages = {
        "responses": {"input_tokens": 100, "input_tokens_details": cache, "output_tokens_details": thought},
        "chat": {"prompt_tokens": 100, "prompt_tokens_details": cache, "completion_tokens_details": thought},
        "anthropic": {
            "input_tokens": 10,
            "cache_read_input_tokens": 60,
            "cache_creation_input_tokens": 30,
            "output_tokens_details": {"thinking_tokens": 5},
        },
    }
    for api, usage in usages.items():
        body = body_with(api, usage={**usage, "output_tokens": 9, "completion_tokens": 9})
        assert CODECS[api].decode(body).usage == Usage(100, 9, 60, 30, 5)


@pytest.mark.parametrize("api", APIS)
def test_stored_items_read_as_text(api):
    codec = CODECS[api]
    items = codec.user("Hi") + answered(api, codec.decode(body_with(api, '{"a":1}'))) + codec.assistant("Four.")
    assert codec.text(items) == "Hi\n4\nFour."


def test_names_are_legal_distinct_and_independent_of_each_other():
    names = ["files.read", "files_read", "files/read", "x" * 69 + "a", "x" * 69 + "b", "3d", "검색", "a\n"]
    mapped = wire_names(names)
    assert len(set(mapped.values())) == len(names)
    assert all(re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_-]{0,63}", name) for name in mapped.values())
    assert mapped["files_read"] == "files_read"
    assert all(wire_names([name]) == {name: mapped[name]} for name in names)
    with pytest.raises(ConfigError, match=r"files\.read"):
        wire_names(["files.read", mapped["files.read"]])


@pytest.mark.parametrize("body", [{}, {"role": "assistant", "content": "Hi"}, [], None])
def test_something_else_is_no_response(body):
    with pytest.raises(ConfigError, match="not a model's response"):
        api_of(body)


def mutated(value, chance):
    """A copy with one part swapped for junk."""
    value = copy.deepcopy(value)
    places, containers = [], [value]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    container, key = chance.choice(places)
    junk = [None, True, -1, 1e300, "", "x\x00\ud800", [], [None], [{}], {}, {"type": []}]
    container[key] = chance.choice(junk)
    return value


@pytest.mark.parametrize("api", APIS)
def test_no_shape_of_json_raises_anything_but_a_model_error(api):
    chance, codec, decoded = random.Random(4), CODECS[api], 0
    lines = capture(api, "call-stream.response.sse").splitlines()
    events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
    rich = {"responses": {"output": [*REASONING, REFUSAL]}, "anthropic": {"content": THINKING}, "chat": {}}[api]
    bodies = [json.loads(capture(api, "answer.response.json")), body_with(api, **rich)]
    for _ in range(400):
        whole = mutated(mutated(chance.choice(bodies), chance), chance)
        for data in (json.dumps(whole).encode(), sse(*mutated(mutated(events, chance), chance))):
            try:
                reply = read(api, data)
            except ModelError:
                continue
            decoded += 1
            assert all(text == storable(text) for text in (reply.text, reply.id, reply.finish, reply.model))
            assert reply.items or not reply.calls
            items = answered(api, reply)
            assert isinstance(codec.text(items), str) and dumps(items).encode()
    assert decoded > 400


@pytest.mark.parametrize("data", [b"", b"<html>", b"[1]", b"null", b'{"a":' * 5000, b"{\xff}", b"data: \xff\n\n"])
def test_bytes_that_are_no_reply_are_a_model_error(data):
    with pytest.raises(ModelError):
        read("chat", data)
