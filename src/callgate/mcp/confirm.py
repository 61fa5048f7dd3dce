"""Asking the person at the client about a waiting call, through elicitation."""

import json
import secrets
import time
from typing import Any, Generic, TypeVar

from mcp import types

from callgate.gate import Call
from callgate.invisible import visible

T = TypeVar("T")
NO_FIELDS: dict[str, Any] = {"type": "object", "properties": {}}
_KEY = "approval"
_LONGEST_QUESTION = 20_000
_ANSWER_SECONDS = 3600
_MOST_KEPT = 1000


class Tickets(Generic[T]):
    """Values that can each be taken once, for a while. The oldest go when there are too many."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[float, T]] = {}

    def keep(self, key: str, value: T, seconds: float) -> None:
        self._kept[key] = time.monotonic() + seconds, value
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]

    def take(self, key: str) -> T | None:
        until, value = self._kept.pop(key, (0.0, None))
        return value if time.monotonic() < until else None


def question_for(call: Call, capabilities: types.ClientCapabilities | None) -> str | None:
    """None where the client may not answer: it has no form, a rule names roles, or the call is too long to show."""
    elicitation = capabilities.elicitation if capabilities else None
    if elicitation is None or (elicitation.form is None and elicitation.url is not None):
        return None
    if call.state != "waiting" or any(ask.approvers and ask.roles for ask in call.asks):
        return None
    arguments = json.dumps(call.masked_arguments, indent=2, ensure_ascii=False)
    question = visible(f"Run {call.tool}?\n{call.reason}\n\n{arguments}", keep="\n")
    return question if len(question) <= _LONGEST_QUESTION else None


class Questions:
    """In the current revision the client calls again with its answer. That counts only with our nonce, once."""

    def __init__(self) -> None:
        self._open = Tickets[tuple[str, str]]()

    def put(self, question: str, request: str, call_id: str) -> types.InputRequiredResult:
        nonce = secrets.token_urlsafe(24)
        self._open.keep(nonce, (request, call_id), _ANSWER_SECONDS)
        form = types.ElicitRequestFormParams(message=question, requested_schema=NO_FIELDS)
        return types.InputRequiredResult(input_requests={_KEY: types.ElicitRequest(params=form)}, request_state=nonce)

    def answer(self, params: types.CallToolRequestParams, request: str) -> tuple[str, str] | None:
        """The call and the action, if this answers a question that was put for this very request."""
        asked = self._open.take(params.request_state or "")
        if asked is None or asked[0] != request:
            return None
        response = (params.input_responses or {}).get(_KEY)
        return asked[1], response.action if isinstance(response, types.ElicitResult) else "cancel"
