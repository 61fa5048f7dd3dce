"""Leases on runs and calls. A lease that is no longer renewed tells other processes that its owner has died."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from callgate.errors import CallgateError
from callgate.forks import PerProcess
from callgate.ledger.queries import OPEN
from callgate.ledger.sql import Statement, Transaction
from callgate.ledger.state import ConversationKey

log = logging.getLogger("callgate")


class Lease(NamedTuple):
    owner: str
    """It is never used twice, so an owner whose lease has expired can't be mistaken for the next one."""
    seconds: float
    key: ConversationKey
    run_id: str | None

    @classmethod
    def nobodys(cls, key: ConversationKey, run_id: str | None = None, seconds: float = 0) -> "Lease":
        """Return a lease that no process renews, for work that starts nothing."""
        return cls("", seconds, key, run_id)


class Leases:
    """The leases that this process holds. A forked child holds none of its parent's."""

    def __init__(self, write: Callable[[Callable[[Transaction], None]], object], seconds: float) -> None:
        self.seconds = seconds
        self._renewer = PerProcess(lambda: _Renewer(write, seconds))

    @contextmanager
    def hold(self, key: ConversationKey, run_id: str | None = None) -> Iterator[Lease]:
        """Make a lease for calls in a conversation, and for a run if one is given. Renew it until the block ends."""
        lease, renewer = Lease(os.urandom(12).hex(), self.seconds, key, run_id), self._renewer.get()
        renewer.add(lease)
        try:
            yield lease
        finally:
            renewer.remove(lease)

    def stop(self) -> None:
        self._renewer.get().stop_if_idle()


class _Renewer:
    """Renews from a thread, so that a blocked event loop doesn't pass for a dead process."""

    def __init__(self, write: Callable[[Callable[[Transaction], None]], object], seconds: float) -> None:
        self._write, self._seconds = write, seconds
        self._held: set[Lease] = set()
        self._lock = threading.Lock()
        self._stop: threading.Event | None = None

    def add(self, lease: Lease) -> None:
        with self._lock:
            self._held.add(lease)
            if self._stop is None:
                self._stop = threading.Event()
                threading.Thread(target=self._work, args=[self._stop], name="callgate-lease", daemon=True).start()

    def remove(self, lease: Lease) -> None:
        with self._lock:
            self._held.discard(lease)

    def stop_if_idle(self) -> None:
        with self._lock:
            if self._stop and not self._held:
                self._stop.set()
                self._stop = None

    def _work(self, stop: threading.Event) -> None:
        while not stop.wait(self._seconds / 4):
            with self._lock:
                held = list(self._held)
            if not held:
                self.stop_if_idle()
                continue
            try:
                self._write(partial(_renew, held=held))
            except CallgateError as error:
                log.warning("Leases were not renewed: %s", error)


def hand_over(tx: Transaction, run_id: str) -> None:
    """Let any instance go on with a run that this one interrupted as it shut down."""
    tx.execute("UPDATE callgate_runs SET due_at = ? WHERE id = ? AND status = 'failed'", tx.now, run_id)


def _renew(tx: Transaction, held: list[Lease]) -> None:
    # A locked row is skipped: waiting for it could deadlock, and three more renewals come before the lease expires.
    skip = tx.dialect.skip_locked
    own_run = f"SELECT id FROM callgate_runs WHERE id = ? AND owner = ?{skip}"
    own_calls = f"SELECT id FROM callgate_calls WHERE tenant = ? AND conversation = ? AND {OPEN} AND owner = ?{skip}"
    for lease in held:
        until = tx.now + lease.seconds
        if lease.run_id:
            sql = f"UPDATE callgate_runs SET due_at = ? WHERE id IN ({own_run})"
            tx.queue(Statement(sql, [until, lease.run_id, lease.owner]))
        sql = f"UPDATE callgate_calls SET lease_until = ? WHERE id IN ({own_calls})"
        tx.queue(Statement(sql, [until, lease.key.tenant, lease.key.conversation, lease.owner]))
