"""What would become of one call. The gate's own `decide` says so, on the ledger as it is, and nothing is stored."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from callgate.blocking import run_blocking
from callgate.durations import spell_duration
from callgate.errors import ConfigError
from callgate.gate import Gate, origins
from callgate.gate.binding import Change
from callgate.gate.decisions import Hold
from callgate.gate.gate import runtime_of
from callgate.gate.gather import Proposal
from callgate.gate.grounding import GROUNDED, Origin, values_in, weakest
from callgate.gate.limits import is_over
from callgate.gate.preview import Preview
from callgate.gate.runtime import Runtime
from callgate.gate.states import Door, State
from callgate.gate.submit import RequestedCall, Submission
from callgate.gate.transitions import apply, mark_untrusted
from callgate.gate.validate import InvalidCall, ValidCall
from callgate.gate.views import call_view
from callgate.jsontext import dumps, loads
from callgate.ledger import ConversationKey, LedgerState
from callgate.ledger.conversation import load
from callgate.ledger.leases import Lease
from callgate.ledger.rows import CallRow, new_id
from callgate.policy import Ask, Policy, PolicySource
from callgate.policy.asks import read_approvals, read_asks
from callgate.policy.expression import Undecided
from callgate.review.advice import advise
from callgate.review.provenance import provenance
from callgate.tools import Tool
from callgate.tools.arguments import printable
from callgate.tools.facts import facts_as_json
from callgate.tools.secrets import MASK
from callgate.user import User

DECISIONS: dict[str, str] = {State.RUNNING: "allow", State.WAITING: "ask", State.DENIED: "deny"}
"""A state as the decision that leads to it. Any other state is its own word."""
_STAGES = ("validate", "decide", "approve", "claim", "execute", "verify")
_OBSERVES = " (it only observes)"
_VALUES_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Line:
    """The verdict of one stage, rule or limit, or the origin of one argument."""

    name: str
    verdict: str
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Explanation:
    tool: str
    arguments: Any
    """Validated and masked."""
    decision: str
    """`allow`, `ask`, `deny`, `invalid`, `repeat` or `skipped`; or `approved` for an approved call that is held."""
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
    facts: dict[str, Any]
    """What the rules saw, without secrets."""
    origins: list[Line]
    """Each argument's weakest origin, and where its values of that origin were found."""
    summary: str | None
    """What an approver would read above the arguments."""
    changes: list[Change]
    """Why an approved call would ask again, or what an approver has changed in the call that would go on."""


def explain(
    gate: Gate,
    tool: str,
    arguments: str | dict[str, Any],
    *,
    user: User | str,
    conversation: str | None = None,
    untrusted: bool = False,
    policy: PolicySource = None,
    facts: Mapping[str, Any] | None = None,
    now: datetime | None = None,
) -> Explanation:
    """Say what `gate.call` would decide now. With `untrusted`, do so as if the model had read untrusted text.

    The rules see `facts` in place of those that the tool would fetch, and `now` in place of the present time.
    """
    if now is not None and not (isinstance(now, datetime) and now.tzinfo):
        raise ConfigError("now must be a time with its zone, such as 2026-03-01T09:00:00+09:00.")
    try:
        values = None if facts is None else facts_as_json(facts)
    except ValueError as error:
        raise ConfigError(f"These facts can't be used: {error}.") from None
    runtime, acting = runtime_of(gate), User.of(user)
    rules, key = policy_for(runtime, policy), ConversationKey.of(acting, conversation)
    requested = RequestedCall(new_id("call"), tool, arguments)
    submission = Submission(user=acting, door=Door.CALL, run_id=new_id("run"), calls=[requested], has_lasting_ids=False)
    while True:
        preview = run_blocking(Preview.of(runtime, key, submission, rules, values, now))
        state = runtime.ledger.read_blocking(partial(load, key=key, needs=preview.needs(), lock=False))
        if untrusted:
            mark_untrusted(state, "an earlier result")
        call, decision, _ = preview.decide(state)
        if not (call.state == State.APPROVED and preview.is_replaced_by(call)):
            break
        # An approver has changed this call, so the one in its place would go on.
        replacement = RequestedCall(call.id, call.tool, loads(call.given or "null"), stored=call)
        submission = submission._replace(run_id=call.run_id, calls=[replacement], has_lasting_ids=True)
    proposal = preview.proposal
    limits = list(_limits(call, proposal, state))
    apply(state, call, proposal, decision, Lease.nobodys(key))
    if isinstance(decision, Hold) and decision.cause:
        call.cause, call.rule, call.reason = decision.cause, str(decision.cause), decision.reason
    view, tools = call_view(call), runtime.catalogue.now().tools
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
        advice=list(advise(call, proposal, state, rules, tools)),
        facts=view.facts,
        origins=list(_origins(call, proposal, state, tools)),
        summary=view.summary,
        changes=view.changes,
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
        yield DECISIONS.get(call.state, call.state), f"{call.rule}: {call.reason}"
        return
    if call.state == State.WAITING:
        yield "ask", f"{call.rule}: {call.reason}"
        yield "waiting", " ".join(map(_needs, read_asks(call.asks)))
        return
    by_default = not verdict.matched and verdict.action == "allow"
    yield verdict.action, "No rule matched, and a read runs by default." if by_default else f"By {verdict.rule}."
    if call.approver:
        people = " and ".join(approval.by.id for approval in read_approvals(call.approvals)) or call.approver
        yield "approved", f"{people} approved {call.id}" + f", in place of {call.replaces}" * bool(call.replaces) + "."
    else:  # A repeat, or a call of a paused tool, ends before anybody is asked.
        yield "not reached" if verdict.asks else "not needed", ""
    if call.state != State.RUNNING:
        yield "held" if call.state == State.APPROVED else call.state, call.reason or ""
        return
    yield "free", "It repeats no earlier call, the tool is not paused, and its breaker lets it through."
    yield "would run", f"With a time-out of {given.tool.timeout:g} s."
    yield ("would check", "") if given.tool.verify else ("not set", "")


