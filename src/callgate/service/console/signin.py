"""Signing in with one's own key, and signing out."""

from starlette.responses import RedirectResponse, Response

from callgate.jsontext import storable
from callgate.ledger import Transaction, access
from callgate.service.console import identity
from callgate.service.console.site import Route, Visit, own_page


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
    if not identity.scopes_in_console(key):
        what = "only starts runs" if key.scopes == ("run",) else "is for a program"
        return await _form(visit, 403, wanted, f"That key {what}. Use one with the scope approve, audit or console.")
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
    return await visit.render("signin.html", status, next=own_page(wanted), problem=problem, elsewhere=elsewhere)


def _go_to(visit: Visit, wanted: str) -> Response:
    return RedirectResponse(visit.url(own_page(wanted)), 303)


ROUTES = (
    Route("GET", "/sign-in", None, form),
    Route("POST", "/sign-in", None, sign_in),
    Route("POST", "/sign-out", "any", sign_out),
)
