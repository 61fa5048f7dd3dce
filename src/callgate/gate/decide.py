"""The one decision: what should happen to a call now. The live gate, `explain` and `replay` all ask it.

Nothing here does I/O or changes anything. A new kind of rule is a check in `decide`. If it reads the ledger, name
that in `add_needs`; if it runs the application's code, do that in `gather`.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from callgate.gate import repeats
from callgate.gate.gather import Proposal
from callgate.gate.repeats import are_of_one_reply
from callgate.gate.states import OPEN, Cause, State, Status
from callgate.gate.validate import InvalidCall, ValidCall
from callgate.ledger import LedgerState, Needs
from callgate.ledger.rows import CallRow
from callgate.ledger.state import LimitKey
from callgate.policy import Ask, Limit, Policy, Verdict
from callgate.policy.expression import RuleInput, Undecided
from callgate.policy.policy import amount
from callgate.policy.verdict import approval_covers, asking, read_asks
from callgate.tools import Tool
from callgate.user import User

_MAX_ATTEMPTS = 3
_RETRY_SECONDS = 3600.0
"""The other side forgets an idempotency key sooner or later. After this long, a person decides."""


class Start(NamedTuple):
    """Claim the call and run it."""

    cause: Cause
    rule: str | None = None
    reason: str | None = None
    amounts: Mapping[str, str] | None = None
    resolvers: Sequence[Ask] = ()
    """Who may say what happened if a write that never asked turns unknown."""
    probe_until: float | None = None
    """Set where the call tests an open breaker, which holds other calls back until then."""


class Wait(NamedTuple):
    """Ask a person."""

    asks: Sequence[Ask]
    rule: str
    reason: str | None


class Refuse(NamedTuple):
    """End the call without running it: it is `invalid`, `denied` or `skipped`."""

    state: State
    cause: Cause
    reason: str | None
    rule: str | None = None


class Repeat(NamedTuple):
    """End the call without running it, because an earlier call is the same or has its business key."""

    first: CallRow | None
    """None where that call is another user's, of which nothing may be shown."""
    cause: Cause
    reason: str


class Hold(NamedTuple):
    """Leave the call as it is for now."""

    until: float | None = None
    """How long a write may stay queued behind one that waits."""


Decision = Start | Wait | Refuse | Repeat | Hold


class Ahead(NamedTuple):
    """What became of the writes before a call in its reply."""

    waiting: CallRow | None = None
    """The first that waits for a person, or is approved and has yet to run. No later write may start."""
    refused: CallRow | None = None
    """The first that needed an approval and won't run in this reply, or the call of another reply that it repeats."""

    def after(self, write: CallRow, state: LedgerState) -> "Ahead":
        """Return what is ahead of the call that follows this write."""
        if write.state in (State.WAITING, State.APPROVED):
            return self._replace(waiting=self.waiting or write)
        first = state.calls.get(write.repeats or "")
        if first and write.cause != Cause.APPROVAL and not are_of_one_reply(first, write):
            # A model that asks for both again gets no further than it did the first time.
            has_not_run = first.state == State.PROPOSED or _asked_and_has_not_run(first)
            return self._replace(refused=self.refused or first) if has_not_run else self
        if write.state not in OPEN and _asked_and_has_not_run(write):
            return self._replace(refused=self.refused or write)
        return self


FIRST = Ahead()
"""What is ahead of a reply's first write, and of any read: nothing."""


def _asked_and_has_not_run(call: CallRow) -> bool:
    return call.expires_at is not None and call.started_at is None  # Only asking gives a call an expiry.


def add_needs(needs: Needs, proposal: Proposal, policy: Policy) -> None:
    """Add all that `decide` will read from the ledger for this proposal."""
    call = proposal.call
    if isinstance(call, InvalidCall):
        return
    needs.breakers.add(call.name)
    for limit in policy.limits_for(call.name):
        needs.limits[_limit_key(limit, call.name, call.ctx.run_id)] = partial(_amount_of_old_call, limit, call.tool)
    if can_repeat(proposal):
        repeats.add_needs(needs, call)


