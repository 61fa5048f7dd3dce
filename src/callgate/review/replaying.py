"""The recorded calls, decided again under another policy.

The audit log is played into a scratch ledger, at the recorded times. Where the gate decided, its own code
decides again; what people and tools did is taken from the record.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from callgate.blocking import run_blocking
from callgate.gate import Gate
from callgate.gate.decide import add_needs, decide
from callgate.gate.gate import runtime_of
from callgate.gate.gather import Proposal, gather
from callgate.gate.rounds import expire_overdue
from callgate.gate.states import MOVES, Cause, Door, State, cause_of
from callgate.gate.submit import propose
from callgate.gate.transitions import apply, move
from callgate.gate.validate import InvalidCall, validate
from callgate.gate.views import call_view
from callgate.jsontext import dumps
from callgate.ledger import ConversationKey, LedgerState, Needs
from callgate.ledger.audit import ChainKeys
from callgate.ledger.conversation import commit, load
from callgate.ledger.leases import Lease
from callgate.ledger.rows import CallRow, EventRow, RunRow
from callgate.ledger.scratch import Scratch, moves
from callgate.policy import Policy, PolicySource
from callgate.policy.verdict import read_asks
from callgate.review.explaining import DECISIONS, policy_for
from callgate.tools import Context
from callgate.user import User

_NOT_POLICY = (Cause.APPROVAL, Cause.CHANGED, Cause.HALTED, Cause.LOAD_USER)
"""No policy changes a move that has one of these causes."""
_NO_KEYS = ChainKeys("", {})


@dataclass(frozen=True, slots=True)
class Change:
    call_id: str
    run_id: str
    time: datetime
    user: str
    tenant: str | None
    tool: str
    arguments: Any
    """Masked."""
    was: str
    """`allow`, `ask`, `deny`, `repeat`, or `approved` for a call that ran after an approval."""
    now: str
    """`allow`, `ask`, `deny`, `repeat`, `expired`, or `approved` where the recorded approval would now do."""
    rule: str | None
    reason: str | None


class Replay:
    """Iterate over it for the calls whose decision would change. After that, the counts are complete."""

    def __init__(self, gate: Gate, policy: PolicySource = None) -> None:
        self._runtime = runtime_of(gate)
        self._policy, self._catalogue = policy_for(self._runtime, policy), self._runtime.catalogue.now()
        self.judged = 0
        self.unjudged: Counter[str] = Counter()
        """How many calls couldn't be judged, for each reason. They count against limits as they did."""

    def __iter__(self) -> Iterator[Change]:
        self.judged, self.unjudged = 0, Counter()
        with closing(Scratch()) as scratch:
            for event, recorded, run in moves(self._runtime.ledger):
                user = User(**json.loads(run.actor))
                proposal = (
                    run_blocking(self._gather(recorded, user)) if _is_decision(event) else "never reached the policy"
                )
                needs = Needs(runs={run.id}, calls={recorded.id}, business_keys={recorded.business_key or ""})
                if isinstance(proposal, Proposal):
                    needs.calls.add(recorded.repeats or recorded.id)
                    add_needs(needs, proposal, self._policy)
                tx = scratch.at(event.time)
                state = load(tx, ConversationKey.of_row(recorded), needs)
                change = self._play(_Move(state, self._policy, event, recorded), proposal, user)
                commit(tx, state, _NO_KEYS)
                tx.send()
                if change:
                    yield change

    async def _gather(self, recorded: CallRow, user: User) -> Proposal | str:
        """Return the call's proposal as the gate would make it today, or the reason why it can't be judged."""
        if recorded.given is None:
            return "purged"
        if recorded.tool not in self._catalogue.tools:
            return "tool gone"
        ctx = Context(user, recorded.conversation, recorded.run_id, recorded.id, recorded.id, self._runtime.deps)
        call = await validate(self._catalogue, recorded.tool, json.loads(recorded.given), ctx)
        return "arguments no longer valid" if isinstance(call, InvalidCall) else await gather(call, self._policy)

    def _play(self, played: "_Move", proposal: Proposal | str, user: User) -> Change | None:
        state, event, recorded = played.state, played.event, played.recorded
        expire_overdue(state)
        if (call := state.calls.get(recorded.id)) is None:
            return self._play_first(played, proposal, user)
        if call.state == State.EXPIRED and event.outcome == State.RUNNING and event.time == recorded.started_at:
            return played.change("approved", call)
        # The roles that `load_user` gave after the wait are not on record.
        are_roles_known = self._runtime.load_user is None or event.outcome == State.RUNNING
        if call.state == State.APPROVED and are_roles_known and isinstance(proposal, Proposal):
            return played.decide_again(call, proposal)
        played.follow(call)
        return None

    def _play_first(self, played: "_Move", proposal: Proposal | str, user: User) -> Change | None:
        state, recorded = played.state, played.recorded
        run = state.runs.get(recorded.run_id) or state.add_run(recorded.run_id, user, str(Door.CALL))
        run.calls = recorded.position
        if isinstance(proposal, str):
            self.unjudged[proposal] += 1
            played.follow(_unjudged_copy(state, run, recorded, self._policy))
            return None
        self.judged += 1
        call = propose(state, run, recorded.id, proposal.call, self._policy)
        call.untrusted = recorded.untrusted
        first = state.calls.get(recorded.repeats or "")
        if first and first.state == State.DONE and first.run_id != run.id and recorded.cause == Cause.REPEAT:
            # The log doesn't say that the first call's caller never got its answer, but this repeat shows it.
            first.unheard_until = math.nextafter(state.now, math.inf)
        return played.decide_again(call, proposal)


