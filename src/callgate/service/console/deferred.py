"""The list of deferred calls, and the search for a call by its reference."""

from functools import cache, partial
from typing import Any

from starlette.responses import Response

from callgate.errors import ConfigError
from callgate.gate.conversation_secrets import conversation_scrubber, scrubbed_call
from callgate.gate.recovery import sweep
from callgate.gate.views import call_view
from callgate.ledger import Transaction, inbox_queries
from callgate.ledger.deferred_queries import DeferredFilter
from callgate.service.console.search import PAGE, tenant_of
from callgate.service.console.site import Route, Visit

_FILTERS = ("reference", "user", "tenant", "tool")


async def show(visit: Visit) -> Response:
    filters, after_id = {name: visit.query(name) for name in _FILTERS}, visit.query("after")
    if not visit.viewer.sees_all_tenants:
        filters["tenant"] = None
    matching, reference = DeferredFilter(tenant_of(visit), filters["user"], filters["tool"]), filters["reference"]
    await sweep(visit.service.runtime)

    def load(tx: Transaction) -> dict[str, Any]:
        after = next(iter(inbox_queries.calls(tx, [after_id] if after_id else [])), None)
        if after_id and not (after and visit.viewer.sees(after.tenant)):
            raise ConfigError("That is no place in this list. Use the page's own links.")
        rows = matching.with_reference(tx, reference, PAGE + 1) if reference else matching.page(tx, PAGE + 1, after)
        scrubber_of = cache(partial(conversation_scrubber, tx))
        calls = [scrubbed_call(call_view(row), scrubber_of(row.tenant, row.conversation)) for row in rows]
        if reference:  # A match on a secret would let someone guess it.
            calls = [call for call in calls if call.reference == reference]
        backlog = None if reference else matching.backlog(tx)
        return {"calls": calls[:PAGE], "has_more": len(calls) > PAGE, "backlog": backlog, "now": tx.now}

    found = await visit.service.ledger.read(load)
    return await visit.render("deferred.html", **found, filters=filters, paged=after_id is not None)


ROUTES = (Route("GET", "/deferred", "audit", show),)
