"""The second stage: all that a decision needs from outside the ledger.

The application's code runs here, just before the transaction that decides the call, and so while no lock is held.
"""

import logging
import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from callgate import user_code
from callgate.gate.validate import InvalidCall, ValidCall
from callgate.policy import Policy, Verdict
from callgate.policy.expression import RuleInput, Undecided

log = logging.getLogger("callgate")


class Proposal(NamedTuple):
    """A call with all that is known about it before the ledger is read."""

    call: ValidCall | InvalidCall
    verdict: Verdict | None
    """What the rules say. None for an invalid call, and where a condition did not return in time."""
    amounts: Mapping[str, str]
    """What the call adds to each of its `sum` limits, by expression."""
    is_past_deadline: bool
    """Whether its run's time budget is spent."""
    deny_reason: str | None
    """Why nothing may run for this user."""


async def gather(
    call: ValidCall | InvalidCall, policy: Policy, *, deadline: float = math.inf, deny_reason: str | None = None
) -> Proposal:
    """Ask the rules about a call. `deadline` is when its run's time budget ends, by `time.monotonic`."""
    verdict: Verdict | None = None
    amounts: dict[str, str] = {}
    if isinstance(call, ValidCall):
        given = RuleInput(call.tool, call.values, call.ctx.user)
        verdict = await _verdict(call, policy, given, user_code.seconds_until(deadline))
        if verdict and verdict.action != "deny":
            try:
                amounts = policy.amounts(given)
            except Undecided as error:
                verdict = Verdict("deny", "limit", f"A limit could not be decided: {error}.", matched=verdict.matched)
    return Proposal(call, verdict, amounts, time.monotonic() >= deadline, deny_reason)


async def _verdict(call: ValidCall, policy: Policy, given: RuleInput, seconds: float) -> Verdict | None:
    if not policy.has_functions(call.name):
        return policy.evaluate(given)  # CEL does no I/O and its loops are bounded, so it needs no thread.
    try:
        verdict: Verdict = await user_code.call_hook(policy.evaluate, given, seconds=seconds, per=call.tool)
    except user_code.HookTimeout as error:
        log.warning("A condition on %s (%s) was given up: %s.", call.name, call.ctx.call_id, error)
        return None
    return verdict
