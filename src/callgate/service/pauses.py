"""Pausing tools over HTTP: who may, what they are shown, and what a retry does."""

from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import partial

from fastapi import Request

from callgate.errors import Conflict
from callgate.ledger import audit, queries
from callgate.ledger.access import KeyRow
from callgate.ledger.rows import PauseRow
from callgate.service import caller, shapes
from callgate.service.state import service_of
from callgate.service.visibility import sees

_MOST_EVENTS = 1000


async def pause(request: Request, key: KeyRow, retry: str | None, body: shapes.PauseIn) -> None:
    """Pause tools. A retry leaves out those that it has paused before, since someone may have unpaused them."""
    service, by, tools = service_of(request), caller.approver(key, body.by), body.names
    if since := (await caller.attempt(request, key, retry, body.model_dump())).first_seen_at:
        own = audit.Filter(tenant=by.tenant or "", user=by.id, kind="pause", since=since)
        events = await service.ledger.read(partial(own.page, limit=_MOST_EVENTS, after=0))
        done = {event.tool for event in events if event.outcome == "paused"}
        tools = [name for name in tools if name not in done]
    if tools:
        await service.apps.pause(tools, by, body.reason)


async def unpause(request: Request, key: KeyRow, retry: str | None, body: shapes.UnpauseIn) -> None:
    """Unpause tools. A retry never lifts a pause that began after the request first came."""
    service, by = service_of(request), caller.approver(key, body.by)
    if since := (await caller.attempt(request, key, retry, body.model_dump())).first_seen_at:
        for each in await service.ledger.read(partial(queries.pauses, tenant=by.tenant or "")):
            if each.created_at > since and any(fnmatchcase(each.tools, name) for name in body.names):
                raise Conflict(f"{each.tools!r} has been paused again since. To lift that, use a new Idempotency-Key.")
    await service.apps.unpause(body.names, by)
    service.worker.wake()


async def listed(request: Request, key: KeyRow) -> shapes.Pauses:
    """Return the pauses that hold for the tenants that a key reaches."""
    service = service_of(request)
    rows = await service.ledger.read(partial(queries.pauses, tenant=key.tenant))
    shown = (
        row for row in rows if row.everywhere or any(sees(key, row.tenant, each) for each in service.apps.policies)
    )
    return shapes.Pauses(pauses=list(map(_view, shown)))


def _view(row: PauseRow) -> shapes.Pause:
    return shapes.Pause(
        tools=row.tools,
        tenant=row.tenant or None,
        all_tenants=bool(row.everywhere),
        by=row.paused_by,
        reason=row.reason,
        created_at=datetime.fromtimestamp(row.created_at, UTC),
    )
