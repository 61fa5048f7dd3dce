"""What the rules say about one call."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from callgate.policy.asks import Ask
from callgate.policy.entries import Rule

Ruling = Literal["allow", "ask", "deny"]
"""A rule with `then = "confirm"` asks too."""


class Observation(NamedTuple):
    """What a rule or a limit with `observe` would have done to a call."""

    rule: str
    action: Ruling
    reason: str


class Verdict(NamedTuple):
    action: Ruling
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
