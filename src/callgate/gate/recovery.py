"""Tidying up after time and crashes, for the calls that nobody will come back to."""

from collections import defaultdict

from callgate.gate.decide import FIRST, skip_after
from callgate.gate.pipeline import Pipeline
from callgate.gate.runtime import Runtime, awaiting_alerts
from callgate.gate.states import OPEN, Cause, State
from callgate.gate.transitions import expire_if_overdue, move, refuse
from callgate.gate.views import Call, call_view
from callgate.ledger import ConversationKey, LedgerState, Needs, queries
from callgate.ledger.rows import CallRow


async def sweep(runtime: Runtime) -> None:
    """Expire old approvals, give up the calls of dead processes, and skip the writes that were queued for too long."""
    async with awaiting_alerts():
        for key in await runtime.ledger.read(queries.conversations_with_overdue_calls):
            await runtime.transact(key, Needs(calls_in_states=set(OPEN)), _sweep_conversation)


async def recover_calls(runtime: Runtime) -> list[Call]:
    """Sweep, then settle the unknown calls that `verify` or an idempotent retry can. Return those settled."""
    await sweep(runtime)
    tools, settled = runtime.catalogue.now().tools, []
    for call in await runtime.ledger.read(queries.open_calls):
        tool = tools.get(call.tool)
        if call.state == State.UNKNOWN and tool and (tool.verify or tool.idempotent):
            if (after := await _look_again(runtime, call)).state != State.UNKNOWN:
                settled.append(call_view(after))
    return settled


def skip_stranded_writes(state: LedgerState) -> None:
    """Skip each loaded write that is queued behind one that will not run."""
    for writes in _by_reply(state):
        ahead = FIRST
        for write in writes:
            if write.state == State.PROPOSED and ahead.refused:
                refuse(state, write, skip_after(ahead.refused))
            ahead = ahead.after(write, state)


def _sweep_conversation(state: LedgerState) -> None:
    for call in state.calls_in(*OPEN):
        # Whoever resumes an agent's run will simply read again.
        if not (call.state == State.RUNNING and call.effect == "read" and state.run(call.run_id).owner):
            expire_if_overdue(state, call)
    skip_stranded_writes(state)
    for calls in _by_reply(state):
        queued_until = 0.0
        for call in calls:
            if call.state == State.PROPOSED and (call.queued_until or 0) <= state.now:
                if queued_until > state.now:  # A call before it is still on its way.
                    call.queued_until = queued_until
                else:
                    move(state, call, State.SKIPPED, Cause.EXPIRY, "It was queued for too long.")
            elif call.state in (State.WAITING, State.APPROVED, State.RUNNING):
                queued_until = max(queued_until, call.expires_at or 0, call.lease_until or 0)


def _by_reply(state: LedgerState) -> list[list[CallRow]]:
    """Group the loaded calls by reply, each group in order. Only writes stand in each other's way."""
    groups: defaultdict[object, list[CallRow]] = defaultdict(list)
    for call in sorted(state.calls.values(), key=lambda call: call.position):
        groups[(call.run_id, call.reply) if call.reply and call.effect == "write" else call.id].append(call)
    return list(groups.values())


async def _look_again(runtime: Runtime, call: CallRow) -> CallRow:
    current = await runtime.current_user(await runtime.ledger.read(lambda tx: queries.run(tx, call.run_id)))
    if current is None:
        return call
    async with awaiting_alerts():
        with runtime.ledger.leases.hold(ConversationKey.of_row(call)) as lease:
            pipeline = Pipeline(runtime, current.user, lease, runtime.catalogue.now(), deny_reason=current.deny_reason)
            return (await pipeline.resume([call]))[call.id]
