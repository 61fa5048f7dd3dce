"""What the rules say about one call, and who may answer when they ask."""

from collections.abc import Sequence
from typing import NamedTuple

from callgate.policy.entries import Action, Rule
from callgate.user import User


class Ask(NamedTuple):
    """One reason to wait for a person. It is stored with the call, so answering needs no policy."""

    rule: str
    reason: str
    approvers: Sequence[str]
    """Any one of these roles will do. With none, any user."""
    self_approval: bool
    expires: float


class Verdict(NamedTuple):
    action: Action
    rule: str
    reason: str | None = None
    asks: tuple[Ask, ...] = ()
    matched: tuple[Rule, ...] = ()


def objection(asks: Sequence[Ask], approver: User, requester: str) -> str | None:
    """Why `approver` may not answer for a call of the user with id `requester`, if anything stands against it."""
    if approver.id == requester and not (asks and all(ask.self_approval for ask in asks)):
        return f"{approver.id!r} caused this call, so someone else must answer for it."
    for ask in asks:
        if ask.approvers and not set(ask.approvers) & set(approver.roles):
            roles = " or ".join(map(repr, ask.approvers))
            return f"This call needs someone with the role {roles} ({ask.rule}), which {approver.id!r} lacks."
    return None
