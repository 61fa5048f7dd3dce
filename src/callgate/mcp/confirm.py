"""What the person at the client is asked about a waiting call, and in whose name they answer."""

import json
from typing import NamedTuple

from callgate.gate import Call
from callgate.gate.binding import Change
from callgate.invisible import visible
from callgate.jsontext import dumps
from callgate.policy.asks import objection
from callgate.spelling import is_same_person
from callgate.user import APPROVER, User

AT_THE_CLIENT = " (MCP client)"
"""Follows the operator's name in the record of an answer that the client passed on."""
_AFTER_UNTRUSTED = "The model has read text that may hold orders from someone else. Check that you asked for this."
_HAS_CHANGED = "It has changed since it was last shown."
_LONGEST_QUESTION = 20_000


class Shown(NamedTuple):
    """What an answer is for."""

    call_id: str
    asked_at: float | None
    approver: str | None
    """The operator's name, or None where they answer as the call's own user."""

    def is_of(self, call: Call) -> bool:
        return (self.call_id, self.asked_at) == (call.id, call.asked_at and call.asked_at.timestamp())

    def answerer(self, user: User) -> User:
        return user if self.approver is None else User(self.approver, [APPROVER], user.tenant)


class Question(NamedTuple):
    text: str
    shown: Shown


def question_for(call: Call, user: User, operator: User | None) -> Question | None:
    """Return None where the call waits for other people, or is too long to show."""
    if call.state != "waiting":
        return None
    # A call that asks for both is meant for two people, so whoever confirms it doesn't also approve it.
    is_confirmation = any(ask.confirm for ask in call.asks)
    by = user if is_confirmation else operator and _as_approver(call, user, operator)
    if by is None or _has_approved(call, by):
        return None
    why = _why_to_confirm(call) if is_confirmation else _why_to_approve(call)
    arguments = json.dumps(call.masked_arguments, indent=2, ensure_ascii=False)
    text = visible("\n".join([f"Run {call.tool}?", *filter(None, [call.summary, *why]), "", arguments]), keep="\n")
    shown = Shown(call.id, call.asked_at.timestamp() if call.asked_at else None, None if is_confirmation else by.id)
    return Question(text, shown) if len(text) <= _LONGEST_QUESTION else None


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
