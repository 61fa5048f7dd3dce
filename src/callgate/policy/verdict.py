"""What the rules say about one call, and who may answer when they ask."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field
from typing import Annotated, NamedTuple

from pydantic import Field

from callgate.jsontext import dumps, loads
from callgate.policy.entries import Action, Rule
from callgate.user import User


@dataclass(frozen=True, slots=True)
class Ask:
    """One reason to wait for a person. It is stored with the call, so answering needs no policy."""

    rule: str
    reason: str
    approvers: list[str]
    """Any one of these roles will do. With none, any user will."""
    self_approval: bool
    expires: float
    identity: Annotated[str | None, Field(exclude=True)] = field(default=None, repr=False)
    """Tells its rule from the others even after the policy is reordered, which renames rules that have no name."""


class Verdict(NamedTuple):
    action: Action
    rule: str
    reason: str | None = None
    asks: tuple[Ask, ...] = ()
    matched: tuple[Rule, ...] = ()
    may_change: bool = False
    """Whether a denial comes from a Python function, which may read data that a write changes."""


def asking(asks: Sequence[Ask], matched: Iterable[Rule]) -> Verdict:
    """Return the verdict that waits for all of these asks."""
    rules, reasons = ", ".join(ask.rule for ask in asks), " ".join(ask.reason for ask in asks)
    return Verdict("ask", rules, reasons, tuple(asks), tuple(matched))


def objection(asks: Sequence[Ask], approver: User, requester: str) -> str | None:
    """Say why `approver` may not answer for a call of the user with the id `requester`, or return None."""
    if approver.id == requester and not (asks and all(ask.self_approval for ask in asks)):
        return f"{approver.id!r} caused this call, so someone else must answer for it."
    for ask in asks:
        if ask.approvers and not set(ask.approvers) & set(approver.roles):
            roles = " or ".join(map(repr, ask.approvers))
            return f"This call needs someone with the role {roles} ({ask.rule}), which {approver.id!r} lacks."
    return None


def approval_covers(asks: Sequence[Ask], shown: Sequence[Ask], approver: User, requester: str) -> bool:
    """Tell whether an approval meets these asks: its giver was shown each of them, and may answer each."""
    identities = {ask.identity for ask in shown if ask.identity}
    texts = {(ask.rule, ask.reason) for ask in shown if not ask.identity}
    were_shown = all(ask.identity in identities or (ask.rule, ask.reason) in texts for ask in asks)
    return were_shown and objection(asks, approver, requester) is None


def read_asks(stored: str | None) -> list[Ask]:
    return [Ask(*ask) for ask in loads(stored)] if stored else []


def write_asks(asks: Sequence[Ask]) -> str:
    return dumps([astuple(ask) for ask in asks])