@dataclass(frozen=True, slots=True)
class _Move:
    """One recorded move of a call, on its way into the scratch ledger."""

    state: LedgerState
    policy: Policy
    event: EventRow
    recorded: CallRow
    """The call as it is in the real ledger now."""

    def decide_again(self, call: CallRow, proposal: Proposal) -> Change | None:
        """Decide again. After a different decision, bring the call to an end that later calls can be judged by."""
        outcome, was_approved = self.event.outcome, call.state == State.APPROVED
        self._decide(call, proposal)
        if call.state == outcome:
            return None
        was = "approved" if was_approved and outcome == State.RUNNING else DECISIONS.get(outcome, outcome)
        change = self.change(was, call)
        if call.state == State.WAITING and self.recorded.started_at:
            # It did run, so suppose that someone would have approved it.
            self._approve(call, None, None)
            self._decide(call, proposal)
        elif call.state == State.WAITING:
            move(self.state, call, State.SKIPPED, Cause.CANCELLED)
        if call.state == State.RUNNING and outcome != State.RUNNING:
            ended = self.recorded.state if self.recorded.state in MOVES[State.RUNNING] else State.DONE
            move(self.state, call, State(ended), Cause.TOOL)
        return change

    def follow(self, call: CallRow) -> None:
        """Make the recorded move, where the call can still make it."""
        event, recorded = self.event, self.recorded
        if event.outcome not in MOVES.get(call.state, ()):
            return
        if event.outcome == State.APPROVED:
            self._approve(
                call, event.approver, recorded.approver_roles if event.approver == recorded.approver else None
            )
            return
        if event.outcome == State.WAITING:
            call.expires_at = math.inf  # Its expiry, if it came, is on record.
        elif event.outcome == State.RUNNING and call.started_at is None:
            call.business_key = None if self.state.holders_of(recorded.business_key) else recorded.business_key
            call.started_at, call.lease_until = event.time, math.inf
        # Of the recorded causes, only these two bear on later decisions.
        cause = next((each for each in (Cause.BLOCKED, Cause.LATE_SUCCESS) if each == cause_of(event)), Cause.TOOL)
        move(self.state, call, State(event.outcome), cause)

    def change(self, was: str, call: CallRow) -> Change:
        is_approved = call.state == State.RUNNING and call.approver
        return Change(
            call_id=self.recorded.id,
            run_id=self.recorded.run_id,
            time=datetime.fromtimestamp(self.event.time, UTC),
            user=self.recorded.user_id,
            tenant=self.recorded.tenant or None,
            tool=self.recorded.tool,
            arguments=call_view(call).masked_arguments,
            was=was,
            now="approved" if is_approved else DECISIONS.get(call.state, call.state),
            rule=call.rule,
            reason=call.reason,
        )

    def _decide(self, call: CallRow, proposal: Proposal) -> None:
        endless = Lease.nobodys(ConversationKey.of_row(call), seconds=math.inf)
        apply(self.state, call, decide(call, proposal, self.state, self.policy), endless)

    def _approve(self, call: CallRow, approver: str | None, roles: str | None) -> None:
        """Approve as the recorded approver did; where there is none, as someone who may."""
        call.approver = approver or ("replay" if call.user_id != "replay" else "another")
        call.approver_roles = roles or dumps([role for ask in read_asks(call.asks) for role in ask.roles])
        move(self.state, call, State.APPROVED, Cause.ANSWER)


def _is_decision(event: EventRow) -> bool:
    return event.outcome in (*DECISIONS, State.REPEAT) and cause_of(event) not in _NOT_POLICY


def _unjudged_copy(state: LedgerState, run: RunRow, recorded: CallRow, policy: Policy) -> CallRow:
    """Propose a call with just what later calls are judged by."""
    call = CallRow(
        recorded.id, run.id, run.calls, run.steps, run.tenant, run.conversation, run.user_id, recorded.tool, state.now
    )
    call.effect, call.fingerprint = recorded.effect, recorded.fingerprint
    call.definition, call.plain_key, call.given = recorded.definition, recorded.plain_key, recorded.given
    call.arguments, call.amounts = recorded.arguments, recorded.amounts
    call.block_seconds = policy.settings.block_after_alert
    state.add_call(call)
    return call
