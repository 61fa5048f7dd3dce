"""Routes for a process manager and for Prometheus."""

from functools import partial

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse

from callgate.ledger import backlog
from callgate.ledger.migrate import version_of
from callgate.service import problems
from callgate.service.auth import Reader, api_router
from callgate.service.state import service_of
from callgate.telemetry import GAUGES

probes = APIRouter(tags=["health"], responses=problems.DOCUMENTED)
router = api_router("health")
_PROMETHEUS_TEXT = "text/plain; version=0.0.4"


@probes.get("/healthz")
@probes.head("/healthz", include_in_schema=False)
async def health(request: Request) -> dict[str, str]:
    """200 while the ledger can be read and the service is not shutting down, else 503."""
    service = service_of(request)
    if service.worker.is_stopping:
        raise problems.Stopping
    await service.ledger.read(version_of)
    return {"status": "ok"}


@probes.get("/livez")
@probes.head("/livez", include_in_schema=False)
async def liveness() -> dict[str, str]:
    """200 while the process answers at all, even during a shutdown or an outage of the ledger."""
    return {"status": "ok"}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request, key: Reader) -> PlainTextResponse:
    """The number of waiting, unknown and deferred calls and the age of the oldest, in the text format of Prometheus."""
    backlogs = await service_of(request).ledger.read(partial(backlog.by_state, tenant=key.tenant))
    lines = []
    for gauge in GAUGES:
        name = gauge.name.replace(".", "_") + ("_seconds" if gauge.unit == "s" else "")
        lines += [f"# HELP {name} {gauge.description}", f"# TYPE {name} gauge"]
        for state, each in backlogs.items():
            lines.append(f'{name}{{state="{state}"}} {round(getattr(each, gauge.field), 3)}')
    return PlainTextResponse("\n".join([*lines, ""]), media_type=_PROMETHEUS_TEXT)
