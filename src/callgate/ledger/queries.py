"""Reading across conversations. None of these takes a lock or changes a row."""

from typing import Any

from callgate.errors import NotFound
from callgate.jsontext import storable
from callgate.ledger.rows import CallRow, ConversationRow, MessageRow, RunRow
from callgate.ledger.transaction import Transaction

# Spelt as in the partial index, or SQLite wouldn't use it.
OPEN = "state IN ('proposed', 'waiting', 'approved', 'running', 'unknown')"
COUNTED = "state IN ('running', 'done', 'no_effect', 'unknown')"


def where(filters: dict[str, Any]) -> tuple[str, list[Any]]:
    """A WHERE clause from conditions with one `?` each, less those whose value is None."""
    given = {sql: storable(v) if isinstance(v, str) else v for sql, v in filters.items() if v is not None}
    return "WHERE " + (" AND ".join(given) or "1 = 1"), list(given.values())


def run(tx: Transaction, run_id: str) -> RunRow:
    if found := tx.row(RunRow, "WHERE id = ?", storable(str(run_id))):
        return found
    raise NotFound(f"There is no run {run_id!r:.80}.")


def call(tx: Transaction, call_id: str) -> CallRow:
    if found := tx.row(CallRow, "WHERE id = ?", storable(str(call_id))):
        return found
    raise NotFound(f"There is no call {call_id!r:.80}.")


def conversation(tx: Transaction, tenant: str, name: str) -> ConversationRow | None:
    return tx.row(ConversationRow, "WHERE tenant = ? AND id = ?", tenant, name)


def calls_of(tx: Transaction, run_id: str) -> list[CallRow]:
    return tx.rows(CallRow, "WHERE run_id = ? ORDER BY position", run_id)


def messages(tx: Transaction, tenant: str, name: str, run_id: str | None = None) -> list[MessageRow]:
    sql, values = where({"tenant = ?": tenant, "conversation = ?": name, "run_id = ?": run_id})
    return tx.rows(MessageRow, f"{sql} ORDER BY position", *values)


def open_calls(tx: Transaction, tenant: str | None = None) -> list[CallRow]:
    sql, values = where({"tenant = ?": tenant})
    return sorted(tx.rows(CallRow, f"{sql} AND {OPEN}", *values), key=lambda c: (c.created_at, c.position))


def lapsed_calls(tx: Transaction) -> list[CallRow]:
    """Calls whose approval has run out or whose owner has died."""
    late = "(state = 'running' AND lease_until < ? OR state IN ('waiting', 'approved') AND expires_at <= ?)"
    return tx.rows(CallRow, f"WHERE {OPEN} AND {late}", tx.now, tx.now)


def due_runs(tx: Transaction) -> list[RunRow]:
    """The agent's runs whose owner has died, or whose wait is over."""
    return tx.rows(RunRow, "WHERE due_at IS NOT NULL AND due_at <= ? ORDER BY due_at", tx.now)


def recent_runs(
    tx: Transaction,
    limit: int,
    *,
    tenant: str | None = None,
    user: str | None = None,
    status: str | None = None,
    before: float | None = None,
) -> list[RunRow]:
    sql, values = where({"tenant = ?": tenant, "user_id = ?": user, "status = ?": status, "created_at < ?": before})
    return tx.rows(RunRow, f"{sql} ORDER BY created_at DESC LIMIT ?", *values, limit)
