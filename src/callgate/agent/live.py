"""What a run's followers in its own process hear ahead of the ledger: text as it comes, reports, and each commit.

A follower may be on another thread than the run.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import RLock
from typing import Self

from callgate.forks import PerProcess
from callgate.gate.runtime import Runtime
from callgate.gate.states import State
from callgate.ledger.rows import CallRow, EventRow

_MOST_REPORTS = 1000


@dataclass(slots=True, eq=False)
class Draft:
    """The text of one try at a reply, as far as it has come."""

    step: int
    pieces: list[str] = field(default_factory=list)


class Inbox:
    """What one follower has yet to take. A run never waits for it to be read."""

    def __init__(self) -> None:
        self.drafts: dict[int, Draft] = {}
        """The latest of each step."""
        self.reports: deque[CallRow] = deque(maxlen=_MOST_REPORTS)
        self.is_behind = True
        """Whether the ledger may have something that comes before the drafts and the reports."""
        self._loop, self._woken, self._is_woken = asyncio.get_running_loop(), asyncio.Event(), False

    def wake(self) -> None:
        if asyncio._get_running_loop() is self._loop:
            self._woken.set()
        elif not self._is_woken:
            self._is_woken = True
            with suppress(RuntimeError):  # The follower's loop has closed.
                self._loop.call_soon_threadsafe(self._woken.set)

    async def wait(self, seconds: float | None = None) -> None:
        timer = None if seconds is None else self._loop.call_later(seconds, self._woken.set)
        await self._woken.wait()
        if timer:
            timer.cancel()
        self._woken.clear()
        self._is_woken = False


class Hub:
    """One gate's followers, and the replies that are being written, by run. It is one of the gate's listeners."""

    def __init__(self) -> None:
        self._inboxes = PerProcess(dict[str, set[Inbox]])
        self._drafts = PerProcess(dict[str, Draft])
        self._lock = PerProcess(RLock)

    def __call__(self, event: EventRow) -> None:
        for inbox in self._inboxes_of(event.run_id):
            inbox.is_behind = True
            inbox.wake()

    @contextmanager
    def inbox(self, run_id: str) -> Iterator[Inbox]:
        inbox, inboxes = Inbox(), self._inboxes.get()
        with self._lock.get():
            inboxes.setdefault(run_id, set()).add(inbox)
        if draft := self._drafts.get().get(run_id):
            inbox.drafts.setdefault(draft.step, draft)
        try:
            yield inbox
        finally:
            with self._lock.get():
                inboxes[run_id].remove(inbox)
                if not inboxes[run_id]:
                    del inboxes[run_id]

    def report(self, call: CallRow) -> None:
        for inbox in self._inboxes_of(call.run_id) if call.progress and call.state == State.RUNNING else ():
            inbox.reports.append(call)
            inbox.wake()

    def begin(self, run_id: str, draft: Draft) -> None:
        self._drafts.get()[run_id] = draft
        for inbox in self._inboxes_of(run_id):
            if draft.step > 1:  # Other processes may have added to the run since its last commit here.
                inbox.is_behind = True
            inbox.drafts[draft.step] = draft
            inbox.wake()

    def wake(self, run_id: str) -> None:
        for inbox in self._inboxes_of(run_id):
            inbox.wake()

    def end(self, run_id: str) -> None:
        self._drafts.get().pop(run_id, None)

    def _inboxes_of(self, run_id: str) -> tuple[Inbox, ...]:
        return tuple(self._inboxes.get().get(run_id, ()))


def hub_of(runtime: Runtime) -> Hub:
    for listener in tuple(runtime.listeners):
        if isinstance(listener, Hub):
            return listener
    runtime.listeners.append(Hub())
    return hub_of(runtime)  # If two threads have each added one, both take the first.


class Speaker:
    """Passes the text of one step on to the run's followers, for the length of a `with` block."""

    def __init__(self, hub: Hub, run_id: str, step: int, *, is_final: bool) -> None:
        self.is_final = is_final
        """Whether the step must fail if a reply breaks off after some text, instead of being written anew."""
        self._hub, self._run_id, self._draft = hub, run_id, Draft(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._hub.end(self._run_id)

    @property
    def has_text(self) -> bool:
        return bool(self._draft.pieces)

    @property
    def has_final_text(self) -> bool:
        return self.is_final and self.has_text

    def begin(self) -> None:
        """Begin a reply, in place of any earlier one of this step."""
        self._draft = Draft(self._draft.step)
        self._hub.begin(self._run_id, self._draft)

    def say(self, text: str) -> None:
        self._draft.pieces.append(text)
        self._hub.wake(self._run_id)