def _all_stages(reached: list[tuple[str, str]]) -> list[Line]:
    rest = [("not reached", "")] * (len(_STAGES) - len(reached))
    return [Line(name, *verdict) for name, verdict in zip(_STAGES, reached + rest, strict=True)]


def _needs(ask: Ask) -> str:
    if ask.confirm:
        return f"{ask.rule} needs the user's own confirmation, within {spell_duration(ask.expires)}."
    people = "someone" if ask.count == 1 else f"{ask.count} different people"
    who = f"{people} with the role {' or '.join(ask.roles)}" if ask.roles else people.replace("someone", "any user")
    own = "the user who caused it included" if ask.self_approval else "but not the user who caused it"
    return f"{ask.rule} needs {who}, {own}, within {spell_duration(ask.expires)}."


def _rules(policy: Policy, proposal: Proposal) -> Iterator[Line]:
    if proposal.given and proposal.verdict:
        for rule in policy.rules_for(proposal.call.name):
            text = f"{rule.then} when {rule.when.text}" if rule.when else rule.then
            if rule.is_grounded:
                text += ", and after untrusted text if all is grounded"
                text += f" but {', '.join(rule.ungrounded)}" * bool(rule.ungrounded)
            try:
                verdict = "matched" if rule.matches(proposal.given) else "not matched"
            except Undecided as error:
                verdict, text = "failed", f"{text} ({error}), so it denies"
            yield Line(rule.name, verdict, text + _OBSERVES * rule.observe)


def _limits(call: CallRow, proposal: Proposal, state: LedgerState) -> Iterator[Line]:
    if proposal.verdict and proposal.verdict.action != "deny":
        for limit in proposal.limits:
            verdict = "exceeded" if is_over(limit, call, proposal, state) else "within"
            yield Line(
                limit.name,
                verdict,
                limit.describe() + ", and then it asks" * (limit.over == "ask") + _OBSERVES * limit.observe,
            )


def _origins(call: CallRow, proposal: Proposal, state: LedgerState, tools: Mapping[str, Tool]) -> Iterator[Line]:
    if not isinstance(valid := proposal.call, ValidCall):
        return
    masked = loads(call.masked or call.arguments or "{}")
    for name, findings in origins.findings_for(valid, origins.sources_in(state)).items():
        origin, unmasked, sentences = weakest(findings), set(values_in({name: masked.get(name)})), []
        shown = [each for each in findings if each.origin == origin or each.origin not in GROUNDED]
        for finding in shown[:_VALUES_SHOWN]:
            value = printable(dumps(finding.value), 80) if finding.value in unmasked else MASK
            source = f" ({finding.result.call_id})" if finding.result else ""
            sentences.append(f"{value} {provenance(finding, name, tools).where}{source}.")
        if len(shown) > _VALUES_SHOWN:
            sentences.append(f"There are {len(shown) - _VALUES_SHOWN:,} more such values.")
        fixed = "The application binds it." if name in valid.tool.bind else "The schema fixes it."
        yield Line(name, str(origin), fixed if origin == Origin.SCHEMA else " ".join(sentences))
