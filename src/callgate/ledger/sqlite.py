"""The ledger in a SQLite file: one writing connection for each process, and commits shared between runs."""

import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from callgate.errors import Conflict, LedgerError
from callgate.ledger.memo import Memo
from callgate.ledger.migrate import version_of
from callgate.ledger.transaction import Dialect, Transaction
from callgate.ledger.workers import Job, Workers

DIALECT = Dialect(
    serial="INTEGER PRIMARY KEY",
    compact="WITHOUT ROWID",
    has_table="SELECT 1 FROM sqlite_master WHERE name = ?",
    lock=None,
    for_update="",
    skip_locked="",
    settle_events=None,
)
_COMMITS_A_CHECKPOINT = 300
_READERS = 4
_ADVICE = {
    sqlite3.SQLITE_BUSY: "Another process holds its lock. Try again when that one is done.",
    sqlite3.SQLITE_FULL: "Free some disk space.",
    sqlite3.SQLITE_IOERR: "Check the disk and its free space.",
    sqlite3.SQLITE_CANTOPEN: "Check that its folder exists and that you may write there.",
    sqlite3.SQLITE_READONLY: "Check that you may write to the file and its folder.",
    sqlite3.SQLITE_NOTADB: "Give the path of a ledger, or of a file that doesn't exist yet.",
}


class _Connection(sqlite3.Connection):
    dialect = DIALECT
    durable = False
    memo: Memo

    def now(self) -> float:
        return time.time()  # All who share the file share this machine's clock.


