"""What the rules say about one call, and who may answer when they ask."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field
from typing import Annotated, NamedTuple

from pydantic import Field

from callgate.jsontext import dumps, loads
from callgate.policy.entries import Action, Rule
from callgate.spelling import is_same_person
from callgate.user import APPROVER, User


@dataclass(frozen=True, slots=True)
class Ask:
    """One reason to wait for a person. It is stored with the call, so answering needs no policy."""

    rule: str
    reason: str
    approvers: list[str]
    """Any one of these roles will do. `*` stands for any other user, and an empty list for the role `approver`."""
    self_approval: bool
    expires: float
    identity: Annotated[str | None, Field(exclude=True)] = field(default=None, repr=False)
    """Tells its rule from the others even after the policy is reordered, which renames rules that have no name."""

    @property
    def roles(self) -> list[str]:
        """The roles of which an approver needs one. It is empty where any other user will do."""
        return [] if "*" in self.approvers else self.approvers or [APPROVER]


_NEVER_ASKED = Ask("default", "", [], False, 0)
_DEFAULT_ROLE = (
    f'That is the role where the policy names no approvers. Give it with User(..., roles=["{APPROVER}"]), '
    "or name your own roles in the policy's `approvers`."
)


class Observation(NamedTuple):
    """What a rule or a limit with `observe` would have done to a call."""

    rule: str
    action: Action
    reason: str


class Verdict(NamedTuple):
    action: Action
    rule: str
    reason: str | None = None
    asks: tuple[Ask, ...] = ()
    matched: tuple[Rule, ...] = ()
    may_change: bool = False
    """Whether a denial rests on facts or on a Python function, and so on data that a write may change."""
    observed: tuple[Observation, ...] = ()
    """What the rules that only observe would have done. They are not among `matched`."""

    @property
    def grounded_rules(self) -> list[Rule]:
        return [rule for rule in self.matched if rule.is_grounded]


def asking(asks: Sequence[Ask], matched: Iterable[Rule]) -> Verdict:
    """Return the verdict that waits for all of these asks."""
    rules, reasons = ", ".join(ask.rule for ask in asks), " ".join(ask.reason for ask in asks)
    return Verdict("ask", rules, reasons, tuple(asks), tuple(matched))


def objection(asks: Sequence[Ask], approver: User, requester: str, *, resolves: bool = False) -> str | None:
    """Say why `approver` may not answer for a call of the user with the id `requester`, or return None.

    With `resolves`, the answer is what became of an unknown call, which its user can't know without a role.
    """
    is_requester = is_same_person(approver.id, requester)
    if is_requester and not (asks and all(ask.self_approval for ask in asks)):
        return f"{approver.id!r} caused this call, so someone else must answer for it."
    for ask in asks or [_NEVER_ASKED]:
        if approver.id == requester and not ask.approvers and not resolves:
            continue  # The rule says `self_approval`, and names no role.
        if ask.roles and not set(ask.roles) & set(approver.roles):
            roles = " or ".join(map(repr, ask.roles))
            refusal = f"This call needs someone with the role {roles} ({ask.rule}), which {approver.id!r} lacks."
            return refusal if ask.approvers else f"{refusal} {_DEFAULT_ROLE}"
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
