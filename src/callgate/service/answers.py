"""Giving an answer that came over HTTP: in whose name a key may give it, and what a retry of it gets."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import Request

from callgate.errors import Conflict, NotPermitted
from callgate.gate import Call, approvals
from callgate.gate.runtime import Runtime
from callgate.gate.states import Cause, State
from callgate.gate.views import call_view
from callgate.ledger import Transaction, queries
from callgate.ledger.access import KeyRow
from callgate.ledger.rows import CallRow
from callgate.policy.asks import is_requester, read_approvals
from callgate.service import caller, shapes
from callgate.service.state import service_of
from callgate.service.visibility import calls_replaced_by, for_customer, is_to_confirm, may_read, refuse_stranger
from callgate.user import User

_ONLY_CONFIRMS = (
    "Approving needs a key with the scope 'approve'. A key with the scope 'run' only confirms a call that asks its own "
    "user, named in `by` with their tenant, and changes no arguments."
)
_NOT_FOR_THE_USER = (
    "A key with the scope 'delegate' can't confirm or change a call in the name of the user who caused it. "
    "Send their confirmation with the application's 'run' key."
)

Give = Callable[[Runtime, CallRow, float | None], Awaitable[Call]]
"""Gives an answer to the call as it was found, at its gate. For a retry, it also gets when the request first came."""
FindGiven = Callable[[Transaction, CallRow, float], CallRow | None]
"""Returns the call to answer a retry with, if the request that came at that time has taken effect."""


async def approve(request: Request, key: KeyRow, call_id: str, retry: str | None, body: shapes.ApprovalIn) -> Call:
    only_confirms = "approve" not in key.scopes
    by = await _confirming_user(request, key, call_id, body) if only_confirms else caller.approver(key, body.by)

    def give(runtime: Runtime, found: CallRow, first_seen_at: float | None) -> Awaitable[Call]:
        times = [first_seen_at, body.asked_at.timestamp() if body.asked_at else None]
        if "delegate" in key.scopes and is_requester(by, found.requester):
            if is_to_confirm(found, by) or body.arguments is not None:
                raise NotPermitted(_NOT_FOR_THE_USER)
            times.append(found.asked_at or 0)  # If it asks again meanwhile, that may be for a confirmation.
        seen_at = min((time for time in times if time is not None), default=None)
        if only_confirms:
            return approvals.confirm(runtime, call_id, by, body.reason, seen_at=seen_at)
        return approvals.approve(runtime, call_id, by, body.reason, arguments=body.arguments, seen_at=seen_at)

    def find_given(tx: Transaction, call: CallRow, since: float) -> CallRow | None:
        if call.state == State.REPLACED and call.approver == by.id and body.arguments is not None:
            latest = queries.call(tx, call.repeats or "")
            made = next(each for each in (latest, *calls_replaced_by(tx, latest)) if each.replaces == call.id)
            return made if made.created_at >= since else None
        given = [each for each in read_approvals(call.approvals) if (each.by.id, each.by.tenant) == (by.id, by.tenant)]
        return call if any(each.time >= since for each in given) else None

    return await _answer(request, key, call_id, retry, body, by, give, find_given)


async def reject(
    request: Request, key: KeyRow, call_id: str, retry: str | None, body: shapes.Withdrawal, by: User
) -> Call:
    def give(runtime: Runtime, found: CallRow, first_seen_at: float | None) -> Awaitable[Call]:
        note = body.note if isinstance(body, shapes.Rejection) else None
        return approvals.reject(runtime, call_id, by, body.reason, note)

    def find_given(tx: Transaction, call: CallRow, since: float) -> CallRow | None:
        return call if call.approver == by.id and call.state == State.REJECTED else None

    return await _answer(request, key, call_id, retry, body, by, give, find_given)


async def resolve(request: Request, key: KeyRow, call_id: str, retry: str | None, body: shapes.Finding) -> Call:
    by = caller.approver(key, body.by)

    def give(runtime: Runtime, found: CallRow, first_seen_at: float | None) -> Awaitable[Call]:
        return approvals.resolve(runtime, call_id, by, body.happened, body.reason)

    def find_given(tx: Transaction, call: CallRow, since: float) -> CallRow | None:
        is_given = call.cause == Cause.RESOLVED and call.state == (State.DONE if body.happened else State.FAILED)
        return call if is_given else None

    return await _answer(request, key, call_id, retry, body, by, give, find_given)


async def _confirming_user(request: Request, key: KeyRow, call_id: str, body: shapes.ApprovalIn) -> User:
    """Return the user for whom an application confirms. Any roles that it names count for nothing."""
    if body.by is None or body.arguments is not None:
        raise NotPermitted(_ONLY_CONFIRMS)
    person = shapes.Person(id=body.by) if isinstance(body.by, str) else body.by
    user = User(person.id, tenant=caller.tenant_for(key, person.tenant))
    found, _ = await caller.visible_call(request, key, call_id)
    if not is_to_confirm(found, user):
        raise NotPermitted(_ONLY_CONFIRMS)
    return user


async def _answer(
    request: Request,
    key: KeyRow,
    call_id: str,
    retry: str | None,
    body: shapes.Withdrawal,
    by: User,
    give: Give,
    find_given: FindGiven,
) -> Call:
    """Give an answer. A second one is a conflict, unless it is a retry of the request that gave the first."""
    service = service_of(request)
    first_seen_at = (await caller.attempt(request, key, retry, body.as_asked())).first_seen_at

    def look(tx: Transaction) -> tuple[CallRow, Runtime, bool]:
        runtime = service.apps.runtime_for(tx, found := queries.call(tx, call_id))
        return found, runtime, may_read(tx, key, found, runtime.policy)

    def given_since(tx: Transaction, since: float) -> CallRow | None:
        return find_given(tx, queries.call(tx, call_id), since)

    found, runtime, is_readable = await service.ledger.read(look)
    refuse_stranger(found, by, runtime.policy)
    if not is_readable and by.id != key.name and is_requester(by, found.requester):  # A delegate names the call's user.
        raise NotPermitted(_NOT_FOR_THE_USER if is_to_confirm(found, by) else "This key may not answer this call.")
    try:
        call = await give(runtime, found, first_seen_at)
    except Conflict:
        if not (first_seen_at and (given := await service.ledger.read(partial(given_since, since=first_seen_at)))):
            raise
        call = call_view(given)
    service.go_on(call.run_id)
    return call if is_readable else for_customer(call)
