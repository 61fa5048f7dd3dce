"""What would become of one call. The gate's own `decide` says so, on the ledger as it is, and nothing is stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from callgate.blocking import run_blocking
from callgate.gate import Gate
from callgate.gate.decide import is_over_limit
from callgate.gate.gate import runtime_of
from callgate.gate.gather import Proposal
from callgate.gate.preview import Preview
from callgate.gate.runtime import Runtime
from callgate.gate.states import Door, State
from callgate.gate.submit import RequestedCall, Submission
from callgate.gate.transitions import apply, mark_untrusted
from callgate.gate.validate import InvalidCall, ValidCall
from callgate.gate.views import call_view
from callgate.ledger import ConversationKey, LedgerState
from callgate.ledger.conversation import load
from callgate.ledger.leases import Lease
from callgate.ledger.rows import CallRow, new_id
from callgate.policy import Ask, Policy, PolicySource
from callgate.policy.entries import spell_duration
from callgate.policy.expression import RuleInput, Undecided
from callgate.policy.verdict import read_asks
from callgate.review.advice import advise
from callgate.user import User

DECISIONS: dict[str, str] = {State.RUNNING: "allow", State.WAITING: "ask", State.DENIED: "deny"}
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
    advice: list[str]
    """What the developer can change, where one of callgate's own defaults stops the call."""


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
    """Say what `gate.call` would decide now. With `untrusted`, do so as if the model had read untrusted text."""
    runtime, acting = runtime_of(gate), User.of(user)
    rules, key = policy_for(runtime, policy), ConversationKey.of(acting, conversation)
    requested = RequestedCall(new_id("call"), tool, arguments)
    submission = Submission(user=acting, door=Door.CALL, run_id=new_id("run"), calls=[requested], has_lasting_ids=False)
    preview = run_blocking(Preview.of(runtime, key, submission, rules))
    state, proposal = (
        runtime.ledger.read_blocking(lambda tx: load(tx, key, preview.needs(), lock=False)),
        preview.proposal,
    )
    if untrusted:
        mark_untrusted(state, "an earlier result")
    call, decision, _ = preview.decide(state)
    limits = list(_limits(rules, call, proposal, state))
    apply(state, call, decision, Lease.nobodys(key))
    view = call_view(call)
    return Explanation(
        tool=call.tool,
        arguments=view.masked_arguments,
        decision=DECISIONS.get(call.state, call.state),
        rule=call.rule,
        reason=call.reason,
        stages=_all_stages(list(_stages(call, proposal))),
        rules=list(_rules(rules, proposal)),
        limits=limits,
        output=None if call.state == State.RUNNING else view.output,
        advice=list(advise(call, proposal, rules, runtime.catalogue.now().tools)),
    )


def policy_for(runtime: Runtime, source: PolicySource) -> Policy:
    """Return the gate's own policy, or another that is checked against its tools."""
    if source is None:
        return runtime.policy
    policy = Policy(source)
    policy.hold_to(runtime.catalogue.known)
    return policy


def _stages(call: CallRow, proposal: Proposal) -> Iterator[tuple[str, str]]:
    """Yield a verdict and its detail for each stage, as far as the call gets."""
    given, verdict = proposal.call, proposal.verdict
    if isinstance(given, InvalidCall):
        yield "invalid", given.reason
        return
    yield "valid", f"The arguments fit the schema of this {given.tool.effect} tool."
    if call.state == State.DENIED or verdict is None:
        yield "deny", f"{call.rule}: {call.reason}"
        return
    if call.state == State.WAITING:
        yield "ask", f"{call.rule}: {call.reason}"
        yield "waiting", " ".join(map(_needs, read_asks(call.asks)))
        return
    by_default = not verdict.matched and verdict.action == "allow"
    yield verdict.action, "No rule matched, and a read runs by default." if by_default else f"By {verdict.rule}."
    yield ("approved", f"{call.approver} approved {call.id}.") if call.approver else ("not needed", "")
    if call.state != State.RUNNING:
        yield call.state, call.reason or ""
        return
    yield "free", "It repeats no earlier call, and the tool's breaker lets it through."
    yield "would run", f"With a time-out of {given.tool.timeout:g} s."
    yield ("would check", "") if given.tool.verify else ("not set", "")


def _all_stages(reached: list[tuple[str, str]]) -> list[Line]:
    rest = [("not reached", "")] * (len(_STAGES) - len(reached))
    return [Line(name, *verdict) for name, verdict in zip(_STAGES, reached + rest, strict=True)]


def _needs(ask: Ask) -> str:
    who = f"someone with the role {' or '.join(ask.roles)}" if ask.roles else "any user"
    own = "the user who caused it included" if ask.self_approval else "but not the user who caused it"
    return f"{ask.rule} needs {who}, {own}, within {spell_duration(ask.expires)}."


def _rules(policy: Policy, proposal: Proposal) -> Iterator[Line]:
    if isinstance(call := proposal.call, ValidCall) and proposal.verdict:
        for rule in policy.rules_for(call.name):
            text = f"{rule.then} when {rule.when.text}" if rule.when else rule.then
            try:
                is_match = rule.matches(RuleInput(call.tool, call.values, call.ctx.user))
                yield Line(rule.name, "matched" if is_match else "not matched", text)
            except Undecided as error:
                yield Line(rule.name, "failed", f"{text} ({error}), so it denies")


def _limits(policy: Policy, call: CallRow, proposal: Proposal, state: LedgerState) -> Iterator[Line]:
    if proposal.verdict and proposal.verdict.action != "deny":
        for limit in policy.limits_for(call.tool):
            is_over = is_over_limit(limit, call, proposal, state)
            yield Line(limit.name, "exceeded" if is_over else "within", limit.describe())
