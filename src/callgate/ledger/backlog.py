"""How many calls wait for a person or for an outside system, and for how long the oldest has."""

from typing import NamedTuple

from callgate.ledger.queries import OPEN_UNDEFERRED, where
from callgate.ledger.sql import Statement, Transaction

STATES = ("waiting", "unknown", "deferred")
_SINCE = "coalesce(CASE state WHEN 'waiting' THEN asked_at ELSE started_at END, created_at)"
_INDEXED = (f"{OPEN_UNDEFERRED} AND state IN ('waiting', 'unknown')", "state = 'deferred'")


class Backlog(NamedTuple):
    """The calls in one state."""

    calls: int = 0
    oldest_seconds: float = 0.0
    """Since a waiting call last asked, or since any other started."""


def by_state(tx: Transaction, tenant: str | None = None) -> dict[str, Backlog]:
    """Measure a tenant's backlog, or with None that of all tenants."""
    of_tenant, values = where({"tenant = ?": tenant})
    select = f"SELECT state, count(*), min({_SINCE}) FROM callgate_calls {of_tenant}"
    results = tx.send(*(Statement(f"{select} AND {states} GROUP BY state", values) for states in _INDEXED))
    found = {state: Backlog(calls, max(tx.now - since, 0.0)) for each in results for state, calls, since in each.rows}
    return {state: found.get(state, Backlog()) for state in STATES}
