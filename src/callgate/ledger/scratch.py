"""What a replay needs: the recorded moves of calls, and a temporary ledger with a clock of its own."""

from collections.abc import Iterator
from functools import cache, partial

from callgate.ledger import queries, sqlite
from callgate.ledger.ledger import Ledger
from callgate.ledger.migrate import migrate
from callgate.ledger.rows import CallRow, EventRow, RunRow
from callgate.ledger.sql import Transaction

Move = tuple[EventRow, CallRow, RunRow]
_PAGE = 200


def moves(ledger: Ledger) -> Iterator[Move]:
    """Yield each change of a call's state, oldest first, with the call and its run as they are now."""
    after = 0
    while page := ledger.read_blocking(partial(_page, after=after)):
        yield from page
        after = page[-1][0].id or 0


def _page(tx: Transaction, after: int) -> list[Move]:
    call, run = cache(partial(queries.call, tx)), cache(partial(queries.run, tx))
    events = tx.rows(EventRow, "WHERE id > ? AND kind = 'call' ORDER BY id LIMIT ?", after, _PAGE)
    return [(event, call(event.call_id), run(event.run_id)) for event in events]


class Scratch:
    """An empty ledger. SQLite keeps it in a small cache and a nameless file, so its size costs no memory."""

    def __init__(self) -> None:
        self._time = 0.0
        self._connection = sqlite.connect("", clock=lambda: self._time)
        self._connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; BEGIN;")
        migrate(self.at(0.0))

    def at(self, time: float) -> Transaction:
        """Set the clock, and return a transaction. Its changes count once they are sent."""
        self._time = time
        return Transaction(self._connection)

    def close(self) -> None:
        self._connection.close()
