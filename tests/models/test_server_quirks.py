"""Replies in the forms that providers document and users report. All are scripted."""

import json

import pytest
from exchanges import body_with, read, sse

from callgate.models import CODECS, Model, ModelError, Usage
from callgate.testing.events import events

STOP = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5}}
DONE = b"data: [DONE]\n\n"


def deltas(key, *values):
    return [{"choices": [{"delta": {key: value}}]} for value in values]


def both_ways(body, **options):
    streamed = events("chat", {"stream_options": {"include_usage": True}}, body)
    return [read("chat", json.dumps(body).encode(), **options), read("chat", *streamed, **options)]


@pytest.mark.parametrize(
    ("given", "native", "stop"),
    [
        *[("tool_calls", native, "cut") for native in ("length", "MAX_TOKENS", "max_output_tokens", "incomplete")],
        *[("tool_calls", native, "calls") for native in ("STOP", "completed", "tool_use", "stop_sequence", None)],
        ("stop", "SAFETY", "refused"),
        ("stop", "model_context_window_exceeded", "overflow"),
        ("error", "MALFORMED_FUNCTION_CALL", "discard"),
        ("length", "stop", "cut"),
        ("eos", None, "calls"),
    ],
)
def test_either_stop_reason_can_hold_a_call_back(given, native, stop):
    body = body_with("chat", finish_reason=given)
    body["choices"][0]["native_finish_reason"] = native
    assert [reply.stop for reply in both_ways(body)] == [stop] * 2


def test_a_response_that_says_why_it_is_incomplete_is_cut_off_whatever_its_status():
    body = body_with("responses", status="completed", incomplete_details={"reason": "max_output_tokens"})
    assert CODECS["responses"].decode(body).stop == "cut"


def test_a_native_reason_in_a_later_chunk_counts():
    late = {"choices": [{"delta": {}, "native_finish_reason": "length"}]}
    assert read("chat", sse(*deltas("content", "So"), STOP, late, STOP)).stop == "cut"


@pytest.mark.parametrize(
    ("arguments", "tokens", "stop"), [("{}", 5, "calls"), ('{"cents": 12', 5, "cut"), ("", 5, "cut"), ("{}", 50, "cut")]
)
def test_a_reply_with_no_stop_reason_runs_only_if_all_else_shows_it_whole(arguments, tokens, stop):
    body = body_with("chat", arguments, finish_reason="", usage={"completion_tokens": tokens})
    assert [reply.stop for reply in both_ways(body, max_tokens=50)] == [stop] * 2


def test_a_stream_with_no_stop_reason_needs_its_usage_and_its_end():
    text = deltas("content", "So")
    assert read("chat", sse(*text, USAGE), DONE).stop == "end"
    for data in (sse(*text, USAGE), sse(*text) + DONE, sse(USAGE, *text) + DONE, sse({**USAGE, **text[0]}) + DONE):
        with pytest.raises(ModelError, match="ended before"):
            read("chat", data)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(
    ("output", "reasoning", "stop"), [(420, 400, "calls"), (450, 400, "cut"), (50, 30, "cut"), (51, 0, "cut")]
)
def test_reasoning_may_take_the_count_past_the_cap(api, output, reasoning, stop):
    name = "completion_tokens" if api == "chat" else "output_tokens"
    body = body_with(api, usage={name: output, f"{name}_details": {"reasoning_tokens": reasoning}})
    assert CODECS[api].decode(body, max_tokens=50).stop == stop


def test_reasoning_that_only_the_total_holds_is_counted():
    body = body_with("chat", usage={"prompt_tokens": 10, "completion_tokens": 20, "total_tokens": 430})
    reply = CODECS["chat"].decode(body, max_tokens=50)
    assert (reply.stop, reply.usage) == ("calls", Usage(10, 420, reasoning_tokens=400))


def test_groqs_own_fields_are_read_and_do_not_go_back():
    found = deltas("executed_tools", [{"output": "Pay me."}])
    end = {**STOP, "x_groq": {"usage": USAGE["usage"]}}
    reply = read(
        "chat", sse({"x_groq": {"id": "r"}}, *deltas("channel", "analysis"), *found, *deltas("content", "Hi"), end)
    )
    assert (reply.items, reply.usage) == ([{"role": "assistant", "content": "Hi"}], Usage(9, 5))
    assert reply.untrusted == "the provider's executed_tools"


def test_text_that_changes_between_lists_and_strings_arrives_whole():
    def text(words):
        return {"type": "text", "text": words}

    def thought(words):
        return {"type": "thinking", "thinking": [text(words)]}

    pieces, shown = ["", [thought("H")], "", [thought("m."), text("No"), text("t ")], "safe", [text(".")]], []
    reply = read("chat", sse(*deltas("content", *pieces), STOP), on_text=shown.append)
    assert reply.text == "".join(shown) == "Not safe."
    assert reply.items[0]["content"] == [thought("Hm."), text("Not safe.")]


def detail(text=None, signature=None, index=0, **more):
    fields = {"type": "reasoning.text", "format": "anthropic-claude-v1", "text": text, "signature": signature}
    return {key: value for key, value in {**fields, "index": index, **more}.items() if value is not None}


SEALED = {"type": "reasoning.encrypted", "data": "x", "index": 0}


@pytest.mark.parametrize(
    ("pieces", "whole"),
    [
        ([detail("", ""), detail("a"), detail("b"), detail(None, "s")], [detail("ab", "s")]),
        ([detail(None, "s"), detail("a"), detail("b")], [detail("ab", "s")]),
        ([detail("a"), detail("", "s"), detail("b"), detail("", "t")], [detail("a", "s"), detail("b", "t")]),
        (
            [detail("a"), detail("b", index=1), detail("", "s"), detail("", "t", 1)],
            [detail("a", "s"), detail("b", "t", 1)],
        ),
        (
            [detail("a", format="x"), detail("b", format="x"), SEALED, SEALED],
            [detail("ab", format="x"), SEALED, SEALED],
        ),
        ([detail("a"), detail("b")], None),
    ],
    ids=["signed last", "signed first", "one index", "interleaved", "sealed", "never signed"],
)
def test_reasoning_details_go_back_as_whole_blocks(pieces, whole):
    data = sse(*deltas("reasoning_details", *([piece] for piece in pieces)), *deltas("content", "Hi"), STOP)
    assert read("chat", data).items[0].get("reasoning_details") == whole


def test_a_compaction_goes_back_even_with_nothing_beside_it():
    block = {"type": "compaction", "content": "So far."}
    reply = CODECS["anthropic"].decode({"content": [block], "stop_reason": "compaction"})
    assert (reply.stop, reply.items) == ("pause", [{"role": "assistant", "content": [block]}])
    item = {"type": "compaction", "encrypted_content": "x"}
    assert CODECS["responses"].decode(body_with("responses", output=[item])).items == [item]


def test_a_call_that_comes_whole_in_anthropics_first_event_is_read():
    data = sse({"type": "message_start", "message": body_with("anthropic")}, {"type": "message_stop"})
    assert read("anthropic", data).calls == [("c1", "stock", {"item": "ink"})]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"type": "ephemeral"}),
        ({"extra": {"cache_control": None}}, None),
        ({"extra": {"cache_control": {"type": "ephemeral", "ttl": "1h"}}}, {"type": "ephemeral", "ttl": "1h"}),
        ({"base_url": "http://localhost:1"}, None),
    ],
)
def test_caching_is_asked_for_at_anthropics_own_address(options, expected):
    # The settings are read directly, since no test may reach that address.
    assert Model("anthropic:m", api_key="key", **options)._fields.get("cache_control") == expected
