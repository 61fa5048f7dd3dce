"""The inbox of waiting and unknown calls, and the routes of the pages on which they are answered."""

from dataclasses import asdict
from typing import Any

from starlette.responses import Response

from callgate.gate.recovery import sweep
from callgate.ledger import Transaction
from callgate.service.console import answering, call_page, changing, following, listing, own_answers, several
from callgate.service.console.listing import Filters, Place
from callgate.service.console.site import Route, Visit
from callgate.service.console.standing import Reader


async def show(visit: Visit) -> Response:
    filters, after, before = Filters.of(visit), Place.read(visit.query("after")), Place.read(visit.query("before"))
    await sweep(visit.service.runtime)

    def load(tx: Transaction) -> dict[str, Any] | None:
        reader = Reader(tx, visit)
        calls = listing.listed(reader)
        marks = sorted((call.id, call.state, call.approvals or "", call.expires_at or 0) for call in calls)
        if visit.is_current(version := following.page_version(reader, visit, list(following.followed(visit)), marks)):
            return None
        places = filters.apply(reader, calls)
        page = listing.page_of(places, after, before)
        return {
            **following.changed_cards(reader, visit, page.ids),
            "version": version,
            "page": page,
            "total": len(calls),
            "theirs": sum(map(reader.may_answer, calls)),
            "matching": len(places),
            "tools": sorted({call.tool for call in calls}),
            "tenants": sorted({call.tenant for call in calls} - {""}),
        }

    if (found := await visit.service.ledger.read(load)) is None:
        return Response(status_code=204)
    choices = {"kinds": listing.KINDS, "orders": listing.ORDERS}
    return await visit.render("inbox.html", **found, **choices, filters=filters, query=asdict(filters))


ROUTES = (
    Route("GET", "", "any", show),
    Route("GET", "/", "any", show),
    Route("GET", "/calls/{call_id}", "any", call_page.show),
    Route("POST", "/calls/{call_id}", "approve", answering.answer),
    Route("GET", "/calls/{call_id}/change", "approve", changing.show),
    Route("POST", "/calls/{call_id}/change", "approve", changing.change),
    Route("GET", "/several", "approve", several.review),
    Route("POST", "/several", "approve", several.answer),
    Route("GET", "/answers", "any", own_answers.show),
    Route("GET", "/outcomes", "any", own_answers.outcomes),
)
