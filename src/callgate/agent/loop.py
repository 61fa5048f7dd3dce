"""The agent's loop: ask the model, take its calls through the gate, and tell it the results, until it answers."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from callgate.agent import fallback, live, output, ownership
from callgate.agent.budget import Budget
from callgate.agent.message import UserMessage
from callgate.agent.meter import Meter, QuotaSpent
from callgate.agent.request import Requester
from callgate.agent.tool_selection import ToolSelection
from callgate.agent.window import Window
from callgate.errors import ConfigError, LedgerError
from callgate.gate import history, run_endings, runs
from callgate.gate.decisions import Refuse
from callgate.gate.pipeline import Pipeline
from callgate.gate.run_endings import Ending
from callgate.gate.runs import LeaseLost
from callgate.gate.runtime import CurrentUser, Runtime
from callgate.gate.states import OPEN, Cause, Door, State, Status
from callgate.gate.submit import RequestedCall, Submission
from callgate.gate.transitions import DEFERRED_REASON, WAITING_REASON, mark_untrusted
from callgate.gate.views import Run, usage_of
from callgate.jsontext import loads, storable
from callgate.ledger import ConversationKey, LedgerState, Needs, Transaction
from callgate.ledger.leases import Lease
from callgate.ledger.rows import CallRow, MessageRow, RunRow, new_id
from callgate.models import Model, ModelError, Usage
from callgate.models.wire import Codec, Reply
from callgate.user import User
from callgate.user_code import HookTimeout, call_hook

if TYPE_CHECKING:
    from callgate.router import Router

T = TypeVar("T")
_GO_ON = "Go on with the user's request that is still open. Don't repeat a call that was already made."
_NOT_IN_SCHEMA = "That answer doesn't fit the schema ({}). Give it again, as JSON alone."
_REFUSED = "The provider refused your last reply. Try again, and make each call fit its tool's schema."
_HELD = "An approved call can't run just now, and will be tried again."


class AgentSetup(NamedTuple):
    """What an agent brings to each of its runs."""

    runtime: Runtime
    models: Sequence[Model]
    instructions: str | Callable[[User], Any] | None
    budget: Budget
    router: "Router | None"


class Watcher(NamedTuple):
    """A caller who wants a run's text as it comes, and to know when the run is in the ledger."""

    on_claim: Callable[[ownership.ClaimedRun], None]
    is_stream: bool = False
    """Whether the run belongs to the reader of its events. Otherwise it works in the background."""


class RunRequest(NamedTuple):
    """What one caller wants of one run."""

    key: ConversationKey
    run_id: str
    caller: CurrentUser
    message: UserMessage | None
    """None for a resume."""
    output: Any
    watcher: Watcher | None
    began: float
    """When the caller asked, by `time.monotonic`."""

    @property
    def is_in_background(self) -> bool:
        return self.watcher is not None and not self.watcher.is_stream


