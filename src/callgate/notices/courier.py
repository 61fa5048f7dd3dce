"""Delivering the outbox. Each receiver has a task of its own, so a dead one holds up no other."""

import asyncio
import contextvars
import logging
import math
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from callgate.cancellation import wait_despite_cancels
from callgate.errors import CallgateError, LedgerError
from callgate.ledger import Ledger, Transaction, notices, outbox
from callgate.ledger.outbox import Notice
from callgate.notices.audience import Audience
from callgate.notices.receiver import Failure, Outcome, Receiver

log = logging.getLogger("callgate")
_POLL_SECONDS = 1.0
_STOP_SECONDS = 2.0
_FAILING_SECONDS = 3.0
"""For how long one round goes on with a receiver after its first failure. A slower failure counts as an overload."""
_LONGEST_REST = 60.0
_JITTER = 0.2


class Courier:
    """Sends an audience its notices: those that are due now, or all from `start` to `stop`."""

    def __init__(self, ledger: Ledger, audience: Audience) -> None:
        self._ledger, self._audience = ledger, audience
        self._tasks: dict[asyncio.Task[None], asyncio.Event] = {}
        self._is_stopping = False

    async def deliver_due(self) -> None:
        """Try once each notice that is due. Of a receiver that keeps failing, the rest is left for the next time."""
        rounds = map(self._deliver_to, self._audience.receivers)
        for outcome in await asyncio.gather(*rounds, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    def start(self, is_closed: Callable[[], bool] = bool) -> None:
        """Keep delivering on the running loop, until `stop` or until `is_closed` says that the ledger is."""
        self._tasks, self._is_stopping = {}, False
        for receiver in self._audience.receivers:
            woken = asyncio.Event()
            # In a context of its own, or it would be traced as part of the first request.
            task = asyncio.create_task(self._serve(receiver, woken, is_closed), context=contextvars.Context())
            self._tasks[task] = woken

    def wake(self) -> None:
        """Look at the outbox now. Without this, a notice waits for the next poll."""
        for woken in self._tasks.values():
            woken.set()

    async def stop(self) -> None:
        """Give the last notices a moment, and leave the rest to the next process."""
        self._is_stopping = True
        self.wake()
        tasks, self._tasks = list(self._tasks), {}
        try:
            if tasks:
                await asyncio.wait(tasks, timeout=_STOP_SECONDS)
        finally:
            for task in tasks:
                task.cancel()
            await wait_despite_cancels(*tasks)

    async def _serve(self, receiver: Receiver, woken: asyncio.Event, is_closed: Callable[[], bool]) -> None:
        while not is_closed():
            is_last, wait = self._is_stopping, _POLL_SECONDS
            woken.clear()
            try:
                wait = min(await self._deliver_to(receiver), _POLL_SECONDS)
            except CallgateError as error:
                log.warning("Notices will be tried again: %s", error)
            except Exception:
                log.exception("Delivering notices failed, and will be tried again.")
            if is_last:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await woken.wait()

    async def _deliver_to(self, receiver: Receiver) -> float:
        """Send a receiver what is due, and return in how many seconds to look again."""
        names = self._audience.names

        def look(tx: Transaction) -> float | None:
            return outbox.seconds_until_due(tx, receiver.id) if notices.are_registered(tx, names) else None

        if (wait := await self._ledger.read(look)) is None:
            await self._ledger.write(partial(notices.register, names=names))
        elif wait > 0:
            return wait
        await _Round(self._ledger, receiver, self._audience.public_url).run()
        return 0


class _Round:
    """One pass over the notices that are due for a receiver. It sends one, and more at a time once that has arrived."""

    def __init__(self, ledger: Ledger, receiver: Receiver, public_url: str | None) -> None:
        self._ledger, self._receiver, self._public_url = ledger, receiver, public_url
        self._owner, self._lease = os.urandom(12).hex(), ledger.leases.seconds
        self._attempts: dict[asyncio.Task[Outcome | Failure], Notice] = {}
        self._at_once, self._ends_at = 1, math.inf
        self._due_by: float | None = None

    async def run(self) -> None:
        try:
            await self._advance()
            while self._attempts:
                await asyncio.wait(self._attempts, timeout=self._lease / 4, return_when=asyncio.FIRST_COMPLETED)
                await self._advance()
        except asyncio.CancelledError:
            with suppress(LedgerError):  # Then the leases expire.
                await self._ledger.write(partial(self._give_back, self._ended(), list(self._attempts.values())))
            raise
        finally:
            for attempt in self._attempts:
                attempt.cancel()

    async def _advance(self) -> None:
        """Record the attempts that have ended, renew the leases of the others, and claim more if there is room."""
        ended, held = self._ended(), list(self._attempts.values())
        room = self._at_once - len(held) if time.monotonic() < self._ends_at else 0

        def work(tx: Transaction) -> list[Notice]:
            self._record(ended, tx)
            outbox.renew(tx, held, self._owner, self._lease)
            if room <= 0:
                return []
            return outbox.claim(tx, self._receiver.id, self._owner, self._lease, room, self._due_by or tx.now)

        for notice in await self._ledger.write(work):
            self._due_by = self._due_by or notice.claimed_at
            self._attempts[asyncio.create_task(self._attempt(notice))] = notice

    def _ended(self) -> list[tuple[Notice, Outcome | Failure]]:
        return [(self._attempts.pop(each), each.result()) for each in list(self._attempts) if each.done()]

    async def _attempt(self, notice: Notice) -> Outcome | Failure:
        began = time.monotonic()
        try:
            outcome = await self._receiver.send(notice, self._public_url)
        except TimeoutError:
            outcome = Failure("It gave no answer in time.")
        except Exception as error:
            outcome = Failure(type(error).__name__)  # Its message may quote the URL.
        if isinstance(outcome, Failure):
            if time.monotonic() - began > _FAILING_SECONDS:
                outcome = outcome._replace(is_overloaded=True)
            self._at_once, self._ends_at = 1, min(self._ends_at, time.monotonic() + _FAILING_SECONDS)
            self._log(notice, outcome)
        elif outcome is Outcome.DELIVERED:
            self._at_once = self._receiver.at_once
        return outcome

    def _record(self, ended: list[tuple[Notice, Outcome | Failure]], tx: Transaction) -> None:
        notices.lock(tx, self._receiver.id)
        for notice, outcome in ended:
            if isinstance(outcome, Failure):
                self._record_failure(tx, notice, outcome)
            elif outcome is Outcome.DELIVERED:
                outbox.record_delivery(tx, notice)
            elif outcome is Outcome.TOO_EARLY:
                outbox.put_back(tx, notice, self._owner, self._lease)
            else:
                outbox.drop(tx, notice)

    def _record_failure(self, tx: Transaction, notice: Notice, failure: Failure) -> None:
        waits = self._receiver.waits
        wait = waits[notice.failures] * random.uniform(1, 1 + _JITTER) if notice.failures < len(waits) else 0
        rest = failure.retry_after or min(wait, _LONGEST_REST) * failure.is_overloaded
        if gives_up := self._is_last(notice, failure):
            outbox.drop(tx, notice)
        else:
            outbox.put_back(tx, notice, self._owner, max(wait, failure.retry_after), has_failed=True)
        outbox.record_failure(tx, notice, failure.error, rest=rest, disables=failure.is_gone, gives_up=gives_up)

    def _give_back(self, ended: list[tuple[Notice, Outcome | Failure]], held: list[Notice], tx: Transaction) -> None:
        self._record(ended, tx)
        for notice in held:
            outbox.put_back(tx, notice, self._owner)

    def _is_last(self, notice: Notice, failure: Failure) -> bool:
        return notice.failures >= len(self._receiver.waits) and not failure.is_gone

    def _log(self, notice: Notice, failure: Failure) -> None:
        name, event = self._receiver.name, notice.event
        if failure.is_gone:
            log.error("%s answered 410, and is disabled. To undo that: callgate receivers --enable %s", name, name)
        elif self._is_last(notice, failure):
            log.error(
                "Gave up telling %s of %s in run %s: %s", name, outbox.type_of(event), event.run_id, failure.error
            )
        else:
            log.warning("%s did not take a notice, which will be tried again: %s", name, failure.error)
