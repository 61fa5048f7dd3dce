"""Moving calls from state to state. Each move commits with its audit event and all that follows from it."""

from collections.abc import Sequence

from callgate.errors import Conflict
from callgate.gate.states import FAULTS, MOVES, UNSTARTED
from callgate.ledger import Book
from callgate.ledger.rows import CallRow, RunRow
from callgate.policy import Policy

WAITING = "This is waiting for a person's approval."
"""A waiting run's reason. It may be shown to the customer, so it gives no rule away."""
_ALERT_WINDOW, _ALERT_ABOVE = 100, 10


class Clerk:
    def __init__(self, book: Book, policy: Policy) -> None:
        self.book, self.policy = book, policy

    def move(
        self,
        call: CallRow,
        to: str,
        reason: str | None = None,
        *,
        rule: str | None = None,
        by: str | None = None,
    ) -> None:
        """`reason` goes into the audit log, so it holds no secret and nothing that a tool returned."""
        was, run = call.state, self.book.run(call.run_id)
        if to not in MOVES.get(was, ()):
            raise Conflict(f"Call {call.id} is {was}, so it can't become {to}.")
        call.state, call.reason, call.rule = to, reason, rule or call.rule
        self.book.save_call(call)
        self.note(call, "call", to, reason, by)
        if call.taints:
            self.taint(call.tool, call.id)
        if was != "unknown" and to not in (*UNSTARTED, "running") and rule != "blocked":
            self._count_toward_alert(run, call)
        if run.door == "agent" and run.status == "waiting" and to in ("approved", "rejected", "expired"):
            run.due_at = self.book.now

    def note(self, call: CallRow, kind: str, outcome: str, reason: str | None, by: str | None = None) -> None:
        self.book.record(
            self.book.run(call.run_id),
            kind,
            outcome,
            call_id=call.id,
            tool=call.tool,
            arguments=call.masked or call.arguments,
            rule=call.rule,
            reason=reason,
            approver=by or call.approver,
            seconds=None if outcome == "running" else call.seconds,
        )

    def taint(self, source: str, call_id: str | None = None) -> None:
        conversation = self.book.conversation
        if conversation.untrusted is None:
            conversation.untrusted, conversation.untrusted_call = source, call_id

    def is_orphan(self, call: CallRow) -> bool:
        return call.state == "running" and (call.lease_until or 0) < self.book.now

    def lapse(self, call: CallRow) -> None:
        """Apply what time alone has done to a call."""
        if call.state in ("waiting", "approved") and (call.expires_at or 0) <= self.book.now:
            self.move(call, "expired", "Nobody approved and ran it in time.")
        elif self.is_orphan(call):
            self.abandon(call, "The process that ran it stopped.", "lease")
        else:
            return
        self.sum_up(self.book.run(call.run_id))

    def abandon(self, call: CallRow, reason: str, rule: str) -> None:
        """Give up on a running call. A write may have happened all the same."""
        self.move(call, "unknown" if call.effect == "write" else "failed", reason, rule=rule)

    def sum_up(self, run: RunRow, calls: Sequence[CallRow] = ()) -> None:
        """Derive the status of a run that no agent drives. `calls` spares a query when they are all of its."""
        if run.door == "agent" or run.status == "stopped":
            return
        if sum(call.run_id == run.id for call in calls) < run.calls:
            calls = self.book.open_calls()
        states = {call.state for call in calls if call.run_id == run.id}
        if states & {"waiting", "approved"}:
            run.status, run.reason = "waiting", WAITING
        else:
            goes_on = "running" in states or (run.door == "loop" and run.text is None)
            run.status, run.reason = "running" if goes_on else "done", None

    def _count_toward_alert(self, run: RunRow, call: CallRow) -> None:
        user = self.book.user
        user.recent = (user.recent + ("x" if call.state in FAULTS else "."))[-_ALERT_WINDOW:].lstrip(".")
        faults = user.recent.count("x")
        if faults <= _ALERT_ABOVE:
            user.alerted = 0
        elif not user.alerted:
            user.alerted = 1
            reason = f"{faults} of this user's last {_ALERT_WINDOW} calls failed or were refused."
            if block := self.policy.settings.block_after_alert:
                # After the block the count starts anew, so that the user can earn another.
                user.blocked_until, user.recent = self.book.now + block, ""
            outcome = "blocked" if block else "raised"
            self.book.record(run, "alert", outcome, call_id=call.id, tool=call.tool, reason=reason)
