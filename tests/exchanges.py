"""Helpers for talking to a model below the level of the agent."""

import json
from pathlib import Path

import pytest

from callgate.jsontext import dumps
from callgate.models import CODECS
from callgate.models.reader import Reader
from callgate.models.wire import Definition, Request, WireResult

APIS = list(CODECS)
STOCK = Definition("stock", "Count an item.", {"type": "object", "properties": {"item": {"type": "string"}}})


def shared(path):
    found = Path(__file__).parents[2] / "shared" / path
    if not found.exists():
        pytest.skip(f"The public test data is not at {found}")
    return found


def request(api, *turns, tools=(STOCK,), instructions="Be brief.", tool_choice=None):
    """A request whose history is a user's "Hi", then `turns`."""
    codec = CODECS[api]
    history = [dumps(items).encode()[1:-1] for items in (codec.user("Hi"), *turns)]
    return Request(instructions, dumps(codec.definitions(tools)).encode(), history, tool_choice)


def answered(api, reply, text="4", error=False):
    """A reply as it goes back, and a result for each of its calls."""
    ids = [call.id or f"minted_{number}" for number, call in enumerate(reply.calls)]
    return CODECS[api].history_items(reply, ids) + CODECS[api].results([WireResult(id, text, error) for id in ids])


def read(api, *chunks, on_text=None, max_tokens=None):
    reader = Reader(api, on_text)
    for chunk in chunks:
        reader.feed(chunk)
    return CODECS[api].decode(reader.body(), max_tokens)


def sse(*events):
    return b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)


def body_with(api, arguments='{"item": "ink"}', **top):
    """A provider's whole response with one call."""
    if api == "responses":
        item = {"type": "function_call", "call_id": "c1", "name": "stock", "arguments": arguments}
        return {"id": "r1", "status": "completed", "output": [item], **top}
    if api == "anthropic":
        block = {"type": "tool_use", "id": "c1", "name": "stock", "input": json.loads(arguments)}
        return {"id": "r1", "content": [block], "stop_reason": "tool_use", **top}
    entry = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": arguments}}
    message = {"role": "assistant", "content": None, "tool_calls": [entry], **top.pop("message", {})}
    choice = {"message": message, "finish_reason": top.pop("finish_reason", "tool_calls")}
    return {"id": "r1", "choices": [choice], **top}
