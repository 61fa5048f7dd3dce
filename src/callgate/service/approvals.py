"""Routes for what a person has to look at, their answers, pauses, and the audit log."""

from functools import partial
from typing import Annotated

from fastapi import Query, Request
from pydantic import AwareDatetime

from callgate.gate import Call
from callgate.gate.answers import awaits
from callgate.gate.recovery import sweep
from callgate.gate.states import PENDING
from callgate.ledger import Transaction, audit, exports, queries
from callgate.ledger.rows import CallRow
from callgate.service import answers, caller, pauses, shapes
from callgate.service.auth import AnyKey, Approver, ApproverOrRunner, Auditor, Runner, api_router
from callgate.service.caller import IdempotencyKey
from callgate.service.shapes import Json
from callgate.service.state import service_of
from callgate.service.visibility import view_for

router = api_router("approvals")


@router.get("/pending", response_model=shapes.Calls)
async def list_pending(request: Request, key: AnyKey) -> Json:
    """Waiting and unknown calls, oldest first. A person's key gets those that still wait for their answer."""
    service = service_of(request)
    is_personal = "approve" in key.scopes and "delegate" not in key.scopes

    def shown(tx: Transaction, call: CallRow) -> Call | None:
        if is_personal and not awaits(call, key.user):
            return None
        policy = service.apps.policy_for(tx, call)
        return None if is_personal and not policy.serves(key.user, call.tenant) else view_for(tx, key, call, policy)

    def listed(tx: Transaction) -> list[Call]:
        calls = [call for call in queries.open_calls(tx, key.tenant) if call.state in PENDING]
        return [view for call in calls if (view := shown(tx, call))]

    await sweep(service.runtime)
    return Json({"calls": [call.as_dict() for call in await service.ledger.read(listed)]})


@router.post("/calls/{call_id}/approve", response_model=Call)
async def approve(
    request: Request,
    key: ApproverOrRunner,
    call_id: str,
    body: shapes.ApprovalIn | None = None,
    retry: IdempotencyKey = None,
) -> Json:
    """Give one approval, or with a `run` key a user's confirmation. After the last, an agent's run goes on."""
    return Json((await answers.approve(request, key, call_id, retry, body or shapes.ApprovalIn())).as_dict())


@router.post("/calls/{call_id}/reject", response_model=Call)
async def reject(
    request: Request, key: Approver, call_id: str, body: shapes.Rejection | None = None, retry: IdempotencyKey = None
) -> Json:
    """Refuse a waiting call. The model is told `reason`, and never `note`."""
    body = body or shapes.Rejection()
    return Json((await answers.reject(request, key, call_id, retry, body, caller.approver(key, body.by))).as_dict())


@router.post("/calls/{call_id}/withdraw", response_model=Call)
async def withdraw(
    request: Request, key: Runner, call_id: str, body: shapes.Withdrawal | None = None, retry: IdempotencyKey = None
) -> Json:
    """Take a waiting call back, in the name of the user who caused it."""
    found, _ = await caller.visible_call(request, key, call_id)
    call = await answers.reject(request, key, call_id, retry, body or shapes.Withdrawal(), found.requester)
    return Json(call.as_dict())


@router.post("/calls/{call_id}/resolve", response_model=Call)
async def resolve(
    request: Request, key: Approver, call_id: str, body: shapes.Finding, retry: IdempotencyKey = None
) -> Json:
    """Say what became of an unknown call, after looking at the real system."""
    return Json((await answers.resolve(request, key, call_id, retry, body)).as_dict())


@router.post("/pause")
async def pause(request: Request, key: Approver, body: shapes.PauseIn, retry: IdempotencyKey = None) -> shapes.Pauses:
    """Stop tools on every instance: for your tenant, or for all tenants if you are staff."""
    await pauses.pause(request, key, retry, body)
    return await pauses.listed(request, key)


@router.post("/unpause")
async def unpause(
    request: Request, key: Approver, body: shapes.UnpauseIn, retry: IdempotencyKey = None
) -> shapes.Pauses:
    """Let paused tools run again. The agent's runs go on by themselves."""
    await pauses.unpause(request, key, retry, body)
    return await pauses.listed(request, key)


@router.get("/pauses")
async def list_pauses(request: Request, key: Approver) -> shapes.Pauses:
    """The pauses that hold for your tenant, or for any tenant if you are staff, oldest first."""
    return await pauses.listed(request, key)


@router.get("/audit", response_model=shapes.Events)
async def list_events(
    request: Request,
    key: Auditor,
    after: Annotated[int, Query(ge=0, le=2**53, description="The id of the last event that you have.")] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    tenant: str | None = None,
    user: str | None = None,
    tool: str | None = None,
    state: str | None = None,
    kind: str | None = None,
    run_id: str | None = None,
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
) -> Json:
    """A page of the audit log, oldest first."""
    matching = audit.Filter(
        tenant=caller.tenant_for(key, tenant),
        user=user,
        tool=tool,
        state=state,
        kind=kind,
        run_id=run_id,
        since=since.timestamp() if since else None,
        until=until.timestamp() if until else None,
    )
    events = await service_of(request).ledger.read(partial(matching.page, limit=limit, after=after))
    return Json({"events": [exports.as_dict(event) for event in events]})
