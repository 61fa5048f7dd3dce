"""One process's connections to a PostgreSQL server, and the exchange of a batch of statements on one of them."""

import re
import selectors
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from typing import Any

from callgate.errors import needs_extra
from callgate.forks import this_process
from callgate.ledger.sql import Result, Statement

with needs_extra("postgres"):
    import psycopg
    from psycopg import abc, pq
    from psycopg.adapt import Transformer

Connection = psycopg.Connection[Any]
_DEFAULTS = {
    "connect_timeout": 5,
    "client_encoding": "utf8",
    # With these, the system ends a connection whose server has gone, early enough for a call to try another.
    "tcp_user_timeout": 5000,
    "keepalives_idle": 30,
    "keepalives_interval": 1,
}


class NoAnswer(psycopg.OperationalError):
    """The server stayed silent for as long as we could wait."""


class Pool:
    """Keeps connections between transactions. It never holds more than were in use at one time."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = {**_DEFAULTS, **options, "autocommit": True}
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._generation = 0
        weakref.finalize(self, _close_unless_inherited, self._idle, this_process()).atexit = False

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        with self._lock:
            generation, idle = self._generation, self._idle.pop() if self._idle else None
        connection = idle or self._connect()
        try:
            yield connection
        finally:
            with self._lock:
                if generation != self._generation:
                    connection.close()
                elif connection.pgconn.transaction_status == pq.TransactionStatus.IDLE:
                    self._idle.append(connection)
                else:  # What broke this connection has probably broken the others too.
                    connection.close()
                    self._clear()

    def clear(self) -> None:
        """Close the idle connections now, and the others when they come back."""
        with self._lock:
            self._clear()

    def _clear(self) -> None:
        self._generation += 1
        while self._idle:
            self._idle.pop().close()

    def _connect(self) -> Connection:
        """Connect to a host that takes writes. If there is none, one that can be read is still of use."""
        try:
            return psycopg.connect(**{"target_session_attrs": "read-write", **self._options})
        except psycopg.errors.ConnectionTimeout:
            raise
        except psycopg.OperationalError:
            return psycopg.connect(**self._options)


def _close_unless_inherited(connections: list[Connection], process: object) -> None:
    if process is this_process():
        for connection in connections:
            connection.close()


def exchange(
    connection: Connection, statements: Sequence[Statement], seconds: float, keep_waiting: Callable[[], bool] = bool
) -> list[Result]:
    """Send a batch and return its results. After each `seconds` of silence, give up unless `keep_waiting` says so.

    It goes through libpq's pipeline mode, in one write. psycopg's own `pipeline()` writes each statement as it comes. A
    process that is paused between two of them holds its locks while the server doesn't count it as idle, so no time-out
    would free them. No statement is prepared under a name, so a pooler may give each transaction another session.
    """
    libpq = connection.pgconn
    try:
        libpq.enter_pipeline_mode()
        for sql, values in statements:
            libpq.send_query_params(_numbered(sql), [v if v is None else str(v).encode() for v in values])
        libpq.pipeline_sync()
        results = _receive(libpq, seconds, keep_waiting)
        libpq.exit_pipeline_mode()
    except BaseException:
        connection.close()  # Half of an exchange leaves it unusable.
        raise
    for result in results:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)
    loader = Transformer(connection)
    return [Result(_rows(result, loader), result.command_tuples or 0) for result in results]


def _receive(libpq: pq.abc.PGconn, seconds: float, keep_waiting: Callable[[], bool]) -> list[pq.abc.PGresult]:
    results: list[pq.abc.PGresult] = []
    with selectors.DefaultSelector() as selector:
        selector.register(libpq.socket, selectors.EVENT_READ)
        while True:
            while (unsent := libpq.flush()) or libpq.is_busy():
                selector.modify(libpq.socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if unsent else 0))
                if not (selector.select(seconds) or keep_waiting() or selector.select(0)):
                    raise NoAnswer("the server did not answer")
                libpq.consume_input()
            if (result := libpq.get_result()) is None:  # This stands between two statements' results.
                if libpq.status == pq.ConnStatus.BAD:
                    raise psycopg.OperationalError("the connection is lost")
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                return results
            else:
                results.append(result)


def _rows(result: pq.abc.PGresult, loader: abc.Transformer) -> list[Any]:
    if not result.ntuples:
        return []
    loader.set_pgresult(result)
    return loader.load_rows(0, result.ntuples, tuple)


@lru_cache(maxsize=256)
def _numbered(sql: str) -> bytes:
    """Respell each `?` as `$1`, `$2` and so on."""
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()
