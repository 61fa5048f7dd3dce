"""What every page shares: the check of who is asking, the headers, the templates and the error page."""

import hashlib
import logging
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urlencode

import jinja2
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from callgate.blocking import in_thread
from callgate.errors import CallgateError, ConfigError, Conflict, LedgerError, NotFound, NotPermitted
from callgate.service.console import identity, wording, zones
from callgate.service.console.identity import Viewer

if TYPE_CHECKING:
    from callgate.service.state import Service

log = logging.getLogger("callgate")
_HERE = Path(__file__).parent
_STATIC = {"console.css": "text/css", "console.js": "text/javascript", "icon.svg": "image/svg+xml"}
STATUS_OF = {ConfigError: 400, NotPermitted: 403, NotFound: 404, Conflict: 409}
_MAX_QUERY = 500
_MAX_FIELDS = 500
_PAGE = re.compile(r"(?!/sign-)(/(?!(\.|%2e){1,2}([/?]|$))[\w%:@~.-]+)*/?(\?[!-~]*)?", re.ASCII | re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(slots=True)
class Visit:
    """One request to the console."""

    service: "Service"
    request: Request
    secret: str
    signed_in: Viewer | None = None
    form: dict[str, str] = field(default_factory=dict)

    @property
    def viewer(self) -> Viewer:
        assert self.signed_in, "Only an open page is reached without signing in."
        return self.signed_in

    @property
    def from_script(self) -> bool:
        return self.request.headers.get("x-requested-with") == "console"

    @property
    def zone(self) -> tzinfo:
        return zones.of_reader(self.request)

    @property
    def here(self) -> str:
        """The address of this page within the console, to come back to. It is empty for a POST."""
        if self.request.method != "GET":
            return ""
        path = quote(self.request.scope["path"]).removeprefix(self.url()).removeprefix("/console")
        return f"{path}?{self.request.url.query}".rstrip("?")

    def url(self, path: str = "", /, **query: Any) -> str:
        """A link to one of our pages, wherever the application is mounted."""
        given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
        return f"{quote(self.request.scope.get('root_path', '').rstrip('/'))}/console{path}{'?' * bool(given)}{given}"

    def run_url(self, run_id: str) -> str:
        return self.url(f"/runs/{quote(run_id, safe='')}")

    def call_url(self, call_id: str) -> str:
        return self.url(f"/calls/{quote(call_id, safe='')}")

    def query(self, name: str) -> str | None:
        value = self.request.query_params.get(name, "").strip()
        if len(value) > _MAX_QUERY:
            raise ConfigError(f"{name} may have at most {_MAX_QUERY} characters.")
        return value or None

    def number(self, name: str) -> float | None:
        try:
            if (text := self.query(name)) is None or 0 <= float(text) < 1e15:
                return None if text is None else float(text)
        except ValueError:
            pass
        raise ConfigError(f"{name} must be a number, as in the page's own links.")

    def time(self, name: str, *, is_end: bool = False) -> float | None:
        """Read a time from the query: in the zone that its form named as `zone`, or else in the reader's."""
        if (text := self.query(name)) is None:
            return None
        return zones.read_time(name, text, zones.named(self.query("zone")) or self.zone, is_end=is_end)

    def set_cookie(self, response: Response, name: str, value: str, *, seconds: int | None = None) -> None:
        request = self.request
        forwarded = self.service.from_trusted_proxy(request) and request.headers.get("x-forwarded-proto") == "https"
        secure = forwarded or request.scope["scheme"] == "https"
        response.set_cookie(name, value, seconds, path=self.url(), secure=secure, httponly=True, samesite="lax")

    def is_current(self, version: str) -> bool:
        """Whether the page's script asks for what it shows already."""
        return self.request.headers.get("x-console-version") == version

    async def render(self, template: str, status: int = 200, /, **values: Any) -> Response:
        shared: dict[str, Any] = {"url": self.url, "run_url": self.run_url, "call_url": self.call_url}
        shared |= {"viewer": self.signed_in, "assets": _asset_version(), "csrf": identity.csrf_token(self.secret)}
        follows_browser = self.signed_in and self.request.method == "GET" and not zones.chosen(self.request)
        shared |= {"zone_name": str(self.zone), "follows_browser": follows_browser, "this_page": self.here}
        # In a thread: arguments of a megabyte would hold up the runs on this loop.
        return HTMLResponse(await in_thread(_render, template, shared | values, self.zone), status)


def own_page(wanted: str) -> str:
    """Return `wanted` if it is an address within the console, or else that of the inbox."""
    return wanted if _PAGE.fullmatch(wanted) else ""


def _render(template: str, values: dict[str, Any], zone: tzinfo) -> str:
    zones.of_page.set(zone)
    return _templates().get_template(template).render(values)


Page = Callable[[Visit], Awaitable[Response]]


class Route(NamedTuple):
    method: str
    path: str
    needs: str | None
    """A scope. None is open to all, and "any" to anyone who is signed in."""
    page: Page


def endpoint(service: "Service", page: Page, needs: str | None) -> Callable[[Request], Awaitable[Response]]:
    async def respond(request: Request) -> Response:
        brought = identity.secret_of(request)
        visit = Visit(service, request, brought or identity.new_secret())
        try:
            response = await _admit(visit, needs) or await page(visit)
        except Exception as error:
            response = await _failure(visit, error)
        # A refused POST may be another site's, which comes without our cookie and must not replace it.
        is_page = request.method == "GET" and isinstance(response, HTMLResponse)
        if visit.secret != brought and (is_page or (brought and response.status_code == 303)):
            visit.set_cookie(response, identity.COOKIE, visit.secret)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    return respond


async def _admit(visit: Visit, needs: str | None) -> Response | None:
    request = visit.request
    if needs:
        visit.signed_in = await identity.viewer_of(visit.service, request)
        if visit.signed_in is None:
            return _to_sign_in(visit)
    if request.method == "POST":
        async with request.form(max_files=0, max_fields=_MAX_FIELDS) as form:
            visit.form = {name: str(value) for name, value in form.items()}
        identity.check_csrf(visit.service, request, visit.form.get("csrf", ""))
    if needs not in (None, "any") and needs not in visit.viewer.scopes:
        role = "" if visit.viewer.has_session else f", or the role {identity.AUDITOR}"
        raise NotPermitted(f"This needs a key with the scope {needs}{role}.")
    return None


def _to_sign_in(visit: Visit) -> Response:
    if visit.from_script:
        return JSONResponse({"message": "You are signed out. Sign in again in another tab, then retry."}, 401)
    return RedirectResponse(visit.url("/sign-in", next=visit.here), 303)


async def _failure(visit: Visit, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):  # Also how `identify` sends someone to the host's own sign-in.
        status, message, headers = error.status_code, str(error.detail), error.headers
    elif isinstance(error, CallgateError) and type(error) in STATUS_OF:
        status, message = STATUS_OF[type(error)], str(error)
    elif isinstance(error, LedgerError):
        log.error("The console could not use the ledger: %s", error)
        status, message = 503, "The ledger can't be reached. Try again in a moment."
    else:
        log.error("A page of the console failed.", exc_info=error)
        status, message = 500, "Something went wrong. The cause is in the service's log."
    if visit.from_script:
        return JSONResponse({"message": wording.spelt_out(message)}, status)
    title, typed = HTTPStatus(status).phrase, [text for name in ("reason", "note") if (text := visit.form.get(name))]
    response = await visit.render("error.html", status, title=title, message=message, typed=typed)
    response.headers.update(headers or {})
    return response


async def static(visit: Visit) -> Response:
    name = visit.request.path_params["name"]
    if name not in _STATIC:
        raise NotFound("There is no such file.")
    return Response(_asset(name), media_type=_STATIC[name], headers={"Cache-Control": "max-age=86400"})


async def not_found(visit: Visit) -> Response:
    raise NotFound("There is no such page.")


@cache
def _asset(name: str) -> bytes:
    """Return a static file, followed by the files of its kind that belong to single pages."""
    main = _HERE / "static" / name
    return b"\n".join(path.read_bytes() for path in [main, *sorted(set(main.parent.glob(f"*{main.suffix}")) - {main})])


@cache
def _asset_version() -> str:
    return hashlib.sha256(b"".join(map(_asset, _STATIC))).hexdigest()[:10]


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        finalize=wording.spelt_out,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(wording.FILTERS | zones.FILTERS)
    return environment
