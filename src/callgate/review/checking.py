"""Reviewing an application's tools and policy."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from callgate.agent import Agent
from callgate.gate import Gate
from callgate.gate.gate import runtime_of
from callgate.models.wire import Api
from callgate.policy import Policy
from callgate.policy.faults import KnownTools
from callgate.policy.policy import Mismatch
from callgate.review.contracts import review_tools
from callgate.review.findings import Finding, unsilenced
from callgate.review.rules import review_policy
from callgate.tools import Tool

_APIS: tuple[Api, ...] = ("responses", "anthropic")


class Subject(NamedTuple):
    known: KnownTools
    policy: Policy
    routed: bool = False

    @classmethod
    def of(cls, app: Agent | Gate | Mismatch) -> "Subject":
        if isinstance(app, Mismatch):
            return cls(app.known, app.policy)
        runtime = runtime_of(app.gate if isinstance(app, Agent) else app)
        routed = isinstance(app, Agent) and app.router is not None
        return cls(runtime.catalogue.known(), runtime.policy, routed)

    @property
    def tools(self) -> Mapping[str, Tool]:
        return self.known.tools


def check(app: Agent | Gate | Mismatch, *, ignore: Sequence[str] = ()) -> list[Finding]:
    """Return the findings, gravest first. `app` may be the error with which a gate refused its policy."""
    known, policy, routed = Subject.of(app)
    found = [*review_policy(policy, known), *review_tools(list(known.tools.values()), _APIS, routed)]
    return unsilenced(found, ignore)
