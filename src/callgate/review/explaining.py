"""What would become of one call. The gate's own code decides it, in a transaction that is then rolled back."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from callgate.gate import Gate
from callgate.gate.admit import Admission, approved_twin, propose
from callgate.gate.clerk import Clerk
from callgate.gate.core import Core, Place
from callgate.gate.gate import core_of
from callgate.gate.limits import Meter
from callgate.gate.screen import Screened, Valid, screen
from callgate.gate.views import asks_of, call_view
from callgate.ledger import Book, Transaction
from callgate.ledger.leases import Lease
from callgate.ledger.rows import CallRow, new_id
from callgate.ledger.scratch import rolled_back
from callgate.policy import Ask, Policy, PolicySource
from callgate.policy.entries import spell_duration
from callgate.policy.expression import Facts, Undecided
from callgate.policy.policy import matches
from callgate.tools import Context
from callgate.user import User

DECISIONS = {"running": "allow", "waiting": "ask", "denied": "deny"}
"""A state as the decision that leads to it. Any other state is its own word."""
_STAGES = ("validate", "decide", "approve", "claim", "execute", "verify")


@dataclass(frozen=True, slots=True)
class Line:
    """The verdict of one stage, rule or limit."""

    name: str
    verdict: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Explanation:
    tool: str
    arguments: Any
    """Validated and masked."""
    decision: str
    """`allow`, `ask`, `deny`, `invalid`, `repeat` or `skipped`."""
    rule: str | None
    reason: str | None
    stages: list[Line]
    rules: list[Line]
    """Each rule that covers the tool, matched or not."""
    limits: list[Line]
    output: str | None
    """What the model would be told, where the call wouldn't run."""


def explain(
    gate: Gate,
    tool: str,
    arguments: str | dict[str, Any],
    *,
    user: User | str,
    conversation: str | None = None,
    untrusted: bool = False,
    policy: PolicySource = None,
) -> Explanation:
    """What `gate.call` would decide now. With `untrusted`, as if the model had read untrusted text."""
    core, acting = core_of(gate), User.of(user)
    rules, place = policy_for(core, policy), Place.of(acting, conversation)
    run_id, call_id = new_id("run"), new_id("call")
    ctx = Context(acting, place.conversation, run_id, call_id, call_id, core.deps)
    screened = screen(core.catalogue.now(), rules, tool, arguments, ctx)

    def work(tx: Transaction) -> tuple[CallRow, list[Line]]:
        clerk = Clerk(Book(tx, core.ledger.keys, *place), rules)
        if untrusted:
            clerk.taint("an earlier result")
        call = approved_twin(clerk, screened)
        call = call or propose(clerk, clerk.book.add_run(run_id, acting, "call"), call_id, screened)
        limits = list(_limits(clerk, call, screened))
        Admission(clerk, Meter(), stand_in_lease(place)).decide(call, screened)
        return call, limits

    call, limits = rolled_back(core.ledger, work)
    view = call_view(call)
    return Explanation(
        tool=call.tool,
        arguments=view.masked_arguments,
        decision=DECISIONS.get(call.state, call.state),
        rule=call.rule,
        reason=call.reason,
        stages=_all_stages(list(_stages(call, screened))),
        rules=list(_rules(rules, screened)),
        limits=limits,
        output=None if call.state == "running" else view.output,
    )


def policy_for(core: Core, source: PolicySource) -> Policy:
    """The gate's own policy, or another that is checked against its tools."""
    if source is None:
        return core.policy
    policy = Policy(source)
    policy.check(core.catalogue.now().tools, core.catalogue.may_offer)
    return policy


def stand_in_lease(place: Place) -> Lease:
    """One that never lapses and that nobody renews."""
    return Lease("stand-in", math.inf, place.tenant, place.conversation, None)


def _stages(call: CallRow, screened: Screened) -> Iterator[tuple[str, str]]:
    """A verdict and its detail for each stage, as far as the call gets."""
    if not isinstance(screened, Valid):
        yield "invalid", screened.reason
        return
    yield "valid", f"The arguments fit the schema of this {screened.tool.effect} tool."
    if call.state == "denied":
        yield "deny", f"{call.rule}: {call.reason}"
        return
    if call.state == "waiting":
        yield "ask", f"{call.rule}: {call.reason}"
        yield "waiting", " ".join(map(_needs, asks_of(call)))
        return
    verdict = screened.verdict
    by_default = verdict.rule == "default" and verdict.action == "allow"
    yield verdict.action, "No rule matched, and a read runs by default." if by_default else f"By {verdict.rule}."
    yield ("approved", f"{call.approver} approved {call.id}.") if call.approver else ("not needed", "")
    if call.state != "running":
        yield call.state, call.reason or ""
        return
    yield "free", "It repeats no earlier call, and the tool's breaker lets it through."
    yield "would run", f"With a time-out of {screened.tool.timeout:g} s."
    yield ("would check", "") if screened.tool.verify else ("not set", "")


def _all_stages(reached: list[tuple[str, str]]) -> list[Line]:
    rest = [("not reached", "")] * (len(_STAGES) - len(reached))
    return [Line(name, *verdict) for name, verdict in zip(_STAGES, reached + rest, strict=True)]


def _needs(ask: Ask) -> str:
    who = f"someone with the role {' or '.join(ask.approvers)}" if ask.approvers else "any user"
    own = "the user who caused it included" if ask.self_approval else "but not the user who caused it"
    return f"{ask.rule} needs {who}, {own}, within {spell_duration(ask.expires)}."


def _rules(policy: Policy, screened: Screened) -> Iterator[Line]:
    if isinstance(screened, Valid):
        facts = Facts(screened.tool, screened.read.values, screened.ctx.user)
        for rule in policy.rules_for(screened.name):
            text = f"{rule.then} when {rule.when.text}" if rule.when else rule.then
            try:
                yield Line(rule.name, "matched" if matches(rule, facts) else "not matched", text)
            except Undecided as error:
                yield Line(rule.name, "failed", f"{text} ({error}), so it denies")


def _limits(clerk: Clerk, call: CallRow, screened: Screened) -> Iterator[Line]:
    if isinstance(screened, Valid) and screened.verdict.action != "deny":
        for limit in clerk.policy.limits_for(screened.name):
            over = Meter().exceeded(clerk.book, limit, call, screened)
            yield Line(limit.name, "exceeded" if over else "within", limit.describe())
