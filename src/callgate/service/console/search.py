"""Reading the tenant of a search, and filling one page of it stretch by stretch."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from callgate.ledger import Transaction
from callgate.ledger.reports import Stretch
from callgate.service.console.site import Visit

R = TypeVar("R")
PAGE = 50
PATIENCE = 1.0
"""After this many seconds a page shows what it has, with a link that searches on."""
NO_TENANT = "(none)"
"""How the users who have no tenant are shown, and asked for."""


def tenant_of(visit: Visit) -> str | None:
    """Return the tenant to which a page is confined, or None. Only a viewer who spans them all may choose one."""
    if visit.viewer.only_tenant is not None:
        return visit.viewer.only_tenant
    return "" if (typed := visit.query("tenant")) == NO_TENANT else typed


async def page_of(visit: Visit, stretch: Callable[[Transaction, float | None, int], Stretch[R]]) -> Stretch[R]:
    def look(before: float | None, limit: int, tx: Transaction) -> Stretch[R]:
        return stretch(tx, before, limit)

    rows: list[R] = []
    cursor, deadline = visit.number("before"), time.monotonic() + PATIENCE
    while True:
        found = await visit.service.ledger.read(partial(look, cursor, PAGE - len(rows)))
        rows, cursor = rows + found.rows, found.cursor
        if cursor is None or len(rows) >= PAGE or time.monotonic() >= deadline:
            return Stretch(rows, cursor, found.reached)
