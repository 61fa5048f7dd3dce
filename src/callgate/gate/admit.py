"""Deciding one call inside a transaction, where repeats, limits and approvals can't change under it."""

import json
from typing import NamedTuple

from callgate.gate.clerk import Clerk
from callgate.gate.limits import Meter
from callgate.gate.outputs import repeat_of
from callgate.gate.screen import Refused, Screened, Valid
from callgate.jsontext import dumps
from callgate.ledger import breakers
from callgate.ledger.leases import Lease
from callgate.ledger.rows import CallRow, RunRow
from callgate.policy import Verdict
from callgate.policy.verdict import objection
from callgate.user import User

_MAX_CLAIMS = 3
_RETRY_WITHIN = 3600.0
"""The other side forgets an idempotency key sooner or later; after this long, a person decides."""


def propose(clerk: Clerk, run: RunRow, call_id: str, screened: Screened) -> CallRow:
    call = clerk.book.add_call(run, call_id, screened.name)
    call.untrusted = clerk.book.conversation.untrusted
    call.given, call.arguments, call.masked = screened.given, screened.arguments, screened.masked
    if isinstance(screened, Valid):
        call.effect, call.definition = screened.tool.effect, screened.tool.digest
        call.fingerprint, call.business_key = screened.fingerprint, screened.business_key
    return call


def approved_twin(clerk: Clerk, screened: Screened) -> CallRow | None:
    """The approved call that this one asks for again, for a caller that has no run to resume."""
    if isinstance(screened, Valid) and _may_have_twin(screened):
        for other in _open_calls(clerk, screened.name):
            if other.state == "approved" and other.fingerprint == screened.fingerprint:
                return other
    return None


