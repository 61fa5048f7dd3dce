"""The calls of one reply, on their way through the stages. Every door drives its calls through this."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from callgate import telemetry
from callgate.errors import Conflict, LedgerError
from callgate.gate import limits
from callgate.gate.admit import Admission
from callgate.gate.catalogue import Snapshot
from callgate.gate.clerk import Clerk
from callgate.gate.core import Core, Place
from callgate.gate.execute import Execution
from callgate.gate.screen import Screened, Valid, screen
from callgate.gate.settle import await_stragglers, settle, settle_when_possible
from callgate.gate.spans import CallSpans
from callgate.gate.states import MOVES
from callgate.ledger.leases import Lease
from callgate.ledger.rows import CallRow, RunRow
from callgate.policy import Verdict
from callgate.tools import Context
from callgate.user import User

Opening = Callable[[Clerk], list[CallRow]]
"""A door's part of the first transaction: it records the calls, or finds them again."""
_POLL_SECONDS = 0.05


class LeaseLost(Conflict):
    """The run was cancelled, or another process has taken it over."""


def fence(clerk: Clerk, lease: Lease) -> RunRow:
    """The run, if the lease still holds it. All that its owner commits passes here."""
    run = clerk.book.run(lease.run_id or "")
    if run.owner != lease.owner:
        raise LeaseLost(f"Run {run.id} is no longer this process's.")
    if (run.due_at or 0) < clerk.book.now + 0.75 * lease.seconds:  # Each renewal rewrites an index.
        run.due_at = clerk.book.now + lease.seconds
    return run


@dataclass(slots=True, eq=False, repr=False)
class _Turn:
    """What one transaction found and claimed. It takes effect in the batch once it is committed."""

    calls: list[CallRow]
    claimed: list[CallRow] = field(default_factory=list)
    to_check: list[CallRow] = field(default_factory=list)
    to_screen: list[CallRow] = field(default_factory=list)
    lost: bool = False


