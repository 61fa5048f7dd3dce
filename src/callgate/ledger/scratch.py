"""Trying things out: a transaction that is never committed, and a throw-away ledger with a clock of its own."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

from callgate.ledger import queries
from callgate.ledger.ledger import Ledger
from callgate.ledger.migrate import migrate
from callgate.ledger.rows import CallRow, EventRow, RunRow
from callgate.ledger.sqlite import DIALECT
from callgate.ledger.transaction import Transaction

T = TypeVar("T")
Move = tuple[EventRow, CallRow, RunRow]
_PAGE = 200


class _Undo(Exception):
    pass


def rolled_back(ledger: Ledger, work: Callable[[Transaction], T]) -> T:
    """What `work` gives in a real transaction, of which nothing is kept."""
    results: list[T] = []

    def undone(tx: Transaction) -> None:
        results.append(work(tx))
        raise _Undo

    try:
        ledger.write_blocking(undone)
    except _Undo:
        return results[-1]
    raise AssertionError("The transaction was not undone.")


def moves(ledger: Ledger) -> Iterator[Move]:
    """Each change of a call's state, oldest first, with the call and its run as they are now."""
    after = 0
    while page := ledger.read_blocking(partial(_page, after=after)):
        yield from page
        after = page[-1][0].id or 0


def _page(tx: Transaction, after: int) -> list[Move]:
    call, run = cache(partial(queries.call, tx)), cache(partial(queries.run, tx))
    events = tx.view(EventRow, "WHERE id > ? AND kind = 'call' ORDER BY id LIMIT ?", after, _PAGE)
    return [(event, call(event.call_id), run(event.run_id)) for event in events]


class Scratch:
    """An empty ledger. SQLite keeps it in a small cache and a nameless file, so its size costs no memory."""

    dialect = DIALECT

    def __init__(self) -> None:
        self._connection = sqlite3.connect("", isolation_level=None, cached_statements=256)
        self._connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN;")
        self._time = 0.0
        migrate(Transaction(self))

    @contextmanager
    def at(self, time: float) -> Iterator[Transaction]:
        self._time = time
        tx = Transaction(self)
        yield tx
        for action in tx.after_commit:
            action()

    def execute(self, sql: str, values: Sequence[Any], /) -> Any:
        return self._connection.execute(sql, values)

    def now(self) -> float:
        return self._time

    def close(self) -> None:
        self._connection.close()
