"""Giving the keyed calls of ledger format 1 their plain keys. A migration can't, since only a tool knows its key."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from callgate.jsontext import loads
from callgate.ledger.ledger import Ledger
from callgate.ledger.sql import Statement, Transaction

PlainKey = Callable[[dict[str, Any], str], str | None]
_MISSING = "FROM callgate_calls WHERE business_key IS NOT NULL AND plain_key IS NULL"


def fill_in(ledger: Ledger, tools: Mapping[str, PlainKey]) -> None:
    """Store the plain key of each of these tools' calls that has none, a page at a time."""
    for tool in ledger.read_blocking(_tools_with_missing) & tools.keys() if tools else ():
        while ledger.write_blocking(partial(_fill_page, tool=tool, plain_key=tools[tool])):
            pass


def _tools_with_missing(tx: Transaction) -> set[str]:
    return {tool for (tool,) in tx.tuples(f"SELECT DISTINCT tool {_MISSING}")}


def _fill_page(tx: Transaction, tool: str, plain_key: PlainKey) -> bool:
    rows = tx.tuples(f"SELECT id, tenant, arguments, business_key {_MISSING} AND tool = ? LIMIT 500", tool)
    for call_id, tenant, arguments, exact in sorted(rows):
        plain = plain_key(loads(arguments), tenant) if arguments else exact  # A purged call has only its digest.
        tx.queue(Statement("UPDATE callgate_calls SET plain_key = ? WHERE id = ?", [plain, call_id]))
    return bool(rows)
