"""Giving the keyed calls of ledger format 1 their plain keys. A migration can't, since only a tool knows its key."""

from collections.abc import Callable
from functools import partial
from typing import Any

from callgate.jsontext import loads
from callgate.ledger.ledger import Ledger
from callgate.ledger.sql import Statement, Transaction

PlainKey = Callable[[dict[str, Any], str], str | None]
_MISSING = "FROM callgate_calls WHERE business_key IS NOT NULL AND plain_key IS NULL AND tool = ? LIMIT 500"


async def fill_in(ledger: Ledger, tool: str, plain_key: PlainKey) -> None:
    """Store the plain key of each of a tool's calls that has none, a page at a time."""
    while await ledger.read(lambda tx: tx.value(f"SELECT 1 {_MISSING}", tool)):
        await ledger.write(partial(_fill_page, tool=tool, plain_key=plain_key))


def _fill_page(tx: Transaction, tool: str, plain_key: PlainKey) -> None:
    for call_id, tenant, arguments, exact in sorted(
        tx.tuples(f"SELECT id, tenant, arguments, business_key {_MISSING}", tool)
    ):
        plain = plain_key(loads(arguments), tenant) if arguments else exact  # A purged call has only its digest.
        tx.queue(Statement("UPDATE callgate_calls SET plain_key = ? WHERE id = ?", [plain, call_id]))
