"""Tidying up after time and crashes, for calls that no agent will come back to."""

from callgate.gate.answers import sweep
from callgate.gate.batch import Batch
from callgate.gate.clerk import Clerk
from callgate.gate.core import Core, Place
from callgate.gate.views import Call, call_view
from callgate.ledger import queries
from callgate.ledger.rows import CallRow


async def recover_calls(core: Core) -> list[Call]:
    """Sweep, then settle the unknown calls that `verify` or an idempotent retry can. Gives those settled."""
    await sweep(core)
    tools = core.catalogue.now().tools
    settled = []
    for call in await core.ledger.read(queries.open_calls):
        tool = tools.get(call.tool)
        if call.state == "unknown" and tool and (tool.verify or tool.idempotent):
            if (after := await _look_again(core, call)).state != "unknown":
                settled.append(call_view(after))
    return settled


async def _look_again(core: Core, call: CallRow) -> CallRow:
    def opening(clerk: Clerk) -> list[CallRow]:
        return [clerk.book.call(call.id)]

    user, veto = await core.present_user(await core.ledger.read(lambda tx: queries.run(tx, call.run_id)))
    with core.ledger.leases.hold(call.tenant, call.conversation) as lease:
        batch = Batch(core, Place.holding(call), user, lease, core.catalogue.now(), veto)
        return (await batch.run(opening))[0]
