"""One call at its own address."""

from typing import Any

from starlette.responses import Response

from callgate.gate.recovery import sweep
from callgate.ledger import Transaction
from callgate.service.console import following, listing
from callgate.service.console.site import Visit
from callgate.service.console.standing import Reader


async def show(visit: Visit) -> Response:
    await sweep(visit.service.runtime)
    return await render(visit)


async def render(visit: Visit, status: int = 200, problem: str | None = None) -> Response:
    """Draw the call as it is now. `problem` says why the answer that was just sent was not taken."""
    call_id = visit.request.path_params["call_id"]

    def load(tx: Transaction) -> dict[str, Any] | None:
        reader = Reader(tx, visit)
        standing = reader.standing(call_id)
        if visit.is_current(version := following.page_version(reader, visit, [], standing.version)):
            return None
        previous, following_id = (None, None) if visit.from_script else listing.neighbours(reader, standing.row)
        found = following.changed_cards(reader, visit, [call_id])
        return {**found, "standing": standing, "version": version, "previous": previous, "next": following_id}

    if (found := await visit.service.ledger.read(load)) is None:
        return Response(status_code=204)
    return await visit.render("call.html", status, **found, problem=problem, typed=visit.form)
