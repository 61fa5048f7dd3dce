"""Asking the person at the client about a waiting call, through elicitation."""

import json
import secrets
import time
from typing import Any, Generic, NamedTuple, TypeVar

from mcp import types

from callgate.gate import Call
from callgate.gate.binding import Change
from callgate.invisible import visible
from callgate.jsontext import dumps
from callgate.policy.asks import objection
from callgate.spelling import is_same_person
from callgate.user import User

T = TypeVar("T")
NO_FIELDS: dict[str, Any] = {"type": "object", "properties": {}}
AT_THE_CLIENT = " (MCP client)"
"""Follows the operator's name in the record of an answer that the client passed on."""
_KEY = "approval"
_AFTER_UNTRUSTED = "The model has read text that may hold orders from someone else. Check that you asked for this."
_HAS_CHANGED = "It has changed since it was last shown."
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


class Question(NamedTuple):
    """What the person at the client is asked, and in whose name they answer."""

    call: Call
    """The call as they are shown it."""
    text: str
    by: User
    is_confirmation: bool
    """Whether they answer as the call's own user. Otherwise they are the operator."""


def question_for(call: Call, user: User, operator: User, can_do: types.ClientCapabilities | None) -> Question | None:
    """Return None where the client has no form, the call waits for other people, or it is too long to show."""
    elicitation = can_do.elicitation if can_do else None
    if call.state != "waiting" or elicitation is None or (elicitation.form is None and elicitation.url is not None):
        return None
    # A call that asks for both is meant for two people, so whoever confirms it doesn't also approve it.
    is_confirmation = any(ask.confirm for ask in call.asks)
    by = user if is_confirmation else _as_approver(call, user, operator)
    if by is None or _has_approved(call, by):
        return None
    why = _why_to_confirm(call) if is_confirmation else _why_to_approve(call)
    arguments = json.dumps(call.masked_arguments, indent=2, ensure_ascii=False)
    text = visible("\n".join([f"Run {call.tool}?", *filter(None, [call.summary, *why]), "", arguments]), keep="\n")
    return Question(call, text, by, is_confirmation) if len(text) <= _LONGEST_QUESTION else None


def lacks_confirmation(call: Call) -> bool:
    return any(ask.confirm for ask in call.asks) and not _has_approved(call, User(call.user))


def _has_approved(call: Call, person: User) -> bool:
    return any(is_same_person(approval.by, person.id) for approval in call.approvals)


def _as_approver(call: Call, user: User, operator: User) -> User | None:
    """Return the operator as they answer for this call, or None if a rule wants someone else."""
    if any(ask.count > 1 for ask in call.asks):  # Under their plain name, so that they can't count twice.
        operator = User(operator.id.removesuffix(AT_THE_CLIENT), operator.roles, operator.tenant)
    names_roles = any(ask.approvers and ask.roles for ask in call.asks)
    return None if names_roles or objection(call.asks, operator, user) else operator


def _why_to_confirm(call: Call) -> list[str | None]:
    """Leave out the other asks' reasons and the facts, which are for approvers."""
    return [
        *(ask.reason for ask in call.asks if ask.confirm),
        _AFTER_UNTRUSTED if call.untrusted else None,
        _HAS_CHANGED if call.changes else None,
        *(_describe(change) for change in call.changes if change.name.startswith("args.")),
    ]


def _why_to_approve(call: Call) -> list[str | None]:
    count = max(ask.count for ask in call.asks)
    return [
        call.reason,
        f"It needs {count} different people, and {len(call.approvals)} approved so far." if count > 1 else None,
        *(_describe(change) for change in call.changes if change.name.startswith(("args.", "facts."))),
    ]


def _describe(change: Change) -> str:
    return f"{visible(change.name)} was {dumps(change.before)}, and is now {dumps(change.after)}."


class Questions:
    """In the current revision the client calls again with its answer. That counts only with our nonce, once."""

    def __init__(self) -> None:
        self._open = Tickets[tuple[str, Question]]()

    def put(self, question: Question, request: str) -> types.InputRequiredResult:
        nonce = secrets.token_urlsafe(24)
        self._open.keep(nonce, (request, question), _ANSWER_SECONDS)
        form = types.ElicitRequestFormParams(message=question.text, requested_schema=NO_FIELDS)
        return types.InputRequiredResult(input_requests={_KEY: types.ElicitRequest(params=form)}, request_state=nonce)

    def answer(self, params: types.CallToolRequestParams, request: str) -> tuple[Question, str] | None:
        """Return the question and the action, if this answers a question that was put for this very request."""
        asked = self._open.take(params.request_state or "")
        if asked is None or asked[0] != request:
            return None
        response = (params.input_responses or {}).get(_KEY)
        return asked[1], response.action if isinstance(response, types.ElicitResult) else "cancel"
