"""Leaving a run to another process, because this one is shutting down."""

import asyncio
import logging
from functools import partial
from typing import Any

from callgate.agent.agent import Agent
from callgate.agent.ownership import end_lease
from callgate.cancellation import wait_despite_cancels
from callgate.errors import LedgerError
from callgate.gate.gate import runtime_of
from callgate.ledger import Needs, leases

log = logging.getLogger("callgate")


async def hand_over(agent: Agent, run_id: str, work: asyncio.Task[Any]) -> None:
    """Stop `work`, which awaits a run, and make the run due at once.

    A write that has started ends and is recorded first. The calls after it stay queued for the next process.
    """
    loop, task = agent._at_work.get(run_id, (None, work))
    if loop:
        loop.is_cancelled = True  # The loop then returns the run as it is, and skips none of its calls.
    task.cancel()
    await wait_despite_cancels(work)
    try:
        runtime = runtime_of(agent.gate)
        if loop:
            await runtime.transact(loop.request.key, Needs(runs={run_id}), partial(end_lease, loop._lease))
        if work.cancelled():  # It may have been interrupted just as it claimed the run.
            await runtime.ledger.write(partial(leases.hand_over, run_id=run_id))
    except LedgerError as error:
        log.warning("Run %s goes on only when its lease has expired: %s", run_id, error)