class RunLoop:
    """One owner's work on one run, from its claim to its release."""

    def __init__(self, setup: AgentSetup, request: RunRequest, claimed: ownership.ClaimedRun, lease: Lease) -> None:
        self.request = request
        self.is_cancelled = False
        """`Agent.cancel` sets this before it cancels our task, to tell that from the caller's own cancel."""
        self.writes = ownership.started_writes(claimed.all_calls)
        """The ids of the run's writes that are known to have started."""
        self._runtime, self._budget, self._models = setup.runtime, setup.budget, setup.models
        self._instructions = setup.instructions
        self._claimed, self._lease, self._hub = claimed, lease, live.hub_of(setup.runtime)
        self._run = claimed.run
        """The run as our last transaction left it."""
        self._options = loads(claimed.run.options or "{}")
        self._failures, self._has_untold_calls = claimed.run.failures, claimed.has_untold_calls
        self._discarded_steps, self._fault = 0, ""
        """How many of its model's replies the provider has refused, and what it said if the latest was one."""
        self._began = request.began - claimed.run.seconds
        self._deadline = self._began + setup.budget.seconds
        user, conversation = request.caller.user, claimed.conversation
        self._meter = Meter(setup.runtime, user, lambda: self.transact(Needs(), lambda state: None))
        self._tools = ToolSelection(setup.runtime, setup.router, user, conversation.offered, self._meter)
        window, model = Window(claimed.messages, conversation.prefix), fallback.in_order(setup.models)[0]
        self._requester = Requester(model, self._tools, window, self._run.id, self, self._meter)

    async def run(self) -> Run:
        """Work until the run ends or waits. Whatever stops the work, the run is released if the ledger allows it."""
        try:
            return await self._run_or_fail()
        except LeaseLost:
            return await self._as_it_is()
        except LedgerError:
            raise  # The lease will expire, and then any process can go on.
        except BaseException as error:
            if self.is_cancelled or (self.request.is_in_background and isinstance(error, asyncio.CancelledError)):
                return await self._as_it_is()
            cause = "" if isinstance(error, asyncio.CancelledError) else f" by {type(error).__name__}"
            with suppress(LeaseLost, LedgerError):
                await self._end(Ending.INTERRUPTED, f"The run was interrupted{cause}.")
            raise

    async def transact(self, needs: Needs, work: Callable[[LedgerState], T]) -> T:
        """Commit `work` with what the run has done since its last transaction, if the run is still ours."""
        progress = self._progress()
        needs.runs.add(self._run.id)

        def save_then_work(state: LedgerState) -> tuple[RunRow, T]:
            run = self._check_lease(state)
            runs.save_progress(state, run, progress)
            return run, work(state)

        self._run, result = await self._runtime.transact(self._lease.key, needs, save_then_work)
        self._mark_saved(progress)
        return result

    async def read(self, work: Callable[[Transaction], T]) -> T:
        return await self._runtime.ledger.read(work)

    async def _run_or_fail(self) -> Run:
        try:
            return await self._loop()
        except ModelError as error:
            reason = str(error)
            if error.kind == "halt":
                await self.transact(Needs(), lambda state: setattr(state.conversation, "halted", reason))
            return await self._end(Ending.of(error), reason, error.kind)
        except QuotaSpent as error:
            return await self._end(Ending.QUOTA, str(error))
        except HookTimeout as error:  # Every other function's time-out is handled where it is called.
            return await self._end(Ending.INSTRUCTIONS, f"The agent's instructions could not be made: {error}.")
        except TimeoutError:
            if time.monotonic() < self._deadline:
                raise
            return await self._end(Ending.BUDGET, self._budget.why_spent(self._run, 0, is_out_of_time=True))

    async def _loop(self) -> Run:
        await self._select_tools()
        calls = await self._resume_calls(self._claimed.calls)
        to_answer = self._budget.seconds_to_answer(self._claimed.all_calls)
        while True:
            while any(call.state in (State.WAITING, State.APPROVED, State.DEFERRED) for call in calls):
                paused = await self._pause(calls)
                if isinstance(paused, Run):
                    return paused
                calls = await self._resume_calls(paused)
            await self._tell_results(calls)
            if halted := self._claimed.conversation.halted:
                return await self._end(Ending.HALTED, halted)
            asked, to_answer = time.monotonic(), to_answer or self._budget.seconds_to_answer(calls)
            deadline = max(self._deadline, asked + to_answer)
            if spent := self._budget.why_spent(self._run, self._failures, is_out_of_time=asked >= deadline):
                return await self._end(Ending.BUDGET, f"{spent} {self._fault}".rstrip())
            if is_last := asked >= self._deadline:
                to_answer = 0
            async with asyncio.timeout(deadline - asked):
                reply = await self._ask(deadline, "none" if is_last else self._wire_choice())
            stored = self._requester.stored_reply(time.monotonic() - asked)
            self._fault = reply.fault
            if reply.calls:
                calls = await self._submit_calls(reply, stored)
            elif run := await self._take_answer(reply, stored, deadline):
                return run
            else:
                calls = []

    async def _ask(self, deadline: float, tool_choice: str | None) -> Reply:
        if callable(self._instructions):
            if not isinstance(made := await call_hook(self._instructions, self.request.caller.user), str | None):
                raise ConfigError(f"The instructions function must return text, not a {type(made).__name__}.")
            self._instructions = made
        self._tools.refresh()
        instructions = self._tools.with_instructions_of_servers(self._instructions and storable(self._instructions))
        ask, watcher = partial(self._requester.ask, instructions, tool_choice), self.request.watcher
        if watcher is None:
            return await fallback.ask_in_order(self._models, ask, None, deadline)
        with live.Speaker(self._hub, self._run.id, self._run.steps + 1, is_final=watcher.is_stream) as speaker:
            return await fallback.ask_in_order(self._models, ask, speaker, deadline)

    async def _select_tools(self) -> None:
        if self._tools.has_router and self._run.steps == 0:
            said = [m for m in self._claimed.messages if m.run_id == self._run.id and m.role == "user"]
            async with asyncio.timeout(self._deadline - time.monotonic()):
                await self._tools.add_for(" ".join(history.codec_of(m).text(history.items_of(m)) for m in said))
            self._tools.add([self._options.get("tool_choice", "")])

    async def _submit_calls(self, reply: Reply, stored: runs.StoredReply) -> list[CallRow]:
        """Take a reply's calls through the gate. The transaction that decides them also stores the reply."""
        pipeline, requested = self._pipeline(), list[RequestedCall]()
        tokens, progress = usage_of(self._run.usage) + reply.usage, self._progress()
        for position, sent in enumerate(reply.calls, self._run.calls):
            name = pipeline.catalogue.own_name(sent.name)
            requested.append(RequestedCall(new_id("call"), name, sent.arguments, self._skip(name, position, tokens)))
        submission = Submission(
            user=self.request.caller.user,
            door=Door.AGENT,
            run_id=self._run.id,
            calls=requested,
            reply=reply,
            has_lasting_ids=False,
            progress=progress,
            stored_reply=stored,
        )
        calls = await pipeline.submit(submission)
        self._run = pipeline.run or self._run
        self._mark_saved(progress, stored)
        self.writes += ownership.started_writes(calls.values())
        return _in_reply(calls)

    async def _resume_calls(self, calls: list[CallRow]) -> list[CallRow]:
        resumed = _in_reply(await self._pipeline().resume(calls)) if calls else []
        self.writes += ownership.started_writes(resumed)
        return resumed

    async def _tell_results(self, calls: list[CallRow]) -> None:
        """Put what the model has yet to hear into its window."""
        window = self._requester.window
        is_our_turn = history.lacks_results(window.last) and window.last.run_id == self._run.id
        if calls:  # A step counts as its results are first told, and not again at each resume.
            self._failures = 0 if any(call.state == State.DONE for call in calls) else self._failures + is_our_turn
            self._tools.add_found_by(calls)
        if is_our_turn and not self._has_untold_calls and not any(call.state in OPEN for call in calls):
            window.add_unsaved(history.results_after(window.last, calls))
        elif self._has_untold_calls or history.lacks_results(window.last):

            def catch_up(state: LedgerState) -> tuple[list[MessageRow], bool]:
                return history.catch_up(state, self._codec), history.has_untold_calls(state)

            added, self._has_untold_calls = await self.transact(Needs(last_message=True, untold_calls=True), catch_up)
            window.extend(added)
        if not self._claimed.is_new and self._run.steps == self._claimed.run.steps:
            if window.last.role == "assistant" or window.last.run_id != self._run.id:
                window.add_unsaved(history.note_after(window.last, self._run.id, self._codec, _GO_ON))

    async def _take_answer(self, reply: Reply, stored: runs.StoredReply, deadline: float) -> Run | None:
        """Store a reply without calls. Return the run if that ends it, or None if the model is to be asked again."""
        schema, fault = self._options.get("output"), None
        if reply.stop == "end" and schema is not None:
            fault = await output.find_fault(reply.text, self.request.output, schema, deadline)
        goes_on = fault or reply.stop in ("pause", "discard", "overflow")
        self._failures += bool(goes_on and reply.stop != "pause")

        def store(state: LedgerState) -> Run | None:
            run = state.run(self._run.id)
            runs.count_step(state, run, reply)
            if reply.untrusted:
                mark_untrusted(state, reply.untrusted)
            runs.store_reply(state, run, reply, stored, [])
            run.text = None if goes_on else reply.text
            if goes_on:
                return None
            # A model's refusal is its answer. What a filter has let through is only the start of one.
            is_refusal = reply.stop == "refused" and reply.finish != "content_filter"
            is_answer = reply.stop == "end" or (is_refusal and reply.text and schema is None)
            reason = f"The model's reply was cut off or refused ({reply.finish or 'no stop reason'})."
            status = Status.DONE if is_answer else Status.FAILED
            run_endings.release(state, run, status, None if reply.stop == "end" else reason)
            return run_endings.view(state, run)

        if run := await self.transact(Needs(calls_of_runs={self._run.id}), store):
            return run
        self._requester.mark_saved(stored)
        self._discarded_steps += reply.stop == "discard"
        if fault or reply.fault or (reply.items and reply.stop != "pause"):
            # Not the provider's own words, which name its address.
            text = _NOT_IN_SCHEMA.format(fault) if fault else _REFUSED if reply.fault else _GO_ON
            window = self._requester.window
            window.add_unsaved(history.note_after(window.last, self._run.id, self._codec, text))
        return None

    async def _pause(self, seen: list[CallRow]) -> Run | list[CallRow]:
        """Release the run while others decide or end its calls. If they have, return the calls as they are now."""
        needs_person = any(call.state == State.WAITING for call in seen)

        def pause(state: LedgerState) -> Run | list[CallRow]:
            if any(state.calls[call.id].state != call.state for call in seen):
                return state.calls_of_step(self._run.id, seen[0].step)
            run = state.run(self._run.id)
            if not any(call.state in (State.WAITING, State.APPROVED) for call in seen):
                run_endings.release(state, run, Status.DEFERRED, DEFERRED_REASON)
                return run_endings.view(state, run)
            run_endings.release(state, run, Status.WAITING, WAITING_REASON if needs_person else _HELD)
            if not needs_person or any(call.held not in (None, Cause.EARLIER_WRITE) for call in seen):
                # An approved call could not run just now, so any process may try again.
                run.due_at = state.now
            return run_endings.view(state, run)

        return await self.transact(Needs(calls_of_runs={self._run.id}), pause)

    async def _end(self, ending: Ending, reason: str | None, error: str | None = None) -> Run:
        status = Status.STOPPED if ending in (Ending.BUDGET, Ending.QUOTA, Ending.HALTED) else Status.FAILED

        # Not through `transact`: after an interruption we can't know which of our messages are stored.
        def end(state: LedgerState) -> Run:
            run = self._check_lease(state)
            runs.save_progress(state, run, self._progress()._replace(messages=[]))
            cause = Cause.INTERRUPTED if status == Status.FAILED else Cause.BUDGET
            run_endings.interrupt(state, run, status, cause, reason or "", ending)
            run.error = error
            return run_endings.view(state, run)

        return await self._runtime.transact(self._lease.key, run_endings.needs_to_end(self._run.id), end)

    async def _as_it_is(self) -> Run:
        def count(state: LedgerState) -> None:
            for tokens in self._meter.unsaved:
                runs.count_tokens(state, state.run(self._run.id), tokens)

        if self._meter.unsaved:  # They were spent, though the run is no longer ours.
            await self._runtime.transact(self._lease.key, Needs(runs={self._run.id}), count)
        return await self._runtime.get_run(self._run.id)

    def _check_lease(self, state: LedgerState) -> RunRow:
        if run := runs.renew_lease(state, self._lease):
            return run
        raise LeaseLost(self._lease)

    def _progress(self) -> runs.Progress:
        return runs.Progress(
            seconds=time.monotonic() - self._began,
            failures=self._failures,
            messages=list(self._requester.window.unsaved),
            tokens=list(self._meter.unsaved),
        )

    def _mark_saved(self, progress: runs.Progress, reply: runs.StoredReply | None = None) -> None:
        del self._meter.unsaved[: len(progress.tokens)]  # `find_tools` may have added more since.
        self._requester.mark_saved(reply)

    @property
    def _codec(self) -> Codec:
        return self._requester.model.codec

    def _pipeline(self) -> Pipeline:
        self._tools.refresh()
        caller = self.request.caller
        return Pipeline(
            self._runtime,
            caller.user,
            self._lease,
            self._tools.catalogue,
            deny_reason=caller.deny_reason,
            deadline=self._deadline,
            wait_for_running_calls=True,
            is_in_background=self.request.is_in_background,
            on_change=self._hub.report,
        )

    def _skip(self, tool: str, position: int, tokens: Usage) -> Refuse | None:
        """Return the refusal for a call that the run's budget or its `tool_choice` rules out."""
        if position >= self._budget.calls or self._budget.is_out_of_tokens(tokens):
            return Refuse(State.SKIPPED, Cause.BUDGET, "The run's budget is spent.")
        if (choice := self._choice()) not in (None, "auto", "required", tool):
            return Refuse(State.SKIPPED, Cause.TOOL_CHOICE, f"The application set tool_choice to {choice}.")
        return None

    def _choice(self) -> str | None:
        """Return the `tool_choice` of this step. A forced call holds for the first alone, or no answer could come."""
        choice: str | None = self._options.get("tool_choice")
        return choice if choice == "none" or self._run.steps == self._discarded_steps else None

    def _wire_choice(self) -> str | None:
        choice = self._choice()
        return choice and self._tools.catalogue.wire_names.get(choice, choice)


def _in_reply(calls: dict[str, CallRow]) -> list[CallRow]:
    """Return a pipeline's calls in the reply's order, with any that an approver made in place of the model's."""
    return sorted((call for call in calls.values() if call.state != State.REPLACED), key=lambda call: call.position)
