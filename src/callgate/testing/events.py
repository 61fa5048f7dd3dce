"""A whole response, as the server-sent events that each provider would stream."""

import json
from collections.abc import Iterator
from typing import Any

from callgate.models.wire import Api, Item
from callgate.testing.bodies import Verbatim, encode

ENDING = 2
"""Without this many of its last events, no stream is whole."""


def events(api: Api, request: Item, body: Item) -> list[bytes]:
    if body.get("error") and "output" not in body:
        return [_named({"type": "error", **body}) if api != "chat" else b"data: %b\n\n" % encode(body)]
    if api == "responses":
        return [_named({**event, "sequence_number": number}) for number, event in enumerate(_responses(body))]
    if api == "anthropic":
        return [_named(event) for event in _anthropic(body)]
    top = {key: value for key, value in body.items() if key not in ("choices", "usage")}
    top["object"] = "chat.completion.chunk"
    chunks = [b"data: %b\n\n" % encode({**top, "choices": [choice]}) for choice in _chat(body["choices"][0])]
    if (request.get("stream_options") or {}).get("include_usage"):
        chunks[-1] += b"data: %b\n\n" % encode({**top, "choices": [], "usage": body.get("usage")})
    return [*chunks, b"data: [DONE]\n\n"]


def _named(event: Item) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


def _pieces(text: str) -> list[str]:
    size = max(8, len(text) // 50)
    return [text[start : start + size] for start in range(0, len(text), size)]


def _responses(body: Item) -> Iterator[Item]:
    yield {
        "type": "response.created",
        "response": {**body, "status": "in_progress", "output": [], "usage": None},
    }
    for index, item in enumerate(body["output"]):
        place = {"output_index": index, "item_id": item.get("id")}
        empty: Item = {"content": [], "arguments": "", "encrypted_content": "", "status": "in_progress"}
        added = {key: empty.get(key, value) for key, value in item.items()}
        yield {"type": "response.output_item.added", "output_index": index, "item": added}
        if item.get("type") == "message":
            for number, part in enumerate(item["content"]):
                yield from _responses_part({**place, "content_index": number}, part)
        elif isinstance(arguments := item.get("arguments"), str):
            for piece in _pieces(arguments):
                yield {"type": "response.function_call_arguments.delta", **place, "delta": piece}
            yield {"type": "response.function_call_arguments.done", **place, "arguments": arguments}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    status = body.get("status") if body.get("status") in ("incomplete", "failed") else "completed"
    yield {"type": f"response.{status}", "response": body}


def _responses_part(place: Item, part: Item) -> Iterator[Item]:
    key = "refusal" if part["type"] == "refusal" else "text"
    yield {"type": "response.content_part.added", **place, "part": {**part, key: ""}}
    for piece in _pieces(part[key]):
        yield {"type": f"response.{part['type']}.delta", **place, "delta": piece, "logprobs": []}
    yield {"type": f"response.{part['type']}.done", **place, key: part[key], "logprobs": []}
    yield {"type": "response.content_part.done", **place, "part": part}


def _chat(choice: Item) -> Iterator[Item]:
    for delta in _chat_deltas(choice["message"]):
        yield {"index": 0, "delta": delta, "finish_reason": None}
    others = {key: value for key, value in choice.items() if key not in ("message", "finish_reason")}
    yield {**others, "index": 0, "delta": {}, "finish_reason": choice.get("finish_reason")}


def _chat_deltas(message: Item) -> Iterator[Item]:
    texts = {key: message[key] for key in ("reasoning_content", "content") if isinstance(message.get(key), str)}
    yield {key: "" if key in texts else value for key, value in message.items() if key != "tool_calls"}
    for key, text in texts.items():
        for piece in _pieces(text):
            yield {key: piece}
    for index, entry in enumerate(message.get("tool_calls") or []):
        arguments = entry["function"].get("arguments")
        if not isinstance(arguments, str):
            yield {"tool_calls": [{"index": index, **entry}]}
            continue
        yield {"tool_calls": [{"index": index, **entry, "function": {**entry["function"], "arguments": ""}}]}
        for piece in _pieces(arguments):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def _anthropic(body: Item) -> Iterator[Item]:
    usage = body.get("usage") or {}
    start: Item = {**body, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 0}}
    yield {"type": "message_start", "message": start}
    yield {"type": "ping"}
    for index, block in enumerate(body["content"]):
        empty: Item = {"text": "", "thinking": "", "signature": "", "input": {}}
        opened = {key: empty.get(key, value) for key, value in block.items()}
        yield {"type": "content_block_start", "index": index, "content_block": opened}
        for delta in _anthropic_deltas(block):
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": body.get("stop_reason"), "stop_sequence": body.get("stop_sequence")}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": usage.get("output_tokens", 0)}}
    yield {"type": "message_stop"}


def _anthropic_deltas(block: Item) -> Iterator[Item]:
    for key in ("text", "thinking"):
        for piece in _pieces(block.get(key, "")):
            yield {"type": f"{key}_delta", key: piece}
    if "signature" in block:
        yield {"type": "signature_delta", "signature": block["signature"]}
    if "input" in block:
        given: Any = block["input"]
        for piece in _pieces(given.text if isinstance(given, Verbatim) else json.dumps(given)):
            yield {"type": "input_json_delta", "partial_json": piece}
