"""One owner's work on one run, from taking it to letting it go."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from callgate.agent import answer, history, ownership
from callgate.agent.budget import Budget
from callgate.agent.offer import Offer
from callgate.agent.prompter import Prompter
from callgate.agent.stream import Watcher
from callgate.agent.window import Window
from callgate.blocking import call_hook
from callgate.errors import LedgerError
from callgate.gate.batch import Batch, LeaseLost, fence
from callgate.gate.clerk import WAITING, Clerk
from callgate.gate.core import Core, Place
from callgate.gate.replies import record_reply
from callgate.gate.states import MOVES
from callgate.gate.views import Run, plus_usage
from callgate.jsontext import loads, storable
from callgate.ledger.leases import Lease
from callgate.ledger.rows import CallRow, MessageRow, RunRow, new_id
from callgate.models import Model, ModelError
from callgate.models.wire import Reply
from callgate.user import User

if TYPE_CHECKING:
    from callgate.router import Router

T = TypeVar("T")
_GO_ON = "Go on with the user's request that is still open. Don't repeat a call that was already made."


class Setup(NamedTuple):
    """What an agent brings to each of its runs."""

    core: Core
    model: Model
    instructions: str | Callable[[User], Any] | None
    budget: Budget
    router: "Router | None"


class Order(NamedTuple):
    """What one caller wants of one run."""

    place: Place
    run_id: str
    user: User
    veto: str | None
    """Why nothing may run for this user."""
    ask: ownership.Asking | None
    """None for a resume."""
    output: Any
    watcher: Watcher | None


class Drive:
    def __init__(self, setup: Setup, order: Order, taken: ownership.Taken, lease: Lease) -> None:
        self.setup, self.taken, self.lease = setup, taken, lease
        self.place, self.user, self.veto = order.place, order.user, order.veto
        self.output, self.watcher = order.output, order.watcher
        self.core, self.budget, self.codec = setup.core, setup.budget, setup.model.codec
        self.row = taken.run
        """The run as our last transaction left it."""
        self.options = loads(taken.run.options or "{}")
        self.failures = taken.run.failures
        self.owes = taken.conversation.owed is not None
        self.began = time.monotonic() - taken.run.seconds
        self.deadline = self.began + setup.budget.seconds
        self.cancelled = False
        """Set before `Agent.cancel` cancels our task, to tell that from the caller's own cancel."""

    async def run(self) -> Run:
        try:
            try:
                return await self._loop()
            except ModelError as error:
                return await self._fail(error)
            except TimeoutError:
                if time.monotonic() < self.deadline:
                    raise
                return await self._end("stopped", self.budget.spent(self.row, 0, self.budget.seconds))
        except LeaseLost:
            return await self._as_it_is()
        except LedgerError:
            raise  # The lease will lapse, and then anyone can go on.
        except BaseException as error:
            if self.cancelled:
                return await self._as_it_is()
            cause = "" if isinstance(error, asyncio.CancelledError) else f" by {type(error).__name__}"
            with suppress(LeaseLost, LedgerError):
                await self._end("failed", f"The run was interrupted{cause}.")
            raise

    async def _loop(self) -> Run:
        await self._prepare()
        calls = [] if self.taken.is_new else await self._finish_step()
        while True:
            while any(call.state == "waiting" for call in calls):
                if run := await self._commit(partial(self._pause, seen=calls)):
                    return run
                calls = await self._finish_step()
            await self._observe(calls)
            if reason := self.taken.conversation.halted or self.budget.spent(
                self.row, self.failures, time.monotonic() - self.began
            ):
                return await self._end("stopped", reason)
            asked = time.monotonic()
            async with asyncio.timeout(self.deadline - asked):
                reply = await self.prompter.ask(self._wire_choice(), self.watcher.text if self.watcher else None)
            outcome = await (self._call if reply.calls else self._answer)(reply, time.monotonic() - asked)
            if isinstance(outcome, Run):
                return outcome
            calls = outcome

    async def _prepare(self) -> None:
        conversation, given = self.taken.conversation, self.setup.instructions
        self.offer = Offer(self.core, self.setup.router, self.user, conversation.offered)
        window = Window(self.taken.messages, conversation.prefix)
        if self.setup.router and self.row.steps == 0:
            said = [m for m in window.messages if m.run_id == self.row.id and m.role == "user"]
            await self.offer.for_message(" ".join(history.codec_of(m).text(history.items_of(m)) for m in said))
            self.offer.add([self.options.get("tool_choice", "")])
        instructions = await call_hook(given, self.user) if callable(given) else given
        instructions = instructions and storable(instructions)
        self.prompter = Prompter(self.setup.model, instructions, self.offer, window, self.row.id, self._commit)

    async def _finish_step(self) -> list[CallRow]:
        """Go on with the calls of the last reply."""
        return await self._batch().run(lambda clerk: clerk.book.calls_of(self._own(clerk), self.row.steps))

    async def _observe(self, calls: list[CallRow]) -> None:
        """Put what the model has yet to hear into its window."""
        window = self.prompter.window
        if calls:
            self.failures = 0 if any(call.state == "done" for call in calls) else self.failures + 1
            self.offer.learn(calls)
        ours = history.is_open(window.last) and window.last.run_id == self.row.id
        if ours and not self.owes and not any(call.state in MOVES for call in calls):
            window.add_unsaved(history.results_after(window.last, calls))
        elif self.owes or history.is_open(window.last):

            def catch_up(clerk: Clerk) -> tuple[list[MessageRow], bool]:
                return history.catch_up(clerk, window.last, self.codec), clerk.book.conversation.owed is not None

            added, self.owes = await self._commit(catch_up)
            window.extend(added)
        if not self.taken.is_new and self.row.steps == self.taken.run.steps:
            if window.last.role == "assistant" or window.last.run_id != self.row.id:
                window.add_unsaved(history.note_after(window.last, self.row.id, self.codec, _GO_ON))

    async def _call(self, reply: Reply, seconds: float) -> list[CallRow]:
        batch, choice = self._batch(), self._choice()
        for wire in reply.calls:
            batch.screen(new_id("call"), self.row.id, batch.catalogue.own_name(wire.name), wire.arguments)
        stored: list[MessageRow] = []

        def opening(clerk: Clerk) -> list[CallRow]:
            run = self._own(clerk)
            calls = record_reply(clerk, run, reply, batch.screened)
            stored[:] = self._store(clerk, run, reply, calls, seconds)
            for call in calls:
                if call.state != "proposed":
                    continue
                if call.position >= self.budget.calls or self.budget.out_of_tokens(run):
                    clerk.move(call, "skipped", "The run's budget is spent.", rule="budget")
                elif choice not in (None, "auto", "required", call.tool):
                    clerk.move(call, "skipped", f"The application set tool_choice to {choice}.", rule="tool_choice")
            return calls

        calls = await batch.run(opening)
        self._saved()
        self.prompter.window.extend(stored)
        return calls

    async def _answer(self, reply: Reply, seconds: float) -> Run | list[CallRow]:
        """A reply without calls: the end of the run, or a reason to ask again."""
        schema, fault = self.options.get("output"), None
        if reply.stop == "end" and schema is not None:
            fault = answer.fault(reply.text, self.output, schema)
        goes_on = fault or reply.stop in ("pause", "discard", "overflow")
        self.failures += bool(goes_on and reply.stop != "pause")

        def work(clerk: Clerk) -> Run | list[MessageRow]:
            run = self._own(clerk)
            record_reply(clerk, run, reply, {})
            stored = self._store(clerk, run, reply, [], seconds)
            if goes_on:
                return stored
            run.text = reply.text
            answered = reply.stop == "end" or (reply.stop == "refused" and reply.text and schema is None)
            reason = f"The model's reply was cut off or refused ({reply.finish or 'no stop reason'})."
            ownership.release(clerk, run, "done" if answered else "failed", None if reply.stop == "end" else reason)
            return ownership.view(clerk, run)

        outcome = await self.core.write(self.place, work)
        if isinstance(outcome, Run):
            return outcome
        self._saved()
        window = self.prompter.window
        window.extend(outcome)
        if fault or (outcome and reply.stop != "pause"):
            text = f"That answer doesn't fit the schema ({fault}). Give it again, as JSON alone." if fault else _GO_ON
            window.add_unsaved(history.note_after(window.last, self.row.id, self.codec, text))
        return []

    def _store(self, clerk: Clerk, run: RunRow, reply: Reply, calls: list[CallRow], seconds: float) -> list[MessageRow]:
        window, conversation = self.prompter.window, clerk.book.conversation
        conversation.prefix, conversation.offered = window.prefix, self.offer.stored or conversation.offered
        run.failures = self.failures
        if not reply.items:
            return []
        items = self.codec.replay(reply, [call.provider_id or "" for call in calls])
        lead_in = self.prompter.lead_in()
        message = history.after(lead_in[-1] if lead_in else window.last, run.id, "assistant", self.codec, items)
        message.step, message.calls, message.seconds = run.steps, len(calls), seconds
        message.usage = plus_usage(None, reply.usage)
        return clerk.book.add_messages([*lead_in, message])

    def _pause(self, clerk: Clerk, seen: list[CallRow]) -> Run | None:
        """Let go while a person decides; unless one already has, and would then find nobody to go on."""
        if any(clerk.book.call(call.id).state != call.state for call in seen):
            return None
        ownership.release(clerk, self.row, "waiting", WAITING)
        return ownership.view(clerk, self.row)

    async def _fail(self, error: ModelError) -> Run:
        if error.kind != "halt":
            return await self._end("failed", str(error))
        await self._commit(lambda clerk: setattr(clerk.book.conversation, "halted", str(error)))
        return await self._end("stopped", str(error))

    async def _end(self, status: str, reason: str | None) -> Run:
        def work(clerk: Clerk) -> Run:
            # Not through `_own`: after an interruption we can't know which messages are stored.
            run = fence(clerk, self.lease)
            run.seconds = time.monotonic() - self.began
            rule = "interrupted" if status == "failed" else "budget"
            ownership.interrupt(clerk, run, status, reason or "", rule)
            return ownership.view(clerk, run)

        return await self.core.write(self.place, work)

    async def _as_it_is(self) -> Run:
        return await self.core.write(self.place, lambda clerk: ownership.view(clerk, clerk.book.run(self.row.id)))

    async def _commit(self, work: Callable[[Clerk], T]) -> T:
        def owned(clerk: Clerk) -> T:
            self._own(clerk)
            return work(clerk)

        result = await self.core.write(self.place, owned)
        self._saved()
        return result

    def _own(self, clerk: Clerk) -> RunRow:
        """Pass the fence, and store what was put off until the next transaction. `_saved` follows the commit."""
        run = self.row = fence(clerk, self.lease)
        run.seconds = time.monotonic() - self.began
        clerk.book.add_messages(self.prompter.window.unsaved)
        if self.prompter.side_usage:
            run.usage = plus_usage(run.usage, self.prompter.side_usage)
        return run

    def _saved(self) -> None:
        self.prompter.window.unsaved.clear()
        self.prompter.side_usage = None

    def _batch(self) -> Batch:
        self.offer.refresh()
        watch = self.watcher.call if self.watcher else None
        return Batch(
            self.core,
            self.place,
            self.user,
            self.lease,
            self.offer.catalogue,
            self.veto,
            self.deadline,
            True,
            watch=watch,
        )

    def _choice(self) -> str | None:
        """A forced call holds for the first step alone, or the model could never answer."""
        choice: str | None = self.options.get("tool_choice")
        return choice if choice == "none" or self.row.steps == 0 else None

    def _wire_choice(self) -> str | None:
        choice = self._choice()
        return choice and self.offer.catalogue.wire_names.get(choice, choice)
