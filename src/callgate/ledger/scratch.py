"""What a replay needs: the recorded moves of calls, and a temporary ledger with a clock of its own."""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from callgate.jsontext import loads, storable
from callgate.ledger import queries, sqlite
from callgate.ledger.ledger import Ledger
from callgate.ledger.migrate import migrate
from callgate.ledger.rows import CallRow, EventRow, Row, RunRow, SaidRow
from callgate.ledger.sql import Transaction, insert
from callgate.models.untrusted import typed_text

_PAGE = 200


class Move(NamedTuple):
    """A change of a call's state, with the call and its run as they are now."""

    event: EventRow
    call: CallRow
    run: RunRow
    first_untrusted: CallRow | None
    """The call whose result first marked the conversation."""


def moves(ledger: Ledger) -> Iterator[Move]:
    """Yield each change of a call's state, oldest first."""
    after = 0
    while page := ledger.read_blocking(partial(_page, after=after)):
        yield from page
        after = page[-1].event.id or 0


def _page(tx: Transaction, after: int) -> list[Move]:
    call, run = cache(partial(queries.call, tx)), cache(partial(queries.run, tx))
    source = cache(partial(tx.row, CallRow, f"WHERE id = (SELECT untrusted_call {queries.CONVERSATION})"))
    events = tx.rows(EventRow, "WHERE id > ? AND kind = 'call' ORDER BY id LIMIT ?", after, _PAGE)
    return [Move(each, call(each.call_id), run(each.run_id), source(each.tenant, each.conversation)) for each in events]


def messages(ledger: Ledger) -> Iterator[SaidRow]:
    """Yield the text of each user's message. For ledger format 1, that is read from the agents' histories."""
    for page_of in (_said, _said_in_histories):
        after = ""
        while page := ledger.read_blocking(partial(page_of, after=after)):
            yield from page
            after = page[-1].id


def _said(tx: Transaction, after: str) -> list[SaidRow]:
    return tx.rows(SaidRow, "WHERE id > ? ORDER BY id LIMIT ?", after, _PAGE)


def _said_in_histories(tx: Transaction, after: str) -> list[SaidRow]:
    sql = (
        "SELECT m.run_id, m.tenant, m.conversation, c.user_id, m.created_at, m.items, "
        # Which message `mark_untrusted` was about is not on record, so in such a conversation none grounds a value.
        "CASE WHEN c.untrusted IS NOT NULL AND c.untrusted_call IS NULL THEN 1 ELSE 0 END "
        "FROM callgate_messages m JOIN callgate_conversations c ON c.tenant = m.tenant AND c.id = m.conversation "
        "WHERE m.run_id > ? AND m.role = 'user' AND m.items IS NOT NULL "
        "AND (SELECT said_id FROM callgate_runs r WHERE r.id = m.run_id) IS NULL ORDER BY m.run_id LIMIT ?"
    )
    found = []
    for run_id, tenant, conversation, user_id, time, items, is_outside in tx.tuples(sql, after, _PAGE):
        text = storable(typed_text(loads(f"[{items}]")[0].get("content")))
        found.append(SaidRow(run_id, tenant, conversation, user_id, time, len(text), is_outside, text))
    return found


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

    def add(self, row: Row) -> None:
        self.at(0.0).send(insert(row))

    def close(self) -> None:
        self._connection.close()
