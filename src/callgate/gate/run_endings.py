"""Releasing, interrupting and cancelling a run, so that none of its calls is left without a result."""

import re
from enum import StrEnum, auto

from callgate.gate import history
from callgate.gate.conversation_secrets import scrubber_for
from callgate.gate.runtime import Runtime, awaiting_alerts
from callgate.gate.states import UNSTARTED, Cause, State, Status
from callgate.gate.transitions import DEFERRED_REASON, WAITING_REASON, give_up, move, set_status
from callgate.gate.views import Run, run_view
from callgate.jsontext import storable
from callgate.ledger import ConversationKey, LedgerState, Needs, queries
from callgate.ledger.rows import RunRow
from callgate.models import ModelError
from callgate.tools.scrubbing import MASK

_MAX_REASON = 1000
_LONG_NUMBER = re.compile(r"(?<![\w-])\d(?:[ -]?\d){11,}")
"""A card's or an account's number, which a user may have typed although no call has had it."""


class Ending(StrEnum):
    """Why a run failed or stopped. Its audit event has this as its cause and its rule."""

    PROVIDER_UNAVAILABLE = auto()  # An outage, a time-out or a rate limit outlasted the retries.
    PROVIDER_REFUSED = auto()  # The key, the quota or the request is wrong.
    CONTEXT_OVERFLOW = auto()
    HALTED = auto()  # The provider has stopped the conversation.
    REPLY = auto()  # The model's reply was cut off or refused.
    INSTRUCTIONS = auto()
    BUDGET = auto()
    QUOTA = auto()
    CANCELLED = auto()
    LEASE = auto()
    INTERRUPTED = auto()

    @classmethod
    def of(cls, error: ModelError) -> "Ending":
        kinds = {"transient": cls.PROVIDER_UNAVAILABLE, "overflow": cls.CONTEXT_OVERFLOW, "halt": cls.HALTED}
        return kinds.get(error.kind, cls.PROVIDER_REFUSED)


def needs_to_end(run_id: str) -> Needs:
    """Return what `interrupt` and `view` read from the ledger."""
    return Needs(runs={run_id}, calls_of_runs={run_id}, last_message=True)


def release(state: LedgerState, run: RunRow, status: Status, reason: str | None, ending: Ending | None = None) -> None:
    """Give up a run's lease. A run that fails or stops has an `ending`, and its event says why."""
    set_status(run, status, reason)
    run.owner = run.due_at = None
    if status in (Status.FAILED, Status.STOPPED):
        cause, why = str(ending or Ending.REPLY), _without_secrets(state, reason)
        state.record(run, "run", status, seconds=run.seconds, cause=cause, rule=cause, reason=why)
    else:
        state.record(run, "run", status, seconds=run.seconds)


def _without_secrets(state: LedgerState, reason: str | None) -> str | None:
    """Mask what a provider's error may quote from the conversation."""
    masked = _LONG_NUMBER.sub(MASK, scrubber_for(state.calls.values())(storable(reason or "")))
    return masked[:_MAX_REASON] or None


def interrupt(
    state: LedgerState, run: RunRow, status: Status, cause: Cause, reason: str, ending: Ending | None = None
) -> None:
    """End a run between two replies, leaving none of its calls without a result for the model."""
    calls = state.calls_of_step(run.id, run.steps)
    for call in calls:
        # A cancel doesn't stop a write that has started. Its owner records it, or else its lease expires.
        goes_on = cause == Cause.CANCELLED and call.effect == "write"
        if call.state == State.RUNNING and call.owner == run.owner and not goes_on:
            give_up(state, call, cause, reason)
    states = {call.state for call in calls}
    if status == Status.FAILED and states & {State.WAITING, State.APPROVED}:
        # A request for approval, or an approval, is not thrown away.
        release(state, run, Status.WAITING, WAITING_REASON)
        run.due_at = state.now if State.APPROVED in states else None
        return
    for call in calls:
        if call.state in UNSTARTED:
            move(state, call, State.SKIPPED, cause, reason)
    if status == Status.FAILED and run.deferred:  # Its user is still to hear the outcome.
        release(state, run, Status.DEFERRED, DEFERRED_REASON)
        return
    if state.messages and state.messages[-1].run_id == run.id:
        history.close_turn(state)
    release(state, run, status, reason, ending or Ending(cause))


async def cancel(runtime: Runtime, run_id: str) -> Run:
    """Stop a run for good, and skip its calls that have not started."""

    def stop(state: LedgerState) -> Run:
        run, reason = state.run(run_id), "The run was cancelled."
        if run.status not in (Status.DONE, Status.STOPPED):
            set_status(run, Status.STOPPED)
            for call in state.calls_of(run.id):
                if call.state in UNSTARTED:
                    move(state, call, State.SKIPPED, Cause.CANCELLED, reason)
            interrupt(state, run, Status.STOPPED, Cause.CANCELLED, reason)
        return view(state, run)

    found = await runtime.ledger.read(lambda tx: queries.run(tx, run_id))
    async with awaiting_alerts():
        return await runtime.transact(ConversationKey.of_row(found), needs_to_end(run_id), stop, durable=True)


def view(state: LedgerState, run: RunRow) -> Run:
    return run_view(run, state.calls_of(run.id))
