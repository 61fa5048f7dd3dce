"""The web console: server-rendered pages for the people who approve calls and read the audit log."""

from typing import TYPE_CHECKING

from fastapi import APIRouter

from callgate.service.console import audit, deferred, inbox, log_check, overview, pauses, runs, signin, site, time_zone
from callgate.service.console.site import Route, endpoint

if TYPE_CHECKING:
    from callgate.service.state import Service

_ROUTES = (
    Route("GET", "/static/{name}", None, site.static),
    *(
        route
        for pages in (signin, inbox, deferred, runs, audit, log_check, overview, pauses, time_zone)
        for route in pages.ROUTES
    ),
    Route("GET", "/{other:path}", "any", site.not_found),
)


def routes(service: "Service") -> APIRouter:
    """Return the console's pages, under `/console`."""
    router = APIRouter()
    for method, path, needs, page in _ROUTES:
        handler = endpoint(service, page, needs)
        router.add_api_route(f"/console{path}", handler, methods=[method], include_in_schema=False)
    return router