def decide(call: CallRow, proposal: Proposal, state: LedgerState, policy: Policy, ahead: Ahead = FIRST) -> Decision:
    """Return what should happen to this call. `ahead` describes the writes before it in its reply."""
    if call.state in (State.RUNNING, State.UNKNOWN):
        return _retry(call, proposal, state)
    if call.state not in (State.PROPOSED, State.APPROVED):
        return Hold()
    if ended := _check_turn(call, proposal, ahead) or _check_validity(call, proposal) or _check_user(proposal, state):
        return ended
    valid, verdict = proposal.call, proposal.verdict
    assert isinstance(valid, ValidCall) and verdict

    if verdict.action == "deny":
        if ahead.waiting and verdict.may_change:  # The write before it may change what the condition reads.
            return Hold(ahead.waiting.expires_at)
        return Refuse(State.DENIED, Cause.RULE, verdict.reason, verdict.rule)
    if excess := _check_repeat(call, valid, proposal, state) or _check_limits(call, proposal, state, policy):
        return excess
    verdict = _with_own_asks(call, valid, verdict, state, policy)
    if verdict.asks and not _is_approved_for(call, verdict.asks):
        return Wait(verdict.asks, verdict.rule, verdict.reason)
    if ahead.waiting:
        return Hold(ahead.waiting.expires_at)
    return _start(call, valid, proposal, verdict, state, policy)


def can_repeat(proposal: Proposal) -> bool:
    """Tell whether an equal call matters to this one. It doesn't to a read that simply runs."""
    call, verdict = proposal.call, proposal.verdict
    if isinstance(call, InvalidCall):
        return False
    return call.can_do_harm or verdict is None or verdict.action != "allow"


def skip_after(earlier: CallRow) -> Refuse:
    """Return the refusal for a write that was queued behind one that needed approval and did not run."""
    reason = f"It was to run after {earlier.tool}, which has not run ({earlier.state})."
    return Refuse(State.SKIPPED, Cause.EARLIER_WRITE, reason)


def is_over_limit(limit: Limit, call: CallRow, proposal: Proposal, state: LedgerState) -> bool:
    used = state.used[_limit_key(limit, call.tool, call.run_id)]
    return used + (Decimal(proposal.amounts[limit.sum.text]) if limit.sum else 1) > limit.max


def _check_turn(call: CallRow, proposal: Proposal, ahead: Ahead) -> Refuse | None:
    """Skip a call whose moment has passed. One that a person has approved still runs."""
    if call.state == State.PROPOSED and proposal.is_past_deadline:
        return Refuse(State.SKIPPED, Cause.BUDGET, "The run's time ran out.")
    if call.state == State.PROPOSED and ahead.refused:
        return skip_after(ahead.refused)
    return None


def _check_validity(call: CallRow, proposal: Proposal) -> Refuse | Hold | None:
    given = proposal.call
    timed_out = given.timed_out if isinstance(given, InvalidCall) else proposal.verdict is None
    if timed_out and call.state == State.APPROVED:
        return Hold()  # A slow moment must not use up an approval.
    if isinstance(given, InvalidCall) and call.definition is None:
        return Refuse(State.INVALID, Cause.ARGUMENTS, given.reason)
    if timed_out:
        return Refuse(State.DENIED, Cause.RULE, "A check of this call did not return in time.", "timeout")
    if _has_changed(call, given):
        reason = "The tool's definition or a bound value has changed since the call was made."
        return Refuse(State.DENIED, Cause.CHANGED, reason)
    return None


def _check_user(proposal: Proposal, state: LedgerState) -> Refuse | None:
    if (state.user.blocked_until or 0) > state.now:
        return Refuse(State.DENIED, Cause.BLOCKED, "This user is blocked for a while, after many refused calls.")
    if state.conversation.halted:
        return Refuse(State.DENIED, Cause.HALTED, "The model's provider has stopped this conversation.")
    if proposal.deny_reason:
        return Refuse(State.DENIED, Cause.LOAD_USER, proposal.deny_reason)
    return None


def _check_repeat(call: CallRow, valid: ValidCall, proposal: Proposal, state: LedgerState) -> Repeat | Refuse | None:
    first = repeats.first_of(call, valid, state) if can_repeat(proposal) else None
    if first is None:
        return None
    taken = f"Its key ({', '.join(valid.tool.key)}) is taken"
    if first.user_id != call.user_id:
        repeat = Repeat(None, Cause.KEY, f"{taken}.")
    elif first.fingerprint is None:
        repeat = Repeat(first, Cause.KEY, f"{taken} by an earlier call, which is {first.state} and was purged.")
    elif not repeats.is_same(first, valid):
        repeat = Repeat(first, Cause.KEY, f"{taken} by an earlier call with other arguments, which is {first.state}.")
    elif call.state == State.APPROVED:
        repeat = Repeat(first, Cause.REPEAT, f"Another call ({first.id}) has done the same in the meantime.")
    else:
        repeat = Repeat(first, Cause.REPEAT, f"It repeats {first.id} ({first.state}).")
    return Refuse(State.DENIED, repeat.cause, repeat.reason) if call.state == State.APPROVED else repeat


