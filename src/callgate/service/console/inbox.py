"""The inbox of waiting and unknown calls, and the answers to them."""

import json
from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse, RedirectResponse, Response

from callgate.errors import ConfigError
from callgate.gate import approvals
from callgate.gate.recovery import sweep
from callgate.gate.views import Call, call_view
from callgate.jsontext import digest
from callgate.ledger import Transaction, queries, reports
from callgate.ledger.reports import Pending
from callgate.policy.asks import objection, read_asks
from callgate.service.console.identity import Viewer
from callgate.service.console.scrub import scrubber
from callgate.service.console.site import Route, Visit
from callgate.service.visibility import is_put_to, refuse_stranger
from callgate.user import User

_PAGE = 50
_SOURCES = 5
_SAID = {
    "approve": "You approved this call.",
    "reject": "You rejected this call.",
    "happened": "You recorded that it took effect.",
    "did-not-happen": "You recorded that it did not happen.",
}


@dataclass(frozen=True, slots=True)
class Card:
    key: str
    """Changes when the same call asks a new question."""
    call: Call
    actor: dict[str, Any]
    obstacle: str | None
    """Why the viewer may not answer."""
    may_withdraw: bool
    is_only_theirs_to_withdraw: bool
    """Whether the viewer sees it only as the user who caused it, and so gets no word that is meant for approvers."""
    read: list[tuple[str, str]]
    """The tool and text of untrusted results that the model had read."""
    more_read: int


async def show(visit: Visit) -> Response:
    viewer, page = visit.viewer, int(visit.number("page") or 1) or 1
    await sweep(visit.service.runtime)

    def load(tx: Transaction) -> dict[str, Any] | None:
        listed = _listed(tx, viewer)
        shown = listed[(page - 1) * _PAGE : page * _PAGE]
        version = digest([visit.secret, len(listed), *map(_key, shown)])
        if visit.is_current(version):
            return None
        cards = [_card(tx, viewer, call) for call in shown]
        return {"cards": cards, "total": len(listed), "version": version, "now": tx.now}

    if (found := await visit.service.ledger.read(load)) is None:
        return Response(status_code=204)
    return await visit.render("inbox.html", **found, page=page, more=found["total"] > page * _PAGE)


async def answer(visit: Visit) -> Response:
    gate, call_id, by = visit.service.gate, visit.request.path_params["call_id"], visit.viewer.user
    choice, reason = visit.form.get("answer", ""), visit.form.get("reason", "").replace("\r\n", "\n")
    if choice not in _SAID:
        raise ConfigError(f"The answer must be one of {', '.join(_SAID)}.")
    found = await visit.service.ledger.read(lambda tx: queries.call(tx, call_id))
    refuse_stranger(found, by)
    if choice == "approve":
        call = await approvals.approve(visit.service.runtime, call_id, by, reason, seen_at=_seen_at(visit))
    elif choice == "reject":
        call = await gate.reject(call_id, by, reason)
    else:
        call = await gate.resolve(call_id, by, choice == "happened", reason)
    visit.service.go_on(call.run_id)
    if visit.from_script:
        return JSONResponse({"message": _SAID[choice], "state": call.state})
    if "audit" not in visit.viewer.scopes and not is_put_to(found, by):
        return RedirectResponse(visit.url(), 303)
    # Not back to the inbox, where the next call's button would come to lie under the pointer.
    return RedirectResponse(visit.run_url(call.run_id), 303)


def _obstacle(viewer: Viewer, call: Pending) -> str | None:
    """Say why the viewer may not answer for a call. The gate decides again when they try."""
    if "approve" not in viewer.scopes:
        return "Your key may read calls, but not answer them."
    requester = User(call.user_id, tenant=viewer.user.tenant)
    return objection(read_asks(call.asks), viewer.user, requester, resolves=call.state == "unknown")


def _seen_at(visit: Visit) -> float | None:
    """Return when the answered card was drawn."""
    try:
        return float(visit.form["seen_at"]) if "seen_at" in visit.form else None
    except ValueError:
        raise ConfigError("The form is damaged. Load the page again.") from None


def _listed(tx: Transaction, viewer: Viewer) -> list[Pending]:
    """Those that the viewer may answer, then the others that they may see."""
    theirs, others = [], []
    for call in reports.pending(tx, viewer.tenant):
        if _obstacle(viewer, call) is None:
            theirs.append(call)
        elif "audit" in viewer.scopes or _may_withdraw(viewer, call):
            others.append(call)
    return theirs + others


def _may_withdraw(viewer: Viewer, call: Pending) -> bool:
    return "approve" in viewer.scopes and call.user_id == viewer.user.id and call.state == "waiting"


def _key(call: Pending) -> str:
    return f"{call.id}-{call.state}-{call.expires_at}"


def _card(tx: Transaction, viewer: Viewer, call: Pending) -> Card:
    row = queries.call(tx, call.id)
    obstacle = _obstacle(viewer, call)
    sources, more = reports.untrusted_before(tx, row, _SOURCES)
    scrub = scrubber([row, *sources])
    return Card(
        key=_key(call),
        call=call_view(row),
        actor=json.loads(queries.run(tx, row.run_id).actor),
        obstacle=obstacle,
        may_withdraw=_may_withdraw(viewer, call),
        is_only_theirs_to_withdraw=obstacle is not None and "audit" not in viewer.scopes,
        read=[(source.tool, scrub(call_view(source).output)) for source in sources],
        more_read=more,
    )


ROUTES = (
    Route("GET", "", "any", show),
    Route("GET", "/", "any", show),
    Route("POST", "/calls/{call_id}", "approve", answer),
)