class Admission(NamedTuple):
    clerk: Clerk
    meter: Meter
    lease: Lease

    def decide(self, call: CallRow, screened: Screened, *, held: bool = False) -> bool:
        """Move a proposed or approved call as far as it can go; whether it is now ours to run.

        A call that is `held` behind an earlier write is judged, but not started.
        """
        if isinstance(screened, Refused) and call.definition is None:
            self.clerk.move(call, "invalid", screened.reason)
            return False
        if isinstance(screened, Refused) or _changed(call, screened):
            reason = "The tool's definition or a bound value has changed since the call was made."
            self.clerk.move(call, "denied", reason, rule="changed")
            return False
        verdict = self._judge(call, screened)
        if verdict is None:
            return False
        if verdict.action == "deny":
            self.clerk.move(call, "denied", verdict.reason, rule=verdict.rule)
        elif verdict.action == "ask" and not _approval_covers(call, verdict):
            self._wait(call, verdict)
        elif not held and self._breaker_lets_through(call, screened):
            self._start(call, screened, verdict)
            return True
        return False

    def retake(self, call: CallRow, screened: Screened) -> bool:
        """Claim again a read whose owner died, or an idempotent write that was cut short."""
        book = self.clerk.book
        if not isinstance(screened, Valid) or _changed(call, screened) or screened.verdict.action == "deny":
            return False
        if call.attempts >= _MAX_CLAIMS or book.run(call.run_id).status == "stopped":
            return False
        if call.state == "running":
            self._claim(call)
            book.save_call(call)
            self.clerk.note(call, "call", "running", "Started again after its process stopped.")
            return True
        recent = book.now - (call.started_at or 0) < _RETRY_WITHIN
        if screened.tool.idempotent and call.rule in ("lease", "interrupted") and recent:
            self._claim(call)
            self.clerk.move(call, "running", "Tried again with the same idempotency key.", rule="idempotent")
            return True
        return False

    def _judge(self, call: CallRow, valid: Valid) -> Verdict | None:
        """The verdict, with the ledger taken into account. None when the call turned out a repeat."""
        book, policy = self.clerk.book, self.clerk.policy
        if (book.user.blocked_until or 0) > book.now:
            return Verdict("deny", "blocked", "This user is blocked for a while, after many refused calls.")
        if book.conversation.halted:
            return Verdict("deny", "halted", "The model's provider has stopped this conversation.")
        if valid.verdict.action == "deny":
            return valid.verdict
        others = [c for c in _open_calls(self.clerk, call.tool) if c is not call] if _may_have_twin(valid) else []
        if first := self._first_of(call, valid, others):
            if call.state == "approved":
                return Verdict("deny", "repeat", f"Another call ({first.id}) has done the same in the meantime.")
            call.repeats, call.result, call.taints = first.id, first.result, first.taints
            call.output = repeat_of(first)
            self.clerk.move(call, "repeat", f"It repeats {first.id} ({first.state}).", rule="repeat")
            return None
        for limit in policy.limits_for(call.tool):
            if self.meter.exceeded(book, limit, call, valid):
                reason = f"Over the limit for {call.tool}: {limit.describe()}. {limit.reason or ''}"
                return Verdict("deny", limit.name, reason.rstrip())
        unknown = next((other.id for other in others if other.state == "unknown"), None)
        return policy.in_context(valid.verdict, valid.tool, call.untrusted, unknown)

    def _first_of(self, call: CallRow, valid: Valid, others: list[CallRow]) -> CallRow | None:
        """The earlier call that this one would repeat."""
        book, is_write = self.clerk.book, valid.tool.effect == "write"
        if call.business_key and (holder := book.holder_of(call.business_key)):
            return next((other for other in others if other.id == holder.id), holder)
        if call.state == "approved":
            return None  # Any twin of it came later, and is the repeat.
        for other in others:
            same_key = call.business_key and other.business_key == call.business_key
            if (same_key or other.fingerprint == call.fingerprint) and other.state != "proposed":
                if is_write or other.state != "running":
                    return other
        if is_write and not valid.tool.repeatable and call.position:
            return next((c for c in book.same_in_run(call) if c.state in ("done", "no_effect", "rejected")), None)
        return None

    def _wait(self, call: CallRow, verdict: Verdict) -> None:
        call.asks, call.approver, call.approver_roles = dumps(verdict.asks), None, None
        call.expires_at = self.clerk.book.now + min(ask.expires for ask in verdict.asks)
        self.clerk.move(call, "waiting", verdict.reason, rule=verdict.rule)

    def _breaker_lets_through(self, call: CallRow, valid: Valid) -> bool:
        tx, cooldown = self.clerk.book.tx, self.clerk.policy.settings.breaker_cooldown
        breaker = breakers.find(tx, call.tenant, call.tool)
        if (
            not breaker
            or not breaker.open_until
            or breakers.claim_probe(tx, breaker, max(cooldown, valid.tool.timeout))
        ):
            return True
        reason = f"{call.tool} keeps failing, so its circuit breaker is open. Try again later."
        self.clerk.move(call, "skipped", reason, rule="breaker")
        return False

    def _start(self, call: CallRow, valid: Valid, verdict: Verdict) -> None:
        book = self.clerk.book
        self._claim(call)
        call.started_at, call.amounts = book.now, dumps(valid.amounts) if valid.amounts else None
        if call.effect == "write" and not call.asks and self.clerk.policy.settings.approvers:
            # Should it turn unknown, these are the people who may say what happened.
            call.asks = dumps([self.clerk.policy.plain_ask("approvers", "")])
        book.user.started += 1
        self.clerk.move(call, "running", rule=verdict.rule)

    def _claim(self, call: CallRow) -> None:
        call.owner, call.lease_until = self.lease.owner, self.clerk.book.now + self.lease.seconds
        call.attempts += 1


def _may_have_twin(valid: Valid) -> bool:
    """False for a plain read, which spares it a query."""
    return valid.tool.effect == "write" or valid.tool.outbound or valid.verdict.action != "allow"


def _open_calls(clerk: Clerk, tool: str) -> list[CallRow]:
    calls = [call for call in clerk.book.open_calls() if call.tool == tool]
    for call in calls:
        clerk.lapse(call)
    return [call for call in calls if call.state not in ("expired", "failed")]


def _changed(call: CallRow, valid: Valid) -> bool:
    return (call.definition, call.fingerprint) != (valid.tool.digest, valid.fingerprint)


def _approval_covers(call: CallRow, verdict: Verdict) -> bool:
    if call.state != "approved" or call.approver is None:
        return False
    approver = User(call.approver, json.loads(call.approver_roles or "[]"))
    return objection(verdict.asks, approver, call.user_id) is None
