"""Threads that take transactions off a queue, so that waiting for a database never blocks an event loop."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from callgate.ledger.sql import Transaction

_IDLE_SECONDS = 15


@dataclass(slots=True)
class Job:
    work: Callable[[Transaction], Any]
    """It may run again after a rollback, so it must change nothing outside the transaction."""
    durable: bool = False
    writes: bool = True
    future: Future[Any] = field(default_factory=Future)


class Database(Protocol):
    name: str
    """The name to use in messages. It holds no password."""

    def try_now(self, work: Callable[[Transaction], Any]) -> tuple[Any] | None:
        """Commit `work` on this thread and return its result in a tuple; or return None if that would mean waiting."""

    def submit(self, job: Job) -> None: ...

    def erase_deleted(self) -> None:
        """Remove deleted text from the database's own files, as far as that is possible."""

    def close(self) -> None: ...


class Workers:
    """Up to `size` daemon threads, started on demand, each handing `serve` up to `group` jobs at a time."""

    def __init__(self, serve: Callable[[list[Job]], None], size: int, group: int = 1) -> None:
        self._serve, self._size, self._group = serve, size, group
        self._queue: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self.unfinished = 0

    def submit(self, job: Job) -> None:
        with self._lock:
            self.unfinished += 1
            self._queue.put(job)
            if len(self._threads) < min(self.unfinished, self._size):
                thread = threading.Thread(target=self._work, name="callgate-ledger", daemon=True)
                self._threads.add(thread)
                thread.start()

    def stop(self) -> None:
        """Finish what is queued, then end the threads. A later job starts new ones."""
        with self._lock:
            threads = self._threads - {threading.current_thread()}
            for _ in threads:
                self._queue.put(None)
        for thread in threads:
            thread.join(timeout=5)

    def _work(self) -> None:
        while True:
            jobs, leave = self._take()
            if jobs:
                self._serve(jobs)
            with self._lock:
                self.unfinished -= len(jobs)
                if leave and self.unfinished < len(self._threads):
                    self._threads.discard(threading.current_thread())
                    return

    def _take(self) -> tuple[list[Job], bool]:
        jobs: list[Job] = []
        try:
            while len(jobs) < self._group:
                job = self._queue.get(block=not jobs, timeout=_IDLE_SECONDS)
                if job is None:
                    return jobs, True
                jobs.append(job)
        except queue.Empty:
            return jobs, not jobs
        return jobs, False
