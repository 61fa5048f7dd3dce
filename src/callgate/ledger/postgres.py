"""The ledger in PostgreSQL. Each transaction runs on a thread with a pooled connection, and is synced."""

from collections.abc import Callable
from typing import Any

from callgate.errors import ConfigError, Conflict, LedgerError, needs_extra
from callgate.forks import PerProcess
from callgate.ledger.sql import Statement, Transaction
from callgate.ledger.workers import Job, Workers

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

    from callgate.ledger.postgres_connections import Pipeline, Pool

_CONNECTIONS = 8
_TRIES = 3
_BEGIN_READING = Statement("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
_BEGIN_WRITING = Statement("BEGIN ISOLATION LEVEL READ COMMITTED")
_SETTINGS = (
    "SELECT set_config('lock_timeout', ?, true), set_config('idle_in_transaction_session_timeout', ?, true), "
    "CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END"
)


class Postgres:
    def __init__(self, url: str, lock_seconds: float, lease_seconds: float) -> None:
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:
            # The library's message would quote the URL, password and all.
            raise ConfigError("The ledger's URL is malformed. Write postgresql://user:password@host/name.") from None
        self.name = f"postgresql://{given.get('host', '')}/{given.get('dbname', '')}"
        options = {"connect_timeout": 5, "tcp_user_timeout": 30_000, "client_encoding": "utf8", **given}
        # The idle time-out frees the locks of an owner that was paused or cut off inside a transaction.
        idle_seconds = min(max(lease_seconds, 2), lock_seconds / 2)
        self._settings = Statement(_SETTINGS, [int(lock_seconds * 1000), int(idle_seconds * 1000)])
        self._pool = PerProcess(lambda: Pool(options, _CONNECTIONS))
        self._workers = PerProcess(lambda: Workers(self._serve, size=_CONNECTIONS))

    def try_now(self, work: Callable[[Transaction], Any]) -> None:
        return None

    def submit(self, job: Job) -> None:
        self._workers.get().submit(job)

    def erase_deleted(self) -> None:
        """Do nothing: deleted rows go with the server's own vacuum."""

    def close(self) -> None:
        self._workers.get().stop()
        self._pool.get().close()

    def _serve(self, jobs: list[Job]) -> None:
        (job,) = jobs
        try:
            job.future.set_result(self._transact(job))
        except psycopg.errors.UniqueViolation as error:
            job.future.set_exception(Conflict(f"Someone else recorded this first ({error.diag.constraint_name})."))
        except psycopg.Error as error:
            # The first line only: the detail may quote a row.
            cause = (error.diag.message_primary or str(error)).partition("\n")[0]
            job.future.set_exception(LedgerError(f"The ledger {self.name} failed: {cause}."))
        except BaseException as error:
            job.future.set_exception(error)

    def _transact(self, job: Job, tries: int = _TRIES) -> Any:
        with self._pool.get().connection() as connection:
            is_committing = False
            try:
                tx = Transaction(Pipeline(connection))
                tx.queue(*([_BEGIN_WRITING, self._settings] if job.writes else [_BEGIN_READING]))
                result = job.work(tx)
                is_committing = True
                tx.send(Statement("COMMIT"))
                return result
            except psycopg.Error as error:
                # If the connection broke during the commit, nobody knows whether it was stored.
                is_undone = (
                    not is_committing if connection.closed else isinstance(error, psycopg.errors.DeadlockDetected)
                )
                if tries == 1 or not is_undone:
                    raise
        return self._transact(job, tries - 1)
