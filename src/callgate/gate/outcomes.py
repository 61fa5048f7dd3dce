"""The last stage: recording how a call ended, on time or late."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from typing import Any

import stamina

from callgate.blocking import background_loop
from callgate.errors import CallgateError, LedgerError
from callgate.gate.execute import Execution, Outcome
from callgate.gate.runtime import Runtime
from callgate.gate.states import OPEN, Cause, Door, State
from callgate.gate.transitions import move, raise_alert, record_event
from callgate.ledger import LedgerState, Needs
from callgate.ledger.leases import Lease
from callgate.ledger.rows import CallRow
from callgate.policy import Settings
from callgate.user_code import Invocation

log = logging.getLogger("callgate")
_LATE_ATTEMPTS = 60


def add_needs(needs: Needs, outcome: Outcome) -> None:
    """Add all that `record_outcome` will read from the ledger."""
    call = outcome.call
    needs.calls.add(call.ctx.call_id)
    if outcome.healthy is not None:
        (needs.breakers if outcome.healthy else needs.new_breakers).add(call.name)
    if call.business_key and outcome.state == State.DONE:  # A late success takes its key back.
        needs.business_keys.add(call.business_key)


def record_outcome(state: LedgerState, outcome: Outcome, owner: str, settings: Settings) -> None:
    """Store how a call ended. If `owner` no longer holds the call, only the success of a write is stored."""
    call = state.calls[outcome.call.ctx.call_id]
    is_success = outcome.state == State.DONE and call.effect == "write"
    if call.state == State.RUNNING and call.owner == owner:
        _store(state, call, outcome, outcome.cause, outcome.reason)
        _update_breaker(state, call, outcome, settings)
    elif is_success and (call.state == State.UNKNOWN or (call.state == State.RUNNING and outcome.was_invoked)):
        _store(state, call, outcome, outcome.cause, outcome.reason or "It returned late.")
    elif is_success and call.state == State.FAILED and call.cause == Cause.RESOLVED:
        _store_late_success(state, call, outcome)
    elif outcome.was_invoked and outcome.state != State.UNKNOWN:
        record_event(state, call, "late", outcome.state, f"It ended after the call was recorded as {call.state}.")


async def record_interruption(runtime: Runtime, lease: Lease, executions: Sequence[Execution]) -> None:
    """Record what was cut short, and give back any call that was claimed just as the interruption came."""
    outcomes = [execution.outcome for execution in executions if execution.outcome]
    needs = Needs(calls_in_states={State.RUNNING})
    for outcome in outcomes:
        add_needs(needs, outcome)

    def record(state: LedgerState) -> None:
        for outcome in outcomes:
            call = state.calls[outcome.call.ctx.call_id]
            if call.state in OPEN or call.cause == Cause.RESOLVED:  # Otherwise the last commit has stored it.
                record_outcome(state, outcome, lease.owner, runtime.policy.settings)
        for call in state.calls_in(State.RUNNING):
            if call.owner == lease.owner:
                to = State.UNKNOWN if call.attempts > 1 and call.effect == "write" else State.FAILED
                move(state, call, to, Cause.INTERRUPTED, "It was interrupted before it started.")

    await runtime.transact(lease.key, needs, record)


def record_when_possible(runtime: Runtime, lease: Lease, execution: Execution) -> None:
    """Keep an outcome that the ledger couldn't take, and record it once the ledger is back."""
    if execution.outcome:
        _in_background(_record_with_retries(runtime, lease, execution.outcome))


def failure_after_writes(error: LedgerError, writes: Sequence[Outcome]) -> LedgerError:
    """Return the error for a ledger that failed after these writes had run. It must not advise another try."""
    named = ", ".join(f"{write.call.name} ({write.call.ctx.call_id}, {write.state})" for write in writes[-10:])
    earlier = f" and {len(writes) - 10} earlier writes" if len(writes) > 10 else ""
    failure = LedgerError(
        f"The call of {named}{earlier} ran, so don't make it again. {str(error).partition('. ')[0].rstrip('.')}. "
        "This process records the outcome when the ledger is back; if it ends before that, the call is unknown."
    )
    failure.calls = tuple(write.call.ctx.call_id for write in writes)
    return failure


