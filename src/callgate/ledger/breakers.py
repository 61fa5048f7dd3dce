"""Circuit breakers: one for each tenant and tool, shared by all processes. A healthy tool has no row."""

from callgate.ledger.queries import where
from callgate.ledger.rows import BreakerRow
from callgate.ledger.transaction import Transaction

_KEY = "WHERE tenant = ? AND tool = ?"


def find(tx: Transaction, tenant: str, tool: str) -> BreakerRow | None:
    return tx.get(BreakerRow, tenant, tool)


def opened(tx: Transaction, tenant: str | None = None) -> list[BreakerRow]:
    sql, values = where({"tenant = ?": tenant, "open_until > ?": 0})
    return tx.view(BreakerRow, sql, *values)


def claim_probe(tx: Transaction, breaker: BreakerRow, seconds: float) -> bool:
    """Once the cool-down is over, let one call through, and hold the others back for `seconds` more."""
    sql = f"UPDATE callgate_breakers SET open_until = ? {_KEY} AND open_until <= ?"
    return breaker.open_until <= tx.now and tx.execute(sql, tx.now + seconds, breaker.tenant, breaker.tool, tx.now) > 0


def count_outage(tx: Transaction, tenant: str, tool: str, threshold: int, cooldown: float) -> bool:
    """Whether this outage opened the breaker."""
    ((failures, open_until),) = tx.tuples(
        "INSERT INTO callgate_breakers VALUES (?, ?, 1, 0) ON CONFLICT (tenant, tool) "
        "DO UPDATE SET failures = callgate_breakers.failures + 1 RETURNING failures, open_until",
        *(tenant, tool),
    )
    if failures >= threshold:
        tx.execute(f"UPDATE callgate_breakers SET open_until = ? {_KEY}", tx.now + cooldown, tenant, tool)
    return bool(failures >= threshold and not open_until)


def reset(tx: Transaction, tenant: str, tool: str) -> bool:
    """Whether it had been open."""
    breaker = find(tx, tenant, tool)
    return bool(breaker and tx.execute(f"DELETE FROM callgate_breakers {_KEY}", tenant, tool) and breaker.open_until)
