"""Every error as problem+json (RFC 9457)."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from callgate.errors import CallgateError, ConfigError, Conflict, LedgerError, NotFound, NotPermitted
from callgate.jsontext import dumps
from callgate.service.shapes import Problem
from callgate.tools.arguments import format_path, printable

log = logging.getLogger("callgate")
MEDIA_TYPE = "application/problem+json"
_STATUSES = {NotPermitted: 403, NotFound: 404, Conflict: 409, ConfigError: 422}
_MOST_FAULTS = 10


class Stopping(HTTPException):
    def __init__(self) -> None:
        detail = "This instance is shutting down. Send the same request again, which repeats nothing."
        super().__init__(503, detail, {"Retry-After": "1"})


def describe(error: BaseException, run_id: str | None = None) -> dict[str, Any]:
    """Return the problem for an error. `run_id` names a run that may be in the ledger by now."""
    status, detail = _explain(error)
    members: dict[str, Any] = {}
    if isinstance(error, LedgerError) and (error.calls or run_id):
        # Not a 503, which clients and proxies send again by themselves.
        status, detail = 500, _after_start(error.calls, run_id)
        members = {"calls": list(error.calls), "run_id": run_id}
    return {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail, **members}


def respond(request: Request, error: Exception) -> Response:
    problem = describe(error, getattr(request.state, "callgate_run_id", None))
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(dumps(problem), problem["status"], headers, MEDIA_TYPE)


def _explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, str(error.detail)
    if isinstance(error, RequestValidationError):
        return 422, " ".join(_fault(found) for found in error.errors()[:_MOST_FAULTS])
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status, str(error)
    if isinstance(error, LedgerError):
        log.error("%s", error)  # It names the database, which is none of a caller's business.
        return 503, "The ledger can't be reached. Try again with the same Idempotency-Key."
    return 500, "Something went wrong in the service. Its log says what."


def _after_start(calls: Sequence[str], run_id: str | None) -> str:
    said = [f"The call {call_id} ran: read its outcome at /v1/calls/{call_id}." for call_id in calls]
    if run_id:
        said.append(f"The run {run_id} has started, and goes on by itself: read it at /v1/runs/{run_id}.")
    return f"The ledger failed after work had begun. {' '.join(said)} Don't ask for the same work anew."


def _fault(found: Mapping[str, Any]) -> str:
    # The value stays out: it may be a secret.
    return f"{format_path(found['loc'][1:] or found['loc'])}: {printable(found['msg'], 200).rstrip('.')}."


async def _handle(request: Request, error: Exception) -> Response:
    return respond(request, error)


HANDLERS: dict[Any, Any] = dict.fromkeys((HTTPException, RequestValidationError, CallgateError, Exception), _handle)
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    statuses: {"description": description, "content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
    for statuses, description in (("4XX", "The request is refused."), ("5XX", "The service can't work just now."))
}
