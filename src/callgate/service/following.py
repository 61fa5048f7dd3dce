"""Routes for following a run's events: with a key, or from the customer's browser with a token for one run."""

import secrets
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, HTTPException, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from callgate.agent import customer, following
from callgate.agent.cursor import audit_events_in
from callgate.errors import CallgateError, LedgerError
from callgate.gate.gate import runtime_of
from callgate.gate.states import Status
from callgate.jsontext import digest
from callgate.ledger import Transaction, access
from callgate.ledger.access import RequestRow
from callgate.service import caller, problems, sse
from callgate.service.auth import Reader, Runner, api_router
from callgate.service.shapes import Json
from callgate.service.state import service_of

_FOR_BROWSERS = "/customer/events"
_OVER = (Status.DONE, Status.STOPPED, Status.FAILED)
# Any page may read it: the token is all that opens it, and no cookie counts.
_BROWSER_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Headers": "Authorization, Cache-Control, Last-Event-ID",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}
_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"content": {sse.MEDIA_TYPE: {}}},
    204: {"description": "The run is over, and Last-Event-ID is that of its last event."},
}
_After = Annotated[str | None, Query(description="The id of the last event that the reader has had.")]
_LastEventId = Annotated[str | None, Header(alias="Last-Event-ID", description="The same. It goes before `after`.")]

router, _with_key = APIRouter(), api_router("runs")


class TokenIn(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    seconds: int = Field(default=3600, ge=1, le=24 * 3600, description="For how long the token works.")


class TokenOut(BaseModel):
    token: str
    path: str = Field(description="What to put after the service's address, for an `EventSource`.")
    expires_at: datetime


@_with_key.get("/runs/{run_id}/events", response_class=Response, responses=_STREAM)
async def follow_run(
    request: Request,
    key: Reader,
    run_id: str,
    after: _After = None,
    last_event_id: _LastEventId = None,
    view: Literal["full", "customer"] = "full",
) -> Response:
    """A run's events, from its start or after one of them, on any instance. The last is the run."""
    await caller.visible_run(request, key, run_id)

    async def is_allowed() -> bool:
        return await service_of(request).ledger.read(partial(access.active_key, key_id=key.id)) is not None

    return await _respond(request, run_id, after, last_event_id, is_allowed, for_customer=view == "customer")


@_with_key.post("/runs/{run_id}/tokens", response_model=TokenOut)
async def create_token(request: Request, key: Runner, run_id: str, body: TokenIn | None = None) -> Json:
    """A token with which the customer's browser reads this run's events, in the customer's form, and nothing else."""
    await caller.visible_run(request, key, run_id)
    token, seconds = f"cgf_{secrets.token_hex(32)}", (body or TokenIn()).seconds

    def store(tx: Transaction) -> float:
        following.find_place(tx, run_id, None)
        # Only its digest is stored, among the requests that are forgotten once they expire.
        access.remember_request(tx, RequestRow(_id_of(token), key.id, run_id, tx.now + seconds))
        return tx.now + seconds

    expires_at = datetime.fromtimestamp(await service_of(request).ledger.write(store), UTC).isoformat("T", "seconds")
    return Json({"token": token, "path": f"{_FOR_BROWSERS}?token={token}", "expires_at": expires_at})


@router.get(_FOR_BROWSERS, response_class=Response, responses={**_STREAM, **problems.DOCUMENTED}, tags=["runs"])
async def follow_as_customer(
    request: Request,
    token: Annotated[str, Query(description="Or send it as `Authorization: Bearer TOKEN`.")] = "",
    after: _After = None,
    last_event_id: _LastEventId = None,
) -> Response:
    """The events of the token's run, in the customer's form."""
    token = token or request.headers.get("authorization", "").partition(" ")[2].strip()
    find_run = partial(service_of(request).ledger.read, partial(_run_of, token=token))

    async def is_allowed() -> bool:
        return await find_run() is not None

    try:
        if (run_id := await find_run()) is None:
            detail = "The token is wrong or has expired. Get one from POST /v1/runs/{id}/tokens. A key won't do here."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        response = await _respond(request, run_id, after, last_event_id, is_allowed, for_customer=True)
    except LedgerError:  # An EventSource gives up at an error, and tries again after an empty stream.
        response = Response(media_type=sse.MEDIA_TYPE)
    except (HTTPException, CallgateError) as error:
        response = problems.respond(request, error)
    response.headers.update(_BROWSER_HEADERS)
    return response


@router.options(_FOR_BROWSERS, include_in_schema=False)
async def allow_any_page() -> Response:
    return Response(status_code=204, headers=_BROWSER_HEADERS)


router.include_router(_with_key)


async def _respond(
    request: Request,
    run_id: str,
    after: str | None,
    last_event_id: str | None,
    is_allowed: Callable[[], Awaitable[bool]],
    *,
    for_customer: bool,
) -> Response:
    # An EventSource keeps its first URL as it connects again, so the header is the newer of the two.
    service, after = service_of(request), last_event_id or after
    run, _ = await service.ledger.read(lambda tx: following.find_place(tx, run_id, after))
    if run.status in _OVER and run.due_at is None and audit_events_in(last_event_id or "") == run.events:
        return Response(status_code=204)  # This tells an EventSource to stop.
    follow = customer.follow if for_customer else following.follow
    return sse.relay(service.worker, follow(runtime_of(service.apps.gate_of(run)), run_id, after), is_allowed)


def _run_of(tx: Transaction, token: str) -> str | None:
    """Return the id of a token's run, while both the token and the key that made it are good."""
    found = tx.row(RequestRow, "WHERE id = ? AND expires_at > ?", _id_of(token), tx.now)
    return found.ref if found and access.active_key(tx, found.fingerprint) else None


def _id_of(token: str) -> str:
    return digest(["follow", token])
