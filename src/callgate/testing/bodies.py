"""A scripted turn or error, as each provider would write it."""

import json
import time
from typing import Any
from uuid import uuid4

from callgate.models.wire import Api, Item
from callgate.testing.script import HttpError, ScriptedCall

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Verbatim:
    """Arguments for a format that has them as an object: their text goes on the wire as it stands."""

    def __init__(self, text: str) -> None:
        self.text = text


def encode(body: Any) -> bytes:
    spliced: dict[str, str] = {}

    def mark(arguments: Verbatim) -> str:
        try:
            json.loads(arguments.text or "{}")
        except (ValueError, RecursionError):
            return arguments.text  # only a stream can carry broken JSON; here it becomes a string
        token = uuid4().hex
        spliced[f'"{token}"'] = arguments.text or "{}"
        return token

    text = json.dumps(body, default=mark)
    for token, arguments in spliced.items():
        text = text.replace(token, arguments)
    return text.encode(errors="backslashreplace")  # which writes a lone surrogate as JSON does


def error_body(api: Api, error: HttpError) -> Item:
    if isinstance(error.message, dict):
        return error.message
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    if api != "anthropic":
        return {"error": {"message": error.message, "type": kind, "code": error.code, "param": None}}
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": kind, "message": error.message, **details}}


def turn_body(api: Api, request: Item, size: int, parts: list[str | ScriptedCall], cut: bool) -> Item:
    """Usage counts a token for each four bytes, and stays under the request's cap."""
    written = sum(len(part if isinstance(part, str) else part.arguments) for part in parts) // 4 + 1
    for key in ("max_tokens", "max_output_tokens", "max_completion_tokens"):
        if request.get(key):
            written = min(written, request[key] - 1)
    write = {"responses": _responses, "chat": _chat, "anthropic": _anthropic}[api]
    return {**write(parts, cut, size // 4, written), "model": request.get("model", "scripted")}


def _fresh(prefix: str) -> str:
    # Random, so that a script which starts again in a new process repeats no id.
    return f"{prefix}_{uuid4().hex[:24]}"


def _call_id(part: ScriptedCall, prefix: str) -> str:
    return _fresh(prefix) if part.id is None else part.id


def _responses(parts: list[str | ScriptedCall], cut: bool, read: int, written: int) -> Item:
    status = "incomplete" if cut else "completed"
    output: list[Item] = []
    for part in parts:
        if isinstance(part, str):
            content = [{"type": "output_text", "text": part, "annotations": []}]
            item: Item = {"type": "message", "id": _fresh("msg"), "role": "assistant", "content": content}
        else:
            item = {"type": "function_call", "id": _fresh("fc"), "call_id": _call_id(part, "call")}
            item.update(name=part.name, arguments=part.arguments)
        output.append({**item, "status": status})
    return {
        "id": _fresh("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        },
    }


def _chat(parts: list[str | ScriptedCall], cut: bool, read: int, written: int) -> Item:
    texts = [part for part in parts if isinstance(part, str)]
    calls = [
        {
            "id": _call_id(part, "call"),
            "type": "function",
            "function": {"name": part.name, "arguments": part.arguments},
        }
        for part in parts
        if not isinstance(part, str)
    ]
    message: Item = {"role": "assistant", "content": "".join(texts) if texts else None}
    if calls:
        message["tool_calls"] = calls
    finish = "tool_calls" if calls else "stop"
    return {
        "id": _fresh("chatcmpl"),
        "object": "chat.completion",
        "created": int(time.time()),
        "choices": [{"index": 0, "message": message, "finish_reason": "length" if cut else finish}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def _anthropic(parts: list[str | ScriptedCall], cut: bool, read: int, written: int) -> Item:
    content: list[Item] = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {
            "type": "tool_use",
            "id": _call_id(part, "toolu"),
            "name": part.name,
            "input": Verbatim(part.arguments),
        }
        for part in parts
    ]
    finish = "tool_use" if any("id" in block for block in content) else "end_turn"
    return {
        "id": _fresh("msg"),
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": "max_tokens" if cut else finish,
        "stop_sequence": None,
        "usage": {"input_tokens": read, "output_tokens": written},
    }