def watch_for_late_success(runtime: Runtime, lease: Lease, execution: Execution) -> None:
    """Record the success of a write that we stopped waiting for, should it still return."""

    async def record(value: Any) -> None:
        if (outcome := await execution.outcome_of(value)).state == State.DONE:
            await _record_with_retries(runtime, lease, outcome)

    def on_end(invocation: Invocation) -> None:
        if not invocation.cancelled() and not invocation.exception() and (attempt := invocation.result()).returned:
            if asyncio.iscoroutine(attempt.value):
                attempt.value.close()  # Its work never began.
            else:
                _in_background(record(attempt.value))

    for invocation in execution.abandoned if execution.is_write else ():
        invocation.add_done_callback(on_end)


def _store(state: LedgerState, call: CallRow, outcome: Outcome, cause: Cause, reason: str | None) -> None:
    if outcome.rendered:
        call.result, output = outcome.rendered
        call.output = None if output == call.result else output
    call.taints, call.seconds = int(outcome.taints), outcome.seconds or call.seconds
    move(state, call, outcome.state, cause, reason)
    if outcome.error_text is not None:
        call.reason = outcome.error_text  # After the move, so that a tool's text stays out of the audit log.


def _store_late_success(state: LedgerState, call: CallRow, outcome: Outcome) -> None:
    """Correct a person's finding that a write did not happen, and raise an alert, since it may have run again."""
    reason = f"{call.tool} took effect after a person had resolved it as not having happened."
    others, was_purged = state.holders_of(call.business_key), call.given is None
    if state.run(call.run_id).door == Door.AGENT:
        call.told = call.told or call.state
    _store(state, call, outcome, Cause.LATE_SUCCESS, reason)
    if was_purged:
        call.result = call.output = None
    if others:
        reason += f" The call {others[0].id} ({others[0].state}) has used its key since, so look for a second effect."
    elif call.business_key:
        reason += " It holds its key again."
    else:
        reason += " If it was made again since, it has happened twice."
    raise_alert(state, call, str(Cause.LATE_SUCCESS), reason)


def _update_breaker(state: LedgerState, call: CallRow, outcome: Outcome, settings: Settings) -> None:
    breaker = state.breakers.get(call.tool)
    if breaker is None or outcome.healthy is None:
        return
    was_open = bool(breaker.open_until)
    if outcome.healthy:
        breaker.failures, breaker.open_until = 0, 0.0
        if was_open:
            record_event(state, call, "breaker", "closed", None)
        return
    breaker.failures += 1
    if breaker.failures >= settings.breaker_failures:
        breaker.open_until = state.now + settings.breaker_cooldown
        if not was_open:
            record_event(state, call, "breaker", "opened", f"{settings.breaker_failures} calls in a row met an outage.")


async def _record_with_retries(runtime: Runtime, lease: Lease, outcome: Outcome) -> None:
    needs, settings = Needs(), runtime.policy.settings
    add_needs(needs, outcome)
    try:
        async for retry in stamina.retry_context(LedgerError, _LATE_ATTEMPTS, None, wait_jitter=0.1, name="ledger"):
            with retry:
                await runtime.transact(
                    lease.key, needs, lambda state: record_outcome(state, outcome, lease.owner, settings), durable=True
                )
    except CallgateError as error:
        log.error("The outcome of %s (%s) could not be recorded: %s", outcome.call.ctx.call_id, outcome.state, error)


def _in_background(work: Coroutine[Any, Any, None]) -> None:
    # The caller's own loop may be gone by now.
    asyncio.run_coroutine_threadsafe(work, background_loop())
