"""The web console: server-rendered pages for the people who approve calls and read the audit log."""

from typing import TYPE_CHECKING

from fastapi import APIRouter

from callgate.service.console import audit, inbox, overview, runs, signin, site
from callgate.service.console.site import endpoint

if TYPE_CHECKING:
    from callgate.service.state import Service

# What each path needs: None is open, and "any" is anyone who is signed in.
_ROUTES = (
    ("GET", "/static/{name}", None, site.static),
    ("GET", "/sign-in", None, signin.form),
    ("POST", "/sign-in", None, signin.sign_in),
    ("POST", "/sign-out", "any", signin.sign_out),
    ("GET", "", "any", inbox.show),
    ("GET", "/", "any", inbox.show),
    ("POST", "/calls/{call_id}", "approve", inbox.answer),
    ("GET", "/runs", "audit", runs.show_all),
    ("GET", "/runs/{run_id:path}", "any", runs.show),
    ("GET", "/audit", "audit", audit.show),
    ("GET", "/audit/export", "audit", audit.export),
    ("GET", "/overview", "audit", overview.show),
    ("GET", "/{other:path}", "any", site.not_found),
)


def routes(service: "Service") -> APIRouter:
    """The console's pages, under `/console`."""
    router = APIRouter()
    for method, path, needs, page in _ROUTES:
        handler = endpoint(service, page, needs)
        router.add_api_route(f"/console{path}", handler, methods=[method], include_in_schema=False)
    return router
