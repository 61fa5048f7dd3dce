"""The viewer's own answers, and what became of each call."""

from typing import Any

from starlette.responses import Response

from callgate.gate.recovery import sweep
from callgate.ledger import Transaction, inbox_queries
from callgate.service.console import following, listing
from callgate.service.console.several import chosen_ids
from callgate.service.console.site import Visit
from callgate.service.console.standing import Reader


async def show(visit: Visit) -> Response:
    viewer, before = visit.viewer, visit.number("before")
    tenant = None if visit.service.apps.is_staff_anywhere(viewer.user) else viewer.tenant
    await sweep(visit.service.runtime)

    def load(tx: Transaction) -> dict[str, Any]:
        events, cursor = inbox_queries.answers_by(tx, viewer.user.id, tenant, int(before or 0) or None, listing.PAGE)
        entries = {
            entry.event.id: (entry, standing)
            for standing in Reader(tx, visit).standings([event.call_id or "" for event in events])
            for entry in standing.entries
            if entry.is_answer
        }
        return {"answers": [entries[event.id] for event in events if event.id in entries], "cursor": cursor}

    return await visit.render("answers.html", **await visit.service.ledger.read(load), paged=before is not None)


async def outcomes(visit: Visit) -> Response:
    """Give a page's script the latest outcomes of the calls that it lists."""
    ids = chosen_ids(visit)

    def load(tx: Transaction) -> dict[str, Any]:
        reader = Reader(tx, visit)
        standings = reader.standings(ids)
        versions = [each.version for each in standings]
        return {"standings": standings, "version": following.page_version(reader, visit, [], versions)}

    found = await visit.service.ledger.read(load)
    if visit.is_current(found["version"]):
        return Response(status_code=204)
    return await visit.render("call_outcomes.html", **found)
