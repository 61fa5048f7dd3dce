"""The definitions of MCP tools as they were first seen, and the changes to them that wait to be accepted."""

from collections.abc import Iterable

from callgate.ledger.rows import PinRow
from callgate.ledger.sql import Statement, Transaction, insert, update


def pins_of(tx: Transaction, server: str) -> list[PinRow]:
    return tx.rows(PinRow, "WHERE server = ?", server)


def add_pins(tx: Transaction, server: str, rows: Iterable[PinRow]) -> list[PinRow]:
    """Store the pins that no other process has stored first. Return all of the server's pins."""
    tx.lock(["pins"])
    tx.queue(*(insert(row, "ON CONFLICT DO NOTHING") for row in rows))
    return pins_of(tx, server)


def record_changes(tx: Transaction, rows: Iterable[PinRow]) -> None:
    tx.lock(["pins"])
    tx.send(*(update(row, "changed") for row in rows))


def changed_pins(tx: Transaction) -> list[PinRow]:
    return tx.rows(PinRow, "WHERE changed IS NOT NULL AND changed <> pinned ORDER BY server, tool")


def accept_changes(tx: Transaction) -> list[PinRow]:
    """Pin each changed definition. Return the rows as they were."""
    tx.lock(["pins"])
    rows = changed_pins(tx)
    tx.send(Statement("UPDATE callgate_pins SET pinned = changed, changed = NULL WHERE changed IS NOT NULL"))
    return rows
