import json
import random
from itertools import pairwise

import pytest
from exchanges import APIS, body_with, read, request, shared, sse

from callgate.models import ModelError
from callgate.testing import ScriptedModel, call
from callgate.testing.events import events

FINISH = {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}


def deltas(*entries):
    return [{"choices": [{"delta": {"tool_calls": [entry]}}]} for entry in entries]


def save(arguments, **entry):
    return {**entry, "function": {"name": "save", "arguments": arguments}}


def more(arguments, **entry):
    return {**entry, "function": {"arguments": arguments}}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_any_split_of_a_stream_gives_the_unstreamed_reply(api, line_end):
    chance = random.Random(7)
    body = body_with(api, '{"item": "잉크 🖋 \u2028 \\"blue\\""}')
    parsed = [json.loads(each.partition(b"data: ")[2]) for each in events(api, {}, body) if b"{" in each]
    made = "".join(f"data: {json.dumps(each, ensure_ascii=False)}\n\n" for each in parsed).encode()
    name = "messages" if api == "anthropic" else api
    real = shared(f"captures/llama-server/{name}-call-stream.response.sse").read_bytes()
    for stream, expected in ((made, read(api, json.dumps(body).encode())), (real, read(api, real))):
        data = b"\xef\xbb\xbf: hello\n\n".replace(b"\n", line_end) + stream.replace(b"\n", line_end)
        splits = [sorted(chance.sample(range(len(data)), chance.randint(1, 60))) for _ in range(30)]
        for cuts in [range(len(data)), *splits]:
            reply = read(api, *(data[start:end] for start, end in pairwise([0, *cuts, len(data)])))
            assert (reply.calls, reply.items, reply.stop) == (expected.calls, expected.items, "calls")


@pytest.mark.parametrize("api", APIS)
def test_a_stream_that_ends_early_gives_no_calls(api):
    data = b"".join(events(api, {}, body_with(api)))
    last_needed = data.rindex(b'"tool_calls"}') if api == "chat" else len(data) - 3
    for end in range(0, last_needed, 7):
        with pytest.raises(ModelError):
            read(api, data[:end])


@pytest.mark.parametrize(
    "entries",
    [
        [save('{"n":1}', index=0, id="a"), save('{"n":', index=0, id="b"), more("2}", index=0)],
        [save('{"n":1}', id="a"), save('{"n":', id="b"), more("2}")],
        [
            save('{"n":', index=0, id="a"),
            save('{"n":', index=1, id="b"),
            more("1}", index=0),
            more("2}", index=1),
        ],
        [save('{"n":1}', index=0, id="same"), save('{"n":2}', index=1, id="same")],
        [save('{"n":1}', index=0, id=""), save('{"n":2}', index=0, id="")],
        [save('{"n":', id="a"), save("1}", id="a"), save('{"n":', id="b"), more("2}", id="")],
    ],
    ids=["index 0", "no index", "interleaved", "one id", "no ids", "id and name on each piece"],
)
def test_streamed_calls_are_told_apart(entries):
    reply = read("chat", sse(*deltas(*entries), FINISH))
    assert [each[1:] for each in reply.calls] == [("save", '{"n":1}'), ("save", '{"n":2}')]


def test_a_signature_that_comes_alone_joins_the_last_call():
    reply = read("chat", sse(*deltas(save("{}", id="a"), {"extra_content": {"s": 1}}), FINISH))
    assert reply.items[0]["tool_calls"] == [{**save("{}", id="a"), "extra_content": {"s": 1}}]


def test_empty_chunks_overwrite_nothing():
    empty = [{"id": "", "choices": []}, {"id": "", "choices": [{"index": 0, "finish_reason": None}]}]
    reply = read("chat", sse(*empty, *deltas(save("{}", id="a")), {**FINISH, "id": "r1"}, *empty))
    assert (reply.id, reply.stop, reply.calls) == ("r1", "calls", [("a", "save", "{}")])


def test_a_surrogate_pair_split_between_events_is_one_character():
    halves = [{"choices": [{"delta": {"content": half}}]} for half in ("\ud83d", "\ude00")]
    assert read("chat", sse(*halves, FINISH)).text == "😀"


@pytest.mark.parametrize(
    ("api", "event", "kind"),
    [
        ("chat", {"error": {"code": 502, "message": "upstream"}}, "transient"),
        ("chat", {"choices": [{"error": {"code": 402, "message": "no credit"}}]}, "rejected"),
        ("responses", {"type": "error", "code": "server_error", "message": "oops"}, "transient"),
        ("responses", {"type": "error", "error": {"code": "misalignment_policy_violation"}}, "halt"),
        ("responses", {"type": "response.failed", "response": {"error": {"code": "slow_down"}}}, "transient"),
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error"}}, "transient"),
    ],
)
def test_errors_inside_a_stream_are_classified(api, event, kind):
    with pytest.raises(ModelError, match="answered with an error") as raised:
        read(api, *events(api, {}, body_with(api)), sse(event))
    assert raised.value.kind == kind


@pytest.mark.parametrize("text", ['{"item": "in', '{"n":1,"n":2}'])
async def test_streamed_anthropic_arguments_are_never_repaired(text):
    reply = await ScriptedModel(call("stock", text), api="anthropic").request(request("anthropic"), len)
    assert reply.calls[0].arguments == text
    assert reply.items[0]["content"][0]["input"] == {}


def test_items_missing_from_the_last_event_come_from_the_done_events():
    body = body_with("responses")
    last = {"type": "response.completed", "response": {**body, "output": []}}
    assert read("responses", *events("responses", {}, body)[:-1], sse(last)).items == body["output"]
