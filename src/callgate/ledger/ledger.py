"""The ledger as the rest of callgate uses it: give it a function, and it runs that in a transaction."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from callgate import databases
from callgate.errors import ConfigError
from callgate.ledger.audit import ChainKeys
from callgate.ledger.leases import Leases
from callgate.ledger.location import NoLedger, locate_ledger
from callgate.ledger.migrate import migrate, migrations, version_of
from callgate.ledger.sql import Transaction
from callgate.ledger.sqlite import SQLite
from callgate.ledger.workers import Database, Job

T = TypeVar("T")
_LOCK_SECONDS = 10.0


class Ledger:
    def __init__(self, url: str | os.PathLike[str] | None = None) -> None:
        self.url, create = locate_ledger(url)
        self.chain_keys = ChainKeys.from_environment()
        self.leases = Leases(self.write_blocking, _lease_seconds())
        self.database = self._open()
        try:
            version = self.read_blocking(version_of)
            if not (version or create):
                raise NoLedger(f"The database {self.database.name} holds no ledger.")
            if version < len(migrations()):
                self.write_blocking(migrate, durable=True)
        except BaseException:
            self.database.close()
            raise

    async def write(
        self,
        work: Callable[[Transaction], T],
        *,
        durable: bool = False,
        on_commit: Callable[[T], object] = bool,
        user: tuple[str, str] | None = None,
    ) -> T:
        """Commit `work`; with `durable`, sync it to the disk. `user` is the tenant and id whose lock it takes.

        A cancel takes effect once the commit has ended, and `on_commit` still gets the result.
        """
        if not durable and (committed := self.database.try_now(work)):
            result: T = committed[0]
            on_commit(result)
            return result
        commit: asyncio.Future[T] = asyncio.wrap_future(self._submit(Job(work, durable)))
        cancelled: asyncio.CancelledError | None = None
        while not commit.done():
            try:
                await asyncio.wait([commit])
            except asyncio.CancelledError as error:
                cancelled = error
        if commit.exception() is None:
            on_commit(commit.result())
        if cancelled:
            raise cancelled
        return commit.result()

    async def read(self, work: Callable[[Transaction], T]) -> T:
        """Run `work` on one snapshot, taking no lock."""
        result: T = await asyncio.wrap_future(self._submit(Job(work, writes=False)))
        return result

    def write_blocking(self, work: Callable[[Transaction], T], *, durable: bool = False) -> T:
        result: T = self._submit(Job(work, durable)).result()
        return result

    def read_blocking(self, work: Callable[[Transaction], T]) -> T:
        result: T = self._submit(Job(work, writes=False)).result()
        return result

    def close(self) -> None:
        self.leases.stop()
        self.database.close()

    def _open(self) -> Database:
        location = databases.locate(self.url)
        if isinstance(location, str):
            from callgate.ledger.postgres import Postgres

            return Postgres(location, _LOCK_SECONDS, self.leases.seconds)
        return SQLite(location, _LOCK_SECONDS)

    def _submit(self, job: Job) -> Future[Any]:
        job.future.set_running_or_notify_cancel()
        self.database.submit(job)
        return job.future


def _lease_seconds() -> float:
    text = os.environ.get("CALLGATE_LEASE_SECONDS") or "30"
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < 1e6:
        raise ConfigError(f"CALLGATE_LEASE_SECONDS must be a number of seconds above 0, not {text!r}.")
    return seconds