def _check_limits(call: CallRow, proposal: Proposal, state: LedgerState, policy: Policy) -> Refuse | None:
    for limit in policy.limits_for(call.tool):
        if is_over_limit(limit, call, proposal, state):
            reason = f"Over the limit for {call.tool}: {limit.describe()}. {limit.reason or ''}"
            return Refuse(State.DENIED, Cause.LIMIT, reason.rstrip(), limit.name)
    return None


def _with_own_asks(call: CallRow, valid: ValidCall, verdict: Verdict, state: LedgerState, policy: Policy) -> Verdict:
    """Add the gate's own reasons to ask: untrusted text, and earlier calls that this one may repeat."""
    own = []
    if call.untrusted and valid.can_do_harm and verdict.action == "allow":
        if not any(rule.after_untrusted for rule in verdict.matched):
            reason = f"The model has read untrusted text from {call.untrusted}. Check that the user asked for this."
            own.append(policy.own_ask("untrusted", reason))
    own += [policy.own_ask(label, reason) for label, reason in repeats.doubts(call, valid, state)]
    return asking([*verdict.asks, *own], verdict.matched) if own else verdict


def _is_approved_for(call: CallRow, asks: Sequence[Ask]) -> bool:
    if call.state != State.APPROVED or call.approver is None:
        return False
    approver = User(call.approver, json.loads(call.approver_roles or "[]"))
    return approval_covers(asks, read_asks(call.asks), approver, call.user_id)


def _start(
    call: CallRow, valid: ValidCall, proposal: Proposal, verdict: Verdict, state: LedgerState, policy: Policy
) -> Start | Refuse:
    """Start the call, unless its tool's circuit breaker is open. After the cool-down, one call tests the tool."""
    breaker, probe_until = state.breakers.get(call.tool), None
    if breaker and breaker.open_until > state.now:
        reason = f"{call.tool} keeps failing, so its circuit breaker is open. Try again later."
        return Refuse(State.SKIPPED, Cause.BREAKER, reason)
    if breaker and breaker.open_until:
        probe_until = state.now + max(policy.settings.breaker_cooldown, valid.tool.timeout)
    needs_resolvers = call.effect == "write" and not call.asks and policy.settings.approvers
    resolvers = [policy.own_ask("approvers", "")] if needs_resolvers else []
    return Start(Cause.RULE, verdict.rule, None, proposal.amounts, resolvers, probe_until)


def _retry(call: CallRow, proposal: Proposal, state: LedgerState) -> Start | Hold:
    """Start again a read whose process has died, or an idempotent write that was cut short."""
    valid, verdict = proposal.call, proposal.verdict
    if not isinstance(valid, ValidCall) or _has_changed(call, valid):
        return Hold()
    if verdict is None or verdict.action == "deny" or proposal.deny_reason:
        return Hold()
    if call.attempts >= _MAX_ATTEMPTS or state.run(call.run_id).status == Status.STOPPED:
        return Hold()
    if call.effect == "read" and (call.lease_until or 0) < state.now:
        return Start(Cause.LEASE, call.rule, "Started again after its process stopped.")
    was_cut_short = call.state == State.UNKNOWN and call.cause in (Cause.LEASE, Cause.INTERRUPTED)
    if was_cut_short and valid.tool.idempotent and state.now - (call.started_at or 0) < _RETRY_SECONDS:
        return Start(Cause.IDEMPOTENT, None, "Tried again with the same idempotency key.")
    return Hold()


def _has_changed(call: CallRow, given: ValidCall | InvalidCall) -> bool:
    if isinstance(given, InvalidCall):
        return True
    return (call.definition, call.fingerprint) != (given.tool.digest, given.fingerprint)


def _amount_of_old_call(limit: Limit, tool: Tool, arguments: str, actor: str) -> Decimal:
    """Return what a call adds to a `sum` limit that was written after it ran."""
    assert limit.sum
    with suppress(Undecided):
        return amount(limit.sum, RuleInput(tool, json.loads(arguments), User(**json.loads(actor))))
    return Decimal(0)


def _limit_key(limit: Limit, tool: str, run_id: str) -> LimitKey:
    own_run, expression = run_id if limit.per == "run" else None, limit.sum.text if limit.sum else None
    return LimitKey(tool, limit.per, own_run, limit.window, expression)