@dataclass(slots=True, eq=False, repr=False)
class Batch:
    """Reads run side by side. Writes run in order: each is claimed when those before it have ended."""

    core: Core
    place: Place
    user: User
    lease: Lease
    catalogue: Snapshot
    veto: str | None = None
    """Why nothing may run for this user."""
    deadline: float = math.inf
    patient: bool = False
    """Whether to wait for calls that another process is running."""
    sync_taint: bool = False
    watch: Callable[[CallRow], None] | None = None
    calls: list[CallRow] = field(default_factory=list)
    screened: dict[str, Screened] = field(default_factory=dict)
    _tasks: dict[asyncio.Task[None], Execution] = field(default_factory=dict)
    _unrecorded: dict[str, Execution] = field(default_factory=dict)
    _checking: set[str] = field(default_factory=set)
    _tried: set[str] = field(default_factory=set)
    _spans: CallSpans | None = None

    def screen(self, call_id: str, run_id: str, name: Any, arguments: Any) -> Screened:
        ctx = Context(self.user, self.place.conversation, run_id, call_id, call_id, self.core.deps)
        screened = screen(self.catalogue, self.core.policy, name, arguments, ctx)
        if self.veto and isinstance(screened, Valid):
            screened = replace(screened, verdict=Verdict("deny", "load_user", self.veto))
        self.screened[call_id] = screened
        return screened

    async def run(self, opening: Opening) -> list[CallRow]:
        """Take each call as far as it can go without a person."""
        self._spans = CallSpans(self.catalogue) if telemetry.tracing() else None
        try:
            turn = await self._take_turn(opening)
            while True:
                if turn.to_screen:
                    for call in turn.to_screen:
                        self.screen(call.id, call.run_id, call.tool, json.loads(call.given or "null"))
                elif self._unrecorded:
                    await self._work_until_one_ends(turn.claimed + turn.to_check)
                elif turn.lost:
                    raise LeaseLost(f"Run {self.lease.run_id} is no longer this process's.")
                elif self.patient and any(call.state == "running" for call in self.calls):
                    await asyncio.sleep(_POLL_SECONDS)
                else:
                    return self.calls
                turn = await self._take_turn(None)
        except LedgerError:
            await self._outlast_ledger()
            raise
        except (asyncio.CancelledError, KeyboardInterrupt):
            await self._interrupt()
            raise
        finally:
            self._trace(last=True)

    async def _work_until_one_ends(self, new: list[CallRow]) -> None:
        if len(new) == 1 and not self._tasks:  # The usual case needs no task.
            return await self._work(new[0])
        for call in new:
            self._tasks[asyncio.create_task(self._work(call))] = self._unrecorded[call.id]
        done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            del self._tasks[task]
            task.result()
        return None

    async def _work(self, call: CallRow) -> None:
        execution = self._unrecorded[call.id]
        with self._spans.within(call.id) if self._spans else nullcontext():
            await (execution.check() if call.state == "unknown" else execution.run())

    def _trace(self, last: bool = False) -> None:
        if self._spans:
            self._spans.follow((call for call in self.calls if call.id in self.screened), last=last)

    async def _take_turn(self, opening: Opening | None) -> _Turn:
        at_work = set(self._tasks.values())
        ended = {id: execution for id, execution in self._unrecorded.items() if execution not in at_work}

        def work(clerk: Clerk) -> _Turn:
            self._settle(clerk, ended)
            if opening:
                return self._admit(clerk, opening(clerk), ended)
            calls = [clerk.book.call(call.id) if call.state in MOVES else call for call in self.calls]
            try:
                if self.lease.run_id:
                    fence(clerk, self.lease)
            except LeaseLost:
                return _Turn(calls, lost=True)
            return self._admit(clerk, calls, ended)

        turn = await self.core.write(self.place, work, durable=self._needs_sync(ended))
        self._forget(ended)
        self.calls = turn.calls
        self._trace()
        for call in turn.claimed + turn.to_check:
            valid = self.screened[call.id]
            assert isinstance(valid, Valid)
            (self._checking if call.state == "unknown" else self._tried).add(call.id)
            self._unrecorded[call.id] = Execution(valid, deadline=self.deadline, in_doubt=call.attempts > 1)
        if self.watch:
            for call in self.calls:
                self.watch(call)
        return turn

    def _needs_sync(self, ended: dict[str, Execution]) -> bool:
        """Whether this transaction may claim a write, which must be on the disk before it starts."""
        if self.sync_taint and any(e.outcome and e.outcome.taints for e in ended.values()):
            return True
        final = {call.id for call in self.calls if call.state not in MOVES}
        return any(
            isinstance(valid, Valid) and valid.tool.effect == "write" and id not in self._tried and id not in final
            for id, valid in self.screened.items()
        )

    def _settle(self, clerk: Clerk, ended: dict[str, Execution]) -> None:
        for call_id, execution in ended.items():
            call = clerk.book.call(call_id)
            if call_id in self._tried:
                settle(
                    clerk,
                    call,
                    execution.outcome or execution.interrupted(),
                    self.lease.owner,
                    execution.seconds,
                )
            elif execution.outcome:
                settle(clerk, call, execution.outcome, None, None)

    def _forget(self, ended: dict[str, Execution]) -> None:
        for call_id, execution in ended.items():
            del self._unrecorded[call_id]
            await_stragglers(self.core, self.place, self.lease.owner, execution)

    def _admit(self, clerk: Clerk, calls: list[CallRow], ended: dict[str, Execution]) -> _Turn:
        turn = _Turn(calls)
        open_calls = [call for call in calls if call.state in MOVES]
        turn.to_screen = [call for call in open_calls if call.id not in self.screened]
        if turn.to_screen:
            for call in open_calls:  # The next turn reads them back.
                clerk.book.save_call(call)
        elif open_calls:
            valid = [s for call in open_calls if isinstance(s := self.screened[call.id], Valid)]
            clerk.book.tx.lock(name for one in valid for name in limits.locks(clerk.policy, one))
            self._advance_all(clerk, open_calls, turn, self._unrecorded.keys() - ended.keys())
        for run_id in {call.run_id for call in calls}:
            clerk.sum_up(clerk.book.run(run_id), calls)
        return turn

    def _advance_all(self, clerk: Clerk, calls: Sequence[CallRow], turn: _Turn, at_work: set[str]) -> None:
        admission = Admission(clerk, self.core.meter, self.lease)
        behind_busy = behind_waiting = False
        for call in calls:
            is_write = call.effect == "write"
            if call.id not in at_work and not (is_write and behind_busy):
                self._advance(admission, call, turn, held=is_write and behind_waiting)
            if call.state == "proposed":  # Any move has saved it.
                clerk.book.save_call(call)
            if is_write:
                behind_busy |= call.state == "running" or call.id in at_work or call in turn.to_check
                behind_waiting |= call.state == "waiting"

    def _advance(self, admission: Admission, call: CallRow, turn: _Turn, held: bool) -> None:
        clerk, screened = admission.clerk, self.screened[call.id]
        if call.effect == "read" and clerk.is_orphan(call) and admission.retake(call, screened):
            turn.claimed.append(call)
            return
        clerk.lapse(call)
        if call.state == "proposed" and time.monotonic() >= self.deadline:
            clerk.move(call, "skipped", "The run's time ran out.", rule="budget")
        elif call.state in ("proposed", "approved"):
            if admission.decide(call, screened, held=held):
                turn.claimed.append(call)
        elif call.state == "unknown" and call.id not in self._tried and isinstance(screened, Valid):
            if screened.tool.verify and call.id not in self._checking:
                turn.to_check.append(call)
            elif admission.retake(call, screened):
                turn.claimed.append(call)

    async def _interrupt(self) -> None:
        """Leave no call of ours running, in the loop or in the ledger."""
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        ended = dict(self._unrecorded)

        def work(clerk: Clerk) -> None:
            self._settle(clerk, {id: e for id, e in ended.items() if clerk.book.call(id).state in MOVES})
            for call in clerk.book.open_calls():
                if call.state == "running" and call.owner == self.lease.owner:
                    # Claimed just as the interruption came.
                    state = "unknown" if call.attempts > 1 and call.effect == "write" else "failed"
                    clerk.move(call, state, "It was interrupted before it started.", rule="interrupted")
                    clerk.sum_up(clerk.book.run(call.run_id))
            for call_id in ended:
                clerk.sum_up(clerk.book.run(clerk.book.call(call_id).run_id))

        try:
            await self.core.write(self.place, work)
        except LedgerError:
            await self._outlast_ledger()
        else:
            self._forget(ended)

    async def _outlast_ledger(self) -> None:
        """Let what has started finish, since cutting it short would lose its outcome as well."""
        if self._tasks:
            await asyncio.wait(self._tasks)
        for call_id in self._unrecorded.keys() & self._tried:
            settle_when_possible(self.core, self.place, self.lease.owner, self._unrecorded[call_id])
        self._forget(dict(self._unrecorded))
