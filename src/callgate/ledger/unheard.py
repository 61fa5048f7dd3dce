"""Writes whose caller stopped listening. The next process answers the same request with their outcome."""

from collections.abc import Iterable

from callgate.jsontext import digest, loads
from callgate.ledger.sql import Statement, Transaction
from callgate.ledger.state import ConversationKey


def mark_unheard(tx: Transaction, run_ids: Iterable[str]) -> None:
    tx.send(*(Statement("UPDATE callgate_calls SET told = 'running' WHERE run_id = ?", [run]) for run in run_ids))


def find_unheard(tx: Transaction, key: ConversationKey, tool: str, arguments: object, seconds: float) -> str | None:
    """Return the run of a marked call with these arguments that began within the last `seconds`."""
    found = tx.tuples(
        "SELECT run_id, given FROM callgate_calls WHERE tenant = ? AND conversation = ? AND told IS NOT NULL "
        "AND told = 'running' AND reply IS NULL AND user_id = ? AND tool = ? AND given IS NOT NULL "
        f"AND coalesce(started_at, created_at) > {tx.clock} - ?",
        *(key.tenant, key.conversation, key.user_id, tool, seconds),
    )
    return next((run_id for run_id, given in found if digest(loads(given)) == digest(arguments)), None)


def clear_unheard(tx: Transaction, run_id: str) -> None:
    tx.execute("UPDATE callgate_calls SET told = NULL WHERE run_id = ?", run_id)
