"""Routes for the outside system to which a deferred call has handed its work."""

from fastapi import Request

from callgate.errors import NotFound
from callgate.gate import Call, Gate
from callgate.gate.states import State
from callgate.ledger import Transaction, queries
from callgate.ledger.access import KeyRow
from callgate.service import shapes
from callgate.service.auth import Completer, api_router
from callgate.service.shapes import Json
from callgate.service.state import service_of

router = api_router("deferred calls")


@router.post("/calls/{call_id}/complete", response_model=shapes.Receipt)
async def complete(request: Request, key: Completer, call_id: str, body: shapes.Result) -> Json:
    """Give a deferred call its result. The same answer again is a 200, and another is a 409."""
    work = (await _gate_for(request, key, call_id)).complete(call_id, body.result, by=key.name)
    return _receipt(await service_of(request).worker.finish(work, is_one_call=True))


@router.post("/calls/{call_id}/fail", response_model=shapes.Receipt)
async def fail(request: Request, key: Completer, call_id: str, body: shapes.Failure) -> Json:
    """Say that a deferred call did not happen. The same answer again is a 200, and another is a 409."""
    work = (await _gate_for(request, key, call_id)).fail(call_id, body.reason, by=key.name)
    return _receipt(await service_of(request).worker.finish(work, is_one_call=True))


@router.post("/calls/{call_id}/progress", response_model=shapes.Receipt)
async def report_progress(request: Request, key: Completer, call_id: str, body: shapes.ProgressIn) -> Json:
    """Say how far a deferred call has come. A report that arrives after its end changes nothing."""
    gate = await _gate_for(request, key, call_id)
    return _receipt(await gate.progress(call_id, body.message, done=body.done, total=body.total, by=key.name))


async def _gate_for(request: Request, key: KeyRow, call_id: str) -> Gate:
    """Return the gate of a call in the key's tenant. A key with no tenant reaches them all."""
    service = service_of(request)

    def look(tx: Transaction) -> Gate:
        call = queries.call(tx, call_id)
        if key.tenant not in (None, call.tenant):
            raise NotFound(f"There is no call {call_id!r:.80}.")
        return service.apps.gate_for(tx, call)

    return await service.ledger.read(look)


def _receipt(call: Call) -> Json:
    whole = call.as_dict() | ({} if call.state == State.DEFERRED else {"expires_at": None})
    return Json({name: whole[name] for name in shapes.Receipt.model_fields})
