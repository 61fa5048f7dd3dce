"""Claiming a run. One run of a conversation works at a time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from callgate.agent.message import UserMessage
from callgate.errors import Conflict
from callgate.gate import history, origins
from callgate.gate.run_endings import interrupt, needs_to_end, view
from callgate.gate.states import SUSPENDED, Cause, Door, State, Status
from callgate.gate.transitions import expire_if_overdue, mark_untrusted, set_status
from callgate.gate.views import Run
from callgate.jsontext import digest, dumps
from callgate.ledger import LedgerState, Needs
from callgate.ledger.leases import Lease
from callgate.ledger.rows import CallRow, ConversationRow, MessageRow, RunRow
from callgate.models import untrusted
from callgate.models.wire import Codec
from callgate.user import User

_NOBODY = "handed over"
"""An owner that never renews, so the next process goes on as it does after a crash."""


class Claim(NamedTuple):
    """An agent's wish to start a run, or with no `message` to go on with one."""

    lease: Lease
    agent: str
    profile: str | None
    why_not_own: Callable[[RunRow, ConversationRow, list[CallRow]], str | None]
    codec: Codec
    user: User
    message: UserMessage | None
    trace: str | None = None

    @property
    def run_id(self) -> str:
        return self.lease.run_id or ""

    def needs(self) -> Needs:
        needs = needs_to_end(self.run_id)
        needs.last_run = needs.messages = needs.untold_calls = True
        if self.message:
            needs.said_ids.add(origins.message_id(self.lease.key, untrusted.typed_text(self.message.content)))
        else:
            needs.pauses, needs.exclusive_keys_of_runs = True, {self.run_id}
        return needs


class ClaimedRun(NamedTuple):
    run: RunRow
    conversation: ConversationRow
    messages: list[MessageRow]
    """What the model is still sent."""
    calls: list[CallRow]
    """The calls of the run's latest step."""
    all_calls: list[CallRow]
    has_untold_calls: bool
    is_new: bool


def claim_run(claim: Claim, state: LedgerState) -> ClaimedRun | Run:
    """Start or continue the run; or return it as it is, when there is nothing for us to do."""
    if found := state.runs.get(claim.run_id):
        _check_is_same(state, found, claim)
        if not _needs_work(state, found):
            return view(state, found)
    elif state.conversation.halted:
        raise Conflict(f"The provider has stopped this conversation, so start another. {state.conversation.halted}")
    _take_over_conversation(state, claim.run_id)
    run = found or state.add_run(claim.run_id, claim.user, str(Door.AGENT))
    state.act_as(run.id, claim.user)
    set_status(run, Status.RUNNING)
    run.owner, run.due_at = claim.lease.owner, state.now + claim.lease.seconds
    state.conversation.run_id = run.id
    state.record(run, "run", "resumed" if found else "started")
    if claim.message and not found:
        _store_message(state, run, claim, claim.message)
    calls, has_untold_calls = state.calls_of_step(run.id, run.steps), history.has_untold_calls(state)
    all_calls = state.calls_of(run.id)
    return ClaimedRun(run, state.conversation, state.messages, calls, all_calls, has_untold_calls, is_new=not found)


def leave_for_others(claim: Claim, state: LedgerState) -> None:
    """Start the run with no owner, unless it is there already."""
    if found := state.runs.get(claim.run_id):
        _check_is_same(state, found, claim)
    elif isinstance(claimed := claim_run(claim, state), ClaimedRun):
        claimed.run.owner = None


def started_writes(calls: Iterable[CallRow]) -> list[str]:
    return [call.id for call in calls if call.effect == "write" and call.attempts]


def give_back(lease: Lease, state: LedgerState) -> None:
    """Release the run of an owner that was cancelled just as it claimed it."""
    run = state.runs.get(lease.run_id or "")
    if run and run.owner == lease.owner:
        interrupt(state, run, Status.FAILED, Cause.INTERRUPTED, "The run was interrupted.")


def end_lease(lease: Lease, state: LedgerState) -> None:
    """Make a run due at once, for whichever process takes it next. None of its calls is skipped."""
    run = state.runs.get(lease.run_id or "")
    if run and run.owner == lease.owner:
        run.owner, run.due_at = _NOBODY, state.now - 1


def _store_message(state: LedgerState, run: RunRow, claim: Claim, message: UserMessage) -> None:
    """Store a new run's message, after all that the model has yet to hear from earlier runs."""
    run.agent, run.agent_profile, run.options, run.trace = claim.agent, claim.profile, message.options, claim.trace
    run.message_digest = digest([run.id, message.content])
    if state.messages:
        history.catch_up(state, claim.codec)
    position = state.messages[-1].position + 1 if state.messages else 0
    items = dumps(claim.codec.user(message.written_for(claim.codec.api)))[1:-1]
    state.add_messages(MessageRow(run.tenant, run.conversation, position, run.id, 0.0, "user", claim.codec.api, items))
    origins.record_request(state, run, untrusted.typed_text(message.content))
    state.add_files(run.id, message.files)
    if source := message.untrusted_source():
        mark_untrusted(state, source)
    if message.note:
        state.add_messages(history.note_after(state.messages[-1], run.id, claim.codec, message.note))


def _check_is_same(state: LedgerState, run: RunRow, claim: Claim) -> None:
    if run.door != Door.AGENT:
        raise Conflict(f"Run {run.id!r} is not an agent's. To go on with it, make its call again.")
    if why := claim.why_not_own(run, state.conversation, state.calls_of(run.id)):
        raise Conflict(why)
    if claim.message and run.message_digest not in (None, digest([run.id, claim.message.content])):
        raise Conflict(f"The run id {run.id!r} was used for another message. Use a new one.")


def _needs_work(state: LedgerState, run: RunRow) -> bool:
    if run.status in SUSPENDED:
        for call in (calls := state.calls_of_step(run.id, run.steps)):
            expire_if_overdue(state, call)
        return run.due_at is not None and not _is_still_held(state, calls)
    if run.status == Status.FAILED:
        return run.purged_at is None
    return run.status == Status.RUNNING and not _has_live_owner(state, run)


def _is_still_held(state: LedgerState, calls: list[CallRow]) -> bool:
    """Tell whether a pause or another call holds each call that could go on, so that a try would only add events."""
    approved = [call for call in calls if call.state == State.APPROVED]
    due = [call for call in approved if call.effect != "write"] + [c for c in approved if c.effect == "write"][:1]
    return bool(due) and all(
        (call.held == Cause.PAUSED and state.pause_of(call.tool))
        or (call.held == Cause.EXCLUSIVE and state.holder_of(call.exclusive_key))
        for call in due
    )


def _has_live_owner(state: LedgerState, run: RunRow) -> bool:
    return run.owner is not None and (run.due_at or 0) >= state.now


def _take_over_conversation(state: LedgerState, run_id: str) -> None:
    """Refuse a conversation that is busy, and clear up after an owner whose lease has expired."""
    if state.conversation.run_id is None:
        return
    last = state.run(state.conversation.run_id)
    if _has_live_owner(state, last):
        raise Conflict(
            f"The conversation is busy with run {last.id}. Try again when that one ends; "
            f"if its process died, that is in {(last.due_at or 0) - state.now:.0f} s."
        )
    if last.owner and last.id != run_id:
        interrupt(state, last, Status.FAILED, Cause.LEASE, "The process that ran it stopped.")
    elif last.owner:
        # The calls' leases end with the run's, or the former owner could still record one on time.
        for call in state.calls_of_step(last.id, last.steps):
            if call.state == State.RUNNING and call.owner == last.owner:
                call.lease_until = 0.0
