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

from callgate.gate import Gate
from callgate.gate.admit import Admission, propose
from callgate.gate.clerk import Clerk
from callgate.gate.core import Place
from callgate.gate.gate import core_of
from callgate.gate.limits import Meter
from callgate.gate.screen import Valid, screen
from callgate.gate.states import MOVES
from callgate.gate.views import asks_of, call_view
from callgate.jsontext import dumps
from callgate.ledger import Book
from callgate.ledger.rows import CallRow, EventRow, RunRow
from callgate.ledger.scratch import Scratch, moves
from callgate.policy import PolicySource
from callgate.review.explaining import DECISIONS, policy_for, stand_in_lease
from callgate.tools import Context
from callgate.user import User

_NOT_POLICY = ("approval", "changed", "halted", "load_user")
"""Built-in rules whose verdict no policy changes."""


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
        self._core = core_of(gate)
        self._policy, self._catalogue = policy_for(self._core, policy), self._core.catalogue.now()
        self.judged = 0
        self.unjudged: Counter[str] = Counter()
        """How many calls couldn't be judged, for each reason. They count against limits as they did."""

    def __iter__(self) -> Iterator[Change]:
        self.judged, self.unjudged, meter = 0, Counter(), Meter()
        with closing(Scratch()) as scratch:
            for event, recorded, run in moves(self._core.ledger):
                place = Place.holding(recorded)
                with scratch.at(event.time) as tx:
                    clerk = Clerk(Book(tx, self._core.ledger.keys, *place), self._policy)
                    change = self._play(Admission(clerk, meter, stand_in_lease(place)), event, recorded, run)
                    clerk.book.close()
                if change:
                    yield change

    def _play(self, admission: Admission, event: EventRow, recorded: CallRow, run: RunRow) -> Change | None:
        clerk, user = admission.clerk, User(**json.loads(run.actor))
        call = clerk.book.find_call(recorded.id)
        if call is None:
            return self._first_decision(admission, event, recorded, user)
        clerk.lapse(call)
        if call.state == "expired" and event.outcome == "running" and event.time == recorded.started_at:
            return _change(event, recorded, "approved", call)
        if call.state == "approved" and _is_decision(event):
            # The roles that `load_user` gave after the wait are not on record.
            roles_known = self._core.load_user is None or event.outcome == "running"
            if roles_known and isinstance(valid := self._screen(recorded, user), Valid):
                return _decide(admission, event, recorded, call, valid)
        _follow(clerk, event, recorded, call)
        return None

    def _first_decision(self, admission: Admission, event: EventRow, recorded: CallRow, user: User) -> Change | None:
        clerk, book = admission.clerk, admission.clerk.book
        run = book.find_run(recorded.run_id) or book.add_run(recorded.run_id, user, "call")
        run.calls = recorded.position
        valid = self._screen(recorded, user) if _is_decision(event) else "never reached the policy"
        if isinstance(valid, str):
            self.unjudged[valid] += 1
            call = book.add_call(run, recorded.id, recorded.tool)
            call.effect, call.fingerprint = recorded.effect, recorded.fingerprint
            call.arguments, call.amounts = recorded.arguments, recorded.amounts
            _follow(clerk, event, recorded, call)
            return None
        self.judged += 1
        call = propose(clerk, run, recorded.id, valid)
        call.untrusted = recorded.untrusted
        return _decide(admission, event, recorded, call, valid)

    def _screen(self, recorded: CallRow, user: User) -> Valid | str:
        """The call as the gate would read it today, or why it can't be judged."""
        if recorded.given is None:
            return "purged"
        if recorded.tool not in self._catalogue.tools:
            return "tool gone"
        ctx = Context(user, recorded.conversation, recorded.run_id, recorded.id, recorded.id, self._core.deps)
        screened = screen(self._catalogue, self._policy, recorded.tool, json.loads(recorded.given), ctx)
        return screened if isinstance(screened, Valid) else "arguments no longer valid"


def _is_decision(event: EventRow) -> bool:
    return event.outcome in (*DECISIONS, "repeat") and event.rule not in _NOT_POLICY


def _decide(admission: Admission, event: EventRow, recorded: CallRow, call: CallRow, valid: Valid) -> Change | None:
    """Decide again. After a different decision, bring the call to an end that later calls can be judged by."""
    clerk, after_approval = admission.clerk, call.state == "approved"
    admission.decide(call, valid)
    if call.state == event.outcome:
        return None
    was = "approved" if after_approval and event.outcome == "running" else DECISIONS.get(event.outcome, event.outcome)
    change = _change(event, recorded, was, call)
    if call.state == "waiting" and recorded.started_at:
        # It did run, so suppose that someone would have approved it.
        _approve(clerk, call, None, None)
        admission.decide(call, valid)
    elif call.state == "waiting":
        clerk.move(call, "skipped")
    if call.state == "running" and event.outcome != "running":
        clerk.move(call, recorded.state if recorded.state in MOVES["running"] else "done")
    return change


def _follow(clerk: Clerk, event: EventRow, recorded: CallRow, call: CallRow) -> None:
    """Make the recorded move, where the call can still make it."""
    if event.outcome not in MOVES.get(call.state, ()):
        return
    if event.outcome == "approved":
        same = event.approver == recorded.approver
        _approve(clerk, call, event.approver, recorded.approver_roles if same else None)
        return
    if event.outcome == "waiting":
        call.expires_at = math.inf  # Its expiry, if it came, is on record.
    elif event.outcome == "running" and call.started_at is None:
        taken = recorded.business_key and clerk.book.holder_of(recorded.business_key)
        call.business_key = None if taken else recorded.business_key
        call.started_at, call.lease_until = event.time, math.inf
        clerk.book.user.started += 1
    clerk.move(call, event.outcome, rule="blocked" if event.rule == "blocked" else None)


def _approve(clerk: Clerk, call: CallRow, approver: str | None, roles: str | None) -> None:
    """By the recorded approver; where there is none, by someone who may."""
    call.approver = approver or ("replay" if call.user_id != "replay" else "another")
    call.approver_roles = roles or dumps([role for ask in asks_of(call) for role in ask.approvers])
    clerk.move(call, "approved")


def _change(event: EventRow, recorded: CallRow, was: str, call: CallRow) -> Change:
    approved = call.state == "running" and call.approver
    return Change(
        call_id=recorded.id,
        run_id=recorded.run_id,
        time=datetime.fromtimestamp(event.time, UTC),
        user=recorded.user_id,
        tenant=recorded.tenant or None,
        tool=recorded.tool,
        arguments=call_view(call).masked_arguments,
        was=was,
        now="approved" if approved else DECISIONS.get(call.state, call.state),
        rule=call.rule,
        reason=call.reason,
    )
