"""Keeping this process's claims alive. A claim that is no longer renewed tells others that its owner died."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from callgate.errors import CallgateError
from callgate.ledger.queries import OPEN
from callgate.ledger.transaction import Transaction

log = logging.getLogger("callgate")


class Lease(NamedTuple):
    owner: str
    """Never used twice, so an owner that lost a claim can't be mistaken for the next one."""
    seconds: float
    tenant: str
    conversation: str
    run_id: str | None


class Leases:
    """Renews from a thread, so that a blocked event loop doesn't pass for a dead process."""

    def __init__(self, write: Callable[[Callable[[Transaction], None]], object], seconds: float) -> None:
        self.seconds = seconds
        self._write = write
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._held: set[Lease] = set()
        self._lock = threading.Lock()
        self._stop: threading.Event | None = None

    @contextmanager
    def hold(self, tenant: str, conversation: str, run_id: str | None = None) -> Iterator[Lease]:
        if self._pid != os.getpid():  # Forked: the claims are the parent's.
            self._reset()
        lease = Lease(os.urandom(12).hex(), self.seconds, tenant, conversation, run_id)
        with self._lock:
            self._held.add(lease)
            if self._stop is None:
                self._stop = threading.Event()
                threading.Thread(target=self._beat, args=[self._stop], name="callgate-lease", daemon=True).start()
        try:
            yield lease
        finally:
            with self._lock:
                self._held.discard(lease)

    def stop(self) -> None:
        with self._lock:
            if self._stop and not self._held:
                self._stop.set()
                self._stop = None

    def _beat(self, stop: threading.Event) -> None:
        while not stop.wait(self.seconds / 4):
            with self._lock:
                held = list(self._held)
            if not held:
                self.stop()
                continue
            try:
                self._write(partial(_renew, held=held))
            except CallgateError as error:
                log.warning("Leases were not renewed: %s", error)


def _renew(tx: Transaction, held: list[Lease]) -> None:
    # A locked row is skipped: waiting for it could deadlock, and three more beats come before it lapses.
    skip = tx.dialect.skip_locked
    for lease in held:
        until = tx.now + lease.seconds
        if lease.run_id:
            mine = f"SELECT id FROM callgate_runs WHERE id = ? AND owner = ?{skip}"
            tx.execute(f"UPDATE callgate_runs SET due_at = ? WHERE id IN ({mine})", until, lease.run_id, lease.owner)
        mine = f"SELECT id FROM callgate_calls WHERE tenant = ? AND conversation = ? AND {OPEN} AND owner = ?{skip}"
        tx.execute(
            f"UPDATE callgate_calls SET lease_until = ? WHERE id IN ({mine})",
            *(until, lease.tenant, lease.conversation, lease.owner),
        )
