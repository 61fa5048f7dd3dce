"""Signing in with one's own key, and signing out."""

import re

from starlette.responses import RedirectResponse, Response

from callgate.jsontext import storable
from callgate.ledger import Transaction, access
from callgate.service.console import identity
from callgate.service.console.site import Route, Visit

# No part of the path may lead upward, which a browser also takes `%2e%2e` to do.
_PAGE = re.compile(r"(?!/sign-)(/(?!(\.|%2e){1,2}([/?]|$))[\w%:@~.-]+)*/?(\?[!-~]*)?", re.ASCII | re.IGNORECASE)


async def form(visit: Visit) -> Response:
    wanted = visit.request.query_params.get("next", "")
    if await identity.viewer_of(visit.service, visit.request):
        return _go_to(visit, wanted)
    return await _form(visit, 200, wanted, None)


async def sign_in(visit: Visit) -> Response:
    ledger, wanted = visit.service.ledger, visit.form.get("next", "")
    given = storable(visit.form.get("key", "")).strip()
    key = await ledger.read(lambda tx: access.authenticate(tx, given))
    if key is None:
        return await _form(visit, 401, wanted, "That key is unknown, expired or revoked.")
    if not {"approve", "audit"} & set(key.scopes):
        return await _form(visit, 403, wanted, "That key only starts runs. Use one with the scope approve or audit.")
    # A new secret, since someone else may have planted the old one.
    old, new = visit.secret, identity.new_secret()

    def start(tx: Transaction) -> None:
        access.end_session(tx, old)
        access.start_session(tx, new, key.id)

    await ledger.write(start)
    visit.secret = new
    return _go_to(visit, wanted)


async def sign_out(visit: Visit) -> Response:
    old = visit.secret
    await visit.service.ledger.write(lambda tx: access.end_session(tx, old), durable=True)
    visit.secret = identity.new_secret()
    return RedirectResponse(visit.url("/sign-in"), 303)


async def _form(visit: Visit, status: int, wanted: str, problem: str | None) -> Response:
    elsewhere = bool(visit.service.identify or visit.service.user_header)
    return await visit.render("signin.html", status, next=_ours(wanted), problem=problem, elsewhere=elsewhere)


def _go_to(visit: Visit, wanted: str) -> Response:
    return RedirectResponse(visit.url(_ours(wanted)), 303)


def _ours(wanted: str) -> str:
    """Return `wanted` if it is an address within the console, or else that of the inbox."""
    return wanted if _PAGE.fullmatch(wanted) else ""


ROUTES = (
    Route("GET", "/sign-in", None, form),
    Route("POST", "/sign-in", None, sign_in),
    Route("POST", "/sign-out", "any", sign_out),
)
