"""The second stage: all that a decision needs from outside the ledger.

The application's code runs here, just before the transaction that decides the call, and so while no lock is held.
"""

import copy
import inspect
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from callgate import user_code
from callgate.gate.states import Cause
from callgate.gate.validate import InvalidCall, ValidCall
from callgate.policy import Limit, Policy, Verdict
from callgate.policy.expression import RuleInput, Undecided
from callgate.tools import ToolError
from callgate.tools.facts import facts_as_json
from callgate.tools.schema_walk import Json
from callgate.user_code import Attempt


class Proposal(NamedTuple):
    """A call with all that is known about it before the ledger is read."""

    call: ValidCall | InvalidCall
    verdict: Verdict | None = None
    """What the rules say. None for an invalid call, after a failure, and where a condition did not return in time."""
    given: RuleInput | None = None
    """What the rules saw."""
    limits: Sequence[Limit] = ()
    amounts: Mapping[str, str] = {}
    """What the call adds to each of its `sum` limits, and its group under each `by`."""
    failure: Cause | None = None
    """Which of the application's functions failed: the tool's `facts` or the gate's `deps_factory`."""
    error_text: str | None = None
    """What a `ToolError` from `facts` said."""
    is_past_deadline: bool = False
    """Whether its run's time budget is spent."""
    deny_reason: str | None = None
    """Why nothing may run for this user."""


async def gather(
    call: ValidCall | InvalidCall,
    policy: Policy,
    *,
    deadline: float = math.inf,
    deny_reason: str | None = None,
    now: datetime | None = None,
) -> Proposal:
    """Fetch a call's facts and ask the rules. `deadline` is when its run's time budget ends, by `time.monotonic`.

    The call's `deps` stay entered, for its tool. The caller must leave them if it doesn't start that.
    """
    if isinstance(call, InvalidCall):
        proposal = Proposal(call, failure=call.failure)
    elif (call.tool.facts or call.deps.factory) and (denial := policy.denial_for_user(call.tool, call.ctx.user)):
        proposal = Proposal(call, denial)  # Nothing is fetched for a user who may never call the tool.
    elif not await call.deps.enter(call.tool, call.ctx, user_code.seconds_until(deadline)):
        proposal = Proposal(call, failure=Cause.DEPS_FACTORY)
    elif call.tool.facts:
        proposal = await _with_facts(call, policy, now, deadline)
    else:
        proposal = await judge(call, policy, now=now, deadline=deadline)
    return proposal._replace(is_past_deadline=time.monotonic() >= deadline, deny_reason=deny_reason)


async def gather_alone(
    call: ValidCall | InvalidCall, policy: Policy, *, deny_reason: str | None = None, now: datetime | None = None
) -> Proposal:
    """Gather for a call that is not about to start, and leave its `deps` again."""
    if isinstance(call, InvalidCall):
        return await gather(call, policy)
    try:
        proposal = await gather(call, policy, deny_reason=deny_reason, now=now)
        await call.deps.leave()
        return proposal
    finally:
        call.deps.abandon()


async def judge(
    call: ValidCall,
    policy: Policy,
    facts: Json | None = None,
    now: datetime | None = None,
    *,
    deadline: float = math.inf,
) -> Proposal:
    """Ask the rules about a call, given its facts."""
    given = RuleInput(call.tool, call.values, call.ctx.user, facts, now)
    proposal = Proposal(call, None, given, policy.limits_for(call.name))
    if not await _ask_functions(call, policy, given, deadline):
        return proposal
    verdict = policy.evaluate(given)  # CEL does no I/O and its loops are bounded, so it needs no thread.
    try:
        return proposal._replace(verdict=verdict, amounts={} if verdict.action == "deny" else policy.amounts(given))
    except Undecided as error:
        reason = f"A limit could not be decided: {error}."
        denial = verdict._replace(action="deny", rule="limit", reason=reason, asks=(), may_change=facts is not None)
        return proposal._replace(verdict=denial)


async def _with_facts(call: ValidCall, policy: Policy, now: datetime | None, deadline: float) -> Proposal:
    tool, seconds = call.tool, min(user_code.seconds_until(deadline), call.tool.timeout)
    assert tool.facts
    given = copy.deepcopy(call.values), call.deps.given_to(call.ctx)
    is_async = inspect.iscoroutinefunction(tool.facts)
    attempt = await call.deps.invoke(tool.facts, given, seconds, is_async=is_async, per=tool)
    if attempt.returned:
        try:
            facts, ctx = facts_as_json(attempt.value), replace(call.ctx, facts=dict(attempt.value))
        except Exception as error:  # A serialiser of the application's may raise anything.
            attempt = Attempt(error=error)
        else:
            return await judge(replace(call, ctx=ctx), policy, facts, now, deadline=deadline)
    await call.deps.leave(attempt)
    if isinstance(attempt.error, ToolError):
        denial = Verdict("deny", str(Cause.FACTS), "The tool's facts raised ToolError.", may_change=True)
        return Proposal(call, denial, error_text=call.error_text(attempt.error))
    call.log_failure(f"facts of {tool.name}", attempt)
    return Proposal(call, failure=Cause.FACTS)


async def _ask_functions(call: ValidCall, policy: Policy, given: RuleInput, deadline: float) -> bool:
    """Put the answers of the conditions that are Python functions into `given`. Tell whether they came in time."""
    deadline = time.monotonic() + user_code.seconds_until(deadline)
    # The rules that only observe go last, so that they take no time from the others.
    for rule in sorted(policy.rules_with_functions(call.name), key=lambda rule: rule.observe):
        assert rule.when
        seconds = max(deadline - time.monotonic(), 0)
        attempt = await user_code.invoke(rule.when.call_function, [given], seconds, is_async=False, per=call.tool)
        if not attempt.returned:
            call.log_failure(f"The condition of {rule.name} on {call.name}", attempt)
            if not (attempt.error or rule.observe):
                return False
        given.answers[rule.when] = attempt.value if attempt.returned else Undecided(f"it {attempt.fault}")
    return True
