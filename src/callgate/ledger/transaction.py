"""One database transaction: SQL with `?` placeholders, and rows in and out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from functools import cache
from itertools import compress, repeat
from operator import attrgetter, is_not, ne
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from callgate.errors import Conflict
from callgate.ledger.memo import Memo, Values
from callgate.ledger.rows import EventRow, MessageRow, Row

R = TypeVar("R", bound=Row)
F = TypeVar("F", bound=Callable[..., Any])


class Dialect(NamedTuple):
    """All that differs in the SQL of the two databases."""

    serial: str
    compact: str
    has_table: str
    lock: str | None
    """None where a writing transaction excludes all others anyway."""
    for_update: str
    skip_locked: str
    settle_events: str | None


class Connection(Protocol):
    dialect: Dialect

    def execute(self, sql: str, values: Sequence[Any], /) -> Any:
        """A DB-API cursor."""

    def now(self) -> float: ...


def _once_a_kind(function: F) -> F:
    return cast(F, cache(function))  # `cache` itself loses the signature.


class _Shape(NamedTuple):
    names: tuple[str, ...]
    values: Callable[[Any], tuple[Any, ...]]
    select: str
    key: Callable[[Any], tuple[Any, ...]]
    """A row's table and key."""
    by_key: str


@_once_a_kind
def shape(kind: type[Row]) -> _Shape:
    names = tuple(field.name for field in fields(kind))
    select, by_key = f"SELECT {', '.join(names)} FROM {kind.table} ", " AND ".join(f"{name} = ?" for name in kind.key)
    return _Shape(names, attrgetter(*names), select, attrgetter("table", *kind.key), f"{select}WHERE {by_key}")


@_once_a_kind
def _insert(kind: type[Row], given: bytes, unless_taken: bool) -> str:
    names = list(compress(shape(kind).names, given))
    sql = f"INSERT INTO {kind.table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
    return sql + " ON CONFLICT DO NOTHING" * unless_taken


@_once_a_kind
def _update(kind: type[Row], changed: bytes, guard: tuple[str, ...]) -> tuple[str, bytes]:
    """The statement, and which columns it finds the row by."""
    names = shape(kind).names
    matched = bytes(name in kind.key + guard for name in names)
    sets = ", ".join(f"{name} = ?" for name in compress(names, changed))
    where = " AND ".join(f"{name} = ?" for name in compress(names, matched))
    return f"UPDATE {kind.table} SET {sets} WHERE {where}", matched


class Transaction:
    """Rows that it loads are changed in place; `save` then writes the columns that differ."""

    def __init__(self, connection: Connection, memo: Memo | None = None) -> None:
        self._connection, self._memo = connection, memo
        self.dialect = connection.dialect
        self._now: float | None = None
        self._stored: dict[int, tuple[Row, tuple[Any, ...]]] = {}
        self.events: list[EventRow] = []
        self.after_commit: list[Callable[[], object]] = []

    @property
    def now(self) -> float:
        """The database's clock, read once, when first needed."""
        if self._now is None:
            self._now = self._connection.now()
        return self._now

    def execute(self, sql: str, *values: Any) -> int:
        count: int = self._connection.execute(sql, values).rowcount
        return count

    def tuples(self, sql: str, *values: Any) -> list[Any]:
        found: list[Any] = self._connection.execute(sql, values).fetchall()
        return found

    def value(self, sql: str, *values: Any) -> Any:
        found = self.tuples(sql, *values)
        return found[0][0] if found else None

    def rows(self, kind: type[R], where: str, *values: Any) -> list[R]:
        loaded = []
        for stored in self._connection.execute(shape(kind).select + where, values).fetchall():
            row = kind(*stored)
            self._stored[id(row)] = row, stored
            loaded.append(row)
        return loaded

    def view(self, kind: type[R], where: str, *values: Any) -> list[R]:
        """Rows that won't be saved, and so aren't kept in memory."""
        return [kind(*stored) for stored in self.tuples(shape(kind).select + where, *values)]

    def row(self, kind: type[R], where: str, *values: Any) -> R | None:
        found = self.rows(kind, where, *values)
        return found[0] if found else None

    def get(self, kind: type[R], *key: Any, lock: bool = False) -> R | None:
        """A row by its key; with `lock`, held until the transaction ends."""
        known, name = self._memo.rows() if self._memo else {}, (kind.table, *key)
        if is_known := name in known:
            stored = known[name]
        else:
            found = self._connection.execute(shape(kind).by_key + self.dialect.for_update * lock, key).fetchall()
            stored = found[0] if found else None
        if stored is None:
            known[name] = None
            return None
        row = kind(*stored)
        self._stored[id(row)] = row, stored
        if not is_known and row.is_read_again():
            known[name] = stored
        return row

    def insert(self, row: Row, unless_taken: bool = False) -> bool:
        values = shape(type(row)).values(row)
        self._stored[id(row)] = row, values
        if inserted := bool(self._insert(type(row), values, unless_taken).rowcount):
            self._note(row, None, values)
        return inserted

    def append(self, row: EventRow | MessageRow) -> None:
        """Insert a row of a kind that nobody changes or gets by its key, and so nobody needs to remember."""
        self._insert(type(row), shape(type(row)).values(row), False)
        if self._memo:
            self._memo.expect_change()

    def _insert(self, kind: type[Row], values: tuple[Any, ...], unless_taken: bool) -> Any:
        # Empty columns are left out: the database then numbers an event, and None is slow to bind.
        given = bytes(map(is_not, values, repeat(None)))
        return self._connection.execute(_insert(kind, given, unless_taken), [*compress(values, given)])

    def save(self, row: Row, *guard: str) -> None:
        """Insert or update. The update holds only if the `guard` columns are still as they were read."""
        if not (stored := self._stored.get(id(row))):
            self.insert(row)
            return
        kind, before = type(row), stored[1]
        after = shape(kind).values(row)
        if after == before:
            return
        changed = bytes(map(ne, after, before))
        sql, matched = _update(kind, changed, guard)
        if self._connection.execute(sql, [*compress(after, changed), *compress(before, matched)]).rowcount != 1:
            raise Conflict(f"Someone else changed this row of {kind.table} at the same time. Try again.")
        self._stored[id(row)] = row, after
        self._note(row, before, after)

    def _note(self, row: Row, before: Values, after: Values) -> None:
        if self._memo:
            self._memo.expect_change()
            known, name = self._memo.rows(), shape(type(row)).key(row)
            if known.pop(name, None) == before and row.is_read_again():
                known[name] = after

    def lock(self, names: Iterable[str]) -> None:
        """Hold named locks until the transaction ends. Sorted, so that two holders can't deadlock."""
        if self.dialect.lock:
            for name in sorted(set(names)):
                self.execute(self.dialect.lock, f"callgate:{name}")
                self._now = None  # The wait may have been long.
