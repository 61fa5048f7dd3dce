"""Routes for what a person has to look at, their answers, and the audit log."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated

from fastapi import Query, Request
from pydantic import AwareDatetime

from callgate.errors import Conflict, NotPermitted
from callgate.gate import Call, approvals
from callgate.gate.answers import awaits
from callgate.gate.recovery import sweep
from callgate.gate.states import PENDING, Cause
from callgate.gate.views import call_view
from callgate.ledger import Transaction, audit, exports, queries
from callgate.ledger.access import KeyRow
from callgate.ledger.rows import CallRow
from callgate.service import caller, shapes
from callgate.service.auth import AnyKey, Approver, Auditor, Runner, api_router
from callgate.service.caller import IdempotencyKey
from callgate.service.shapes import Json
from callgate.service.state import service_of
from callgate.service.visibility import for_customer, may_read, refuse_stranger
from callgate.user import User

router = api_router("approvals")


@router.get("/pending", response_model=shapes.Calls)
async def list_pending(request: Request, key: AnyKey) -> Json:
    """Waiting and unknown calls, oldest first. An approver's key gets those that it may answer."""
    service = service_of(request)
    is_personal = "approve" in key.scopes and "delegate" not in key.scopes

    def listed(tx: Transaction) -> list[CallRow]:
        calls = [call for call in queries.open_calls(tx, key.tenant) if call.state in PENDING]
        if is_personal:
            return [call for call in calls if policy.serves(key.user, call.tenant) and awaits(call, key.user)]
        return [call for call in calls if may_read(tx, key, call, policy)]

    policy = service.runtime.policy
    await sweep(service.runtime)
    return Json({"calls": [call_view(call).as_dict() for call in await service.ledger.read(listed)]})


@router.post("/calls/{call_id}/approve", response_model=Call)
async def approve(
    request: Request, key: Approver, call_id: str, body: shapes.Answer | None = None, retry: IdempotencyKey = None
) -> Json:
    """Let a waiting call run once. An agent's run then goes on by itself."""
    body = body or shapes.Answer()
    by = caller.approver(key, body.by)

    def is_given(call: Call) -> bool:
        return call.approver == by.id and call.state != "rejected"

    def give(first_seen_at: float | None) -> Awaitable[Call]:
        return approvals.approve(service_of(request).runtime, call_id, by, body.reason, seen_at=first_seen_at)

    return await _answer(request, key, call_id, retry, body, by, give, is_given)


@router.post("/calls/{call_id}/reject", response_model=Call)
async def reject(
    request: Request, key: Approver, call_id: str, body: shapes.Answer | None = None, retry: IdempotencyKey = None
) -> Json:
    """Refuse a waiting call. The model is told `reason`."""
    body = body or shapes.Answer()
    return await _reject(request, key, call_id, retry, body, caller.approver(key, body.by))


@router.post("/calls/{call_id}/withdraw", response_model=Call)
async def withdraw(
    request: Request, key: Runner, call_id: str, body: shapes.Withdrawal | None = None, retry: IdempotencyKey = None
) -> Json:
    """Take a waiting call back, in the name of the user who caused it."""
    found = await caller.visible_call(request, key, call_id)
    by = User(found.user_id, tenant=found.tenant or None)
    return await _reject(request, key, call_id, retry, body or shapes.Withdrawal(), by)


@router.post("/calls/{call_id}/resolve", response_model=Call)
async def resolve(
    request: Request, key: Approver, call_id: str, body: shapes.Finding, retry: IdempotencyKey = None
) -> Json:
    """Say what became of an unknown call, after looking at the real system."""
    by = caller.approver(key, body.by)

    def is_given(call: Call) -> bool:
        return call.cause == Cause.RESOLVED and call.state == ("done" if body.happened else "failed")

    def give(first_seen_at: float | None) -> Awaitable[Call]:
        return service_of(request).gate.resolve(call_id, by, body.happened, body.reason)

    return await _answer(request, key, call_id, retry, body, by, give, is_given)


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


async def _reject(
    request: Request, key: KeyRow, call_id: str, retry: str | None, body: shapes.Withdrawal, by: User
) -> Json:
    def is_given(call: Call) -> bool:
        return call.approver == by.id and call.state == "rejected"

    def give(first_seen_at: float | None) -> Awaitable[Call]:
        return service_of(request).gate.reject(call_id, by, body.reason)

    return await _answer(request, key, call_id, retry, body, by, give, is_given)


async def _answer(
    request: Request,
    key: KeyRow,
    call_id: str,
    retry: str | None,
    body: shapes.Withdrawal,
    by: User,
    give: Callable[[float | None], Awaitable[Call]],
    is_given: Callable[[Call], bool],
) -> Json:
    """A second answer is a conflict, unless it is a retry of the request that gave the first."""
    service = service_of(request)
    attempt = await caller.attempt(request, key, retry, body.model_dump())
    found = await service.ledger.read(lambda tx: queries.call(tx, call_id))
    refuse_stranger(found, by, service.runtime.policy)
    is_hidden = not await caller.is_readable(request, key, found)
    if is_hidden and by.id != key.name and found.tenant == (by.tenant or ""):  # A delegate, naming the call's user.
        raise NotPermitted("This call is not one that this key may answer.")
    try:
        call = await give(attempt.first_seen_at)
    except Conflict:
        if not (attempt.first_seen_at and is_given(call := await service.gate.get_call(call_id))):
            raise
    service.go_on(call.run_id)
    return Json((for_customer(call) if is_hidden else call).as_dict())
