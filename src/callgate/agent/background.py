"""Runs that no caller waits for. When the gate or the process ends, each is left for another process to go on with."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from callgate.agent.loop import Watcher
from callgate.agent.ownership import ClaimedRun
from callgate.errors import CallgateError
from callgate.forks import PerProcess
from callgate.gate.runtime import Runtime
from callgate.gate.views import Run, run_view

log = logging.getLogger("callgate")
_LOOP_CHECK_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class _Work:
    runtime: Runtime
    has_ended: threading.Event = field(default_factory=threading.Event)


class _Process:
    def __init__(self) -> None:
        self.tasks: dict[asyncio.Task[Run], _Work] = {}
        """An event loop keeps only weak references to its tasks."""
        self.has_exit_thread = False


_process = PerProcess(_Process)


async def start(runtime: Runtime, work: Callable[[Watcher], Coroutine[Any, Any, Run]]) -> Run:
    """Start `work` on the running loop. Return its run once that is in the ledger, or raise why it isn't."""
    process, claimed = _process.get(), asyncio.get_running_loop().create_future()
    if not process.has_exit_thread:
        threading.Thread(target=_stop_at_exit, name="callgate-exit", daemon=False).start()
        process.has_exit_thread = True
    if not any(getattr(each, "func", None) is _stop for each in runtime.before_close):
        runtime.before_close.append(partial(_stop, runtime))

    def on_claim(found: ClaimedRun) -> None:
        claimed.set_result(run_view(found.run, found.all_calls))

    task = asyncio.create_task(work(Watcher(on_claim)))
    process.tasks[task] = _Work(runtime)
    task.add_done_callback(lambda _: process.tasks.pop(task).has_ended.set())
    try:
        await asyncio.wait([claimed, task], return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        task.add_done_callback(partial(_log_end, claimed))
        raise
    if not claimed.done():
        return task.result()
    task.add_done_callback(partial(_log_end, claimed))
    run: Run = claimed.result()
    return run


def _stop(runtime: Runtime | None = None) -> None:
    """Stop the runs of one gate, or of all, and wait until their started writes are recorded.

    A run on the caller's own loop can't be waited for. It ends as that loop goes on.
    """
    stopping = {task: work for task, work in _process.get().tasks.copy().items() if runtime in (None, work.runtime)}
    for task in stopping:
        with suppress(RuntimeError):  # Its loop has closed.
            task.get_loop().call_soon_threadsafe(task.cancel)
    for task, work in stopping.items():
        loop = task.get_loop()
        while loop is not asyncio._get_running_loop() and loop.is_running():
            if work.has_ended.wait(_LOOP_CHECK_SECONDS):
                break


def _stop_at_exit() -> None:
    """Stop all runs once the program's own threads have ended. In `atexit`, the ledger could start no thread."""
    this = threading.current_thread()
    while others := [t for t in threading.enumerate() if t.is_alive() and not t.daemon and t.name != this.name]:
        others[0].join()
    _stop()


def _log_end(claimed: asyncio.Future[Run], task: asyncio.Task[Run]) -> None:
    """Log what nobody is there to be told."""
    name = f"Run {claimed.result().id}" if claimed.done() else "A run"
    if task.cancelled():
        if claimed.done():
            log.warning("%s was stopped with its event loop, gate or process. recover() goes on with it.", name)
    elif isinstance(error := task.exception(), CallgateError):
        log.error("%s could not go on: %s", name, error)
    elif error:
        log.error("%s was interrupted.", name, exc_info=error)
