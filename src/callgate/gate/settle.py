"""Recording how a call ended, on time or late."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from callgate.blocking import background_loop
from callgate.errors import CallgateError, LedgerError
from callgate.gate.clerk import Clerk
from callgate.gate.core import Core, Place
from callgate.gate.execute import Execution, Outcome, Work
from callgate.ledger import breakers
from callgate.ledger.rows import CallRow
from callgate.retry import retrying

log = logging.getLogger("callgate")
_LATE_ATTEMPTS = 60


def settle(clerk: Clerk, call: CallRow, outcome: Outcome, owner: str | None, seconds: float | None) -> None:
    """The fence on a call: whoever lost it can only turn their own unknown call into a done one.

    `owner` is None for what `verify` found, which anyone may report.
    """
    on_time = call.state == "running" and call.owner == owner
    late = call.state == "unknown" and outcome.state == "done" and owner in (call.owner, None)
    if not (on_time or late):
        if owner and outcome.state != "unknown":
            clerk.note(call, "late", outcome.state, f"It ended after the call was recorded as {call.state}.")
        return
    if outcome.rendered:
        call.result, output = outcome.rendered
        call.output = None if output == call.result else output
    call.taints, call.seconds = int(outcome.taints), seconds or call.seconds
    reason = outcome.reason or ("It returned late." if late else None)
    clerk.move(call, outcome.state, reason, rule=outcome.rule)
    if outcome.refusal is not None:
        call.reason = outcome.refusal  # After the move: a tool's text stays out of the audit log.
        clerk.book.save_call(call)
    if on_time and outcome.healthy is not None:
        _tell_breaker(clerk, call, outcome.healthy)


def _tell_breaker(clerk: Clerk, call: CallRow, healthy: bool) -> None:
    tx, settings = clerk.book.tx, clerk.policy.settings
    if healthy:
        if breakers.reset(tx, call.tenant, call.tool):
            clerk.note(call, "breaker", "closed", None)
    elif breakers.count_outage(tx, call.tenant, call.tool, settings.breaker_failures, settings.breaker_cooldown):
        clerk.note(call, "breaker", "opened", f"{settings.breaker_failures} calls in a row met an outage.")


def await_stragglers(core: Core, place: Place, owner: str, execution: Execution) -> None:
    """Let a write that we stopped waiting for settle its call, should it still return."""

    async def accept(value: Any) -> None:
        if (outcome := await execution.accept(value)).state == "done":
            await _record(core, place, owner, execution, outcome)

    def returned(work: Work) -> None:
        if not work.cancelled() and not work.exception() and (attempt := work.result()).returned:
            if asyncio.iscoroutine(attempt.value):
                attempt.value.close()  # Its work never began.
            else:
                _in_background(accept(attempt.value))

    if execution.is_write:
        for work in execution.stragglers:
            work.add_done_callback(returned)


def settle_when_possible(core: Core, place: Place, owner: str, execution: Execution) -> None:
    """Keep an outcome that the ledger couldn't take, and record it once the ledger is back."""
    _in_background(_record(core, place, owner, execution, execution.outcome or execution.interrupted()))


async def _record(core: Core, place: Place, owner: str, execution: Execution, outcome: Outcome) -> None:
    call_id = execution.valid.ctx.call_id

    def work(clerk: Clerk) -> None:
        call = clerk.book.call(call_id)
        settle(clerk, call, outcome, owner, execution.seconds)
        clerk.sum_up(clerk.book.run(call.run_id))

    async def attempt() -> CallgateError | None:
        try:
            await core.write(place, work)
        except CallgateError as error:
            return error
        return None

    if error := await retrying("ledger", attempt, lambda error: isinstance(error, LedgerError), _LATE_ATTEMPTS):
        log.error("The outcome of %s (%s) could not be recorded: %s", call_id, outcome.state, error)


def _in_background(work: Coroutine[Any, Any, None]) -> None:
    # The caller's own loop may be gone by now.
    asyncio.run_coroutine_threadsafe(work, background_loop())