class SQLite:
    dialect = DIALECT

    def __init__(self, path: Path | None, patience: float) -> None:
        self.name = str(path or "in memory")
        self._path, self._patience = path, patience
        self._writer: _Connection | None = None
        self._commits = _COMMITS_A_CHECKPOINT  # Else a row of short-lived processes would never make one.
        self._reset()
        _open.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._writing = Workers(self._commit, size=1, group=64)
        self._reading = Workers(self._read, size=_READERS)
        self._readers = threading.Semaphore(_READERS)  # A fork takes them all.

    def try_now(self, work: Callable[[Transaction], Any]) -> tuple[Transaction, Any] | None:
        # A commit that isn't synced costs less than the hop to a thread would.
        if self._writing.unfinished or not self._lock.acquire(blocking=False):
            return None
        try:
            connection = self._writer
            if connection is None or self._commits >= _COMMITS_A_CHECKPOINT:
                return None
            if not self._begin(connection, durable=False):
                return None
            tx = Transaction(connection, connection.memo)
            result = work(tx)
            connection.execute("COMMIT")
            self._commits += 1
            return tx, result
        except BaseException:
            with self._errors(self._writer):
                raise
        finally:
            self._lock.release()

    def submit(self, job: Job) -> None:
        (self._writing if job.writes or self._path is None else self._reading).submit(job)

    def forget(self) -> None:
        # Old pages stay in the write-ahead log until it is emptied.
        with self._lock, self._errors(None):
            self._persist(lambda: self._checkpoint("TRUNCATE"))

    def close(self) -> None:
        self._reading.stop()
        self._writing.stop()
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._writer and self._path:
            self._writer.close()
            self._writer = None

    def _commit(self, jobs: list[Job]) -> None:
        """One commit, and so one sync, for all jobs that were waiting."""
        outcomes: list[Any] = []
        try:
            with self._lock, self._errors(None):
                connection = self._writer = self._writer or self._connect_writer()
                with self._errors(connection):
                    if self._commits >= _COMMITS_A_CHECKPOINT:  # It syncs, so it is never done on the event loop.
                        self._checkpoint_alone(connection)
                    self._persist(lambda: self._begin(connection, any(job.durable for job in jobs)))
                    outcomes = [self._try(connection, job) for job in jobs]
                    connection.execute("COMMIT")
                self._commits += 1
        except BaseException as error:
            outcomes = [error] * len(jobs)
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)

    def _checkpoint_alone(self, writer: _Connection) -> None:
        """Before SQLite 3.51.3, a checkpoint that races another process's commit can lose commits."""
        self._persist(lambda: _unless_busy(writer, "BEGIN IMMEDIATE"))
        with suppress(sqlite3.Error):
            self._checkpoint("PASSIVE")
        writer.execute("ROLLBACK")
        self._commits = 0

    def _checkpoint(self, mode: str) -> bool:
        if self._path is None:
            return True
        # TRUNCATE takes the write lock itself, if it is given a moment to.
        with closing(self._connect(0.25)) as connection:
            connection.execute("PRAGMA fullfsync = ON")
            return not connection.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()[0][0]

    def _try(self, connection: _Connection, job: Job) -> Any:
        connection.execute("SAVEPOINT job")
        try:
            tx = Transaction(connection, connection.memo)
            outcome: Any = tx, job.work(tx)
        except sqlite3.OperationalError:
            raise  # The disk's fault, not the job's: SQLite may have rolled back everything.
        except Exception as error:
            connection.memo.clear()
            connection.execute("ROLLBACK TO job")
            outcome = self._translate(error) if isinstance(error, sqlite3.Error) else error
        connection.execute("RELEASE job")
        return outcome

    def _read(self, jobs: list[Job]) -> None:
        """On a connection of its own, so that a long query holds up no call."""
        (job,) = jobs
        try:
            with self._readers, self._errors(None):
                connection = self._connect(self._patience)
                try:
                    connection.execute("BEGIN")
                    tx = Transaction(connection)
                    outcome = tx, job.work(tx)
                finally:
                    connection.close()
        except BaseException as error:
            job.future.set_exception(error)
        else:
            job.future.set_result(outcome)

    def _connect(self, timeout: float) -> _Connection:
        if self._path:
            with suppress(OSError):  # If it can't be made, SQLite says why.
                self._path.touch(mode=0o600, exist_ok=False)
        return sqlite3.connect(
            self._path or ":memory:",
            timeout=timeout,
            isolation_level=None,
            check_same_thread=False,
            factory=_Connection,
            cached_statements=256,
        )

    def _connect_writer(self) -> _Connection:
        connection = self._connect(self._patience)
        connection.memo = Memo(connection)
        try:
            version_of(Transaction(connection))  # Before anything below can touch a newer ledger.
            self._persist(lambda: _unless_busy(connection, "PRAGMA journal_mode = WAL"))
            connection.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;"
                "PRAGMA wal_autocheckpoint = 0; PRAGMA journal_size_limit = 33554432;"
                "PRAGMA temp_store = MEMORY; PRAGMA busy_timeout = 0;"
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def _begin(self, connection: _Connection, durable: bool) -> bool:
        if connection.durable != durable:
            if not _unless_busy(connection, f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}"):
                return False
            connection.durable = durable
        if began := _unless_busy(connection, "BEGIN IMMEDIATE"):
            connection.memo.begin()
        return began

    def _persist(self, attempt: Callable[[], bool]) -> None:
        # SQLite's own wait backs off to 100 ms, which starves a process among busy ones.
        deadline = time.monotonic() + self._patience
        while not attempt():
            if time.monotonic() > deadline:
                raise LedgerError(
                    f"The ledger {self.name} was locked for {self._patience:g} s. {_ADVICE[sqlite3.SQLITE_BUSY]}"
                )
            time.sleep(random.uniform(0.001, 0.006))

    @contextmanager
    def _errors(self, connection: _Connection | None) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if connection:
                connection.memo.clear()
                with suppress(sqlite3.Error):  # As when SQLite has rolled back by itself.
                    connection.execute("ROLLBACK")
            if isinstance(error, sqlite3.Error):
                raise self._translate(error) from None
            raise

    def _translate(self, error: sqlite3.Error) -> Exception:
        if isinstance(error, sqlite3.IntegrityError):
            return Conflict(f"Someone else recorded this first ({error}).")
        advice = _ADVICE.get(getattr(error, "sqlite_errorcode", 0) & 0xFF, "")
        return LedgerError(f"The ledger {self.name} failed: {error}. {advice}".strip())


def _unless_busy(connection: _Connection, statement: str) -> bool:
    try:
        connection.execute(statement).fetchall()
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True


# A SQLite connection must not cross a fork, even unused: the child would believe it holds the parent's locks.
_open: weakref.WeakSet[SQLite] = weakref.WeakSet()
_paused: list[SQLite] = []
_forking = threading.Lock()


def _before_fork() -> None:
    _forking.acquire()
    _paused[:] = _open
    for database in _paused:
        for _ in range(_READERS):
            database._readers.acquire()
        database._lock.acquire()
        database._disconnect()


def _after_fork(in_child: bool) -> None:
    for database in _paused:
        if in_child:
            database._reset()
        else:
            database._lock.release()
            database._readers.release(_READERS)
    _paused.clear()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(False),
        after_in_child=lambda: _after_fork(True),
    )
