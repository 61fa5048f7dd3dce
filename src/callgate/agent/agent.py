"""`Agent`: the public methods, which claim a run and hand it to the loop."""

import asyncio
import os
import sys
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from pydantic_core import ValidationError

from callgate import telemetry
from callgate.agent import background, customer, fallback, following, identity, ownership
from callgate.agent import output as typed_output
from callgate.agent.budget import Budget
from callgate.agent.cursor import Cursor, placed
from callgate.agent.loop import AgentSetup, RunLoop, RunRequest, Watcher
from callgate.agent.message import Message, UserMessage
from callgate.agent.profile import Source
from callgate.agent.stream import blocking_stream, stream
from callgate.blocking import blocking, run_blocking
from callgate.cancellation import wait_despite_cancels
from callgate.errors import ConfigError, Conflict, LedgerError, NotFound, did_you_mean
from callgate.events import CustomerEvent, Event
from callgate.gate import Gate, Run, run_endings
from callgate.gate.gate import runtime_of
from callgate.gate.recovery import sweep
from callgate.gate.runtime import CurrentUser, Runtime, awaiting_alerts
from callgate.gate.states import OPEN, Status
from callgate.jsontext import digest, dumps
from callgate.ledger import ConversationKey, Transaction, queries
from callgate.ledger.leases import Lease
from callgate.ledger.rows import CallRow, RunRow, new_id
from callgate.models import Model
from callgate.user import User, check_name
from callgate.user_code import HookTimeout, call_hook, seconds_until

if TYPE_CHECKING:
    from callgate.router import Router

_CHOICES = ("auto", "none", "required")
_RECOVERED_AT_ONCE = 64


class RunOptions(TypedDict, total=False):
    conversation: str | None
    run_id: str | None
    tool_choice: str | None
    output: Any


class Agent:
    """A model that works through a gate. It keeps no state: any process with the same one can go on.

    `model` may be a list. Each later model then takes the steps for which those before it are unavailable.
    """

    def __init__(
        self,
        model: fallback.Models = None,
        gate: Gate | None = None,
        *,
        instructions: str | Callable[[User], Any] | None = None,
        budget: Budget = Budget(),  # noqa: B008
        router: "Router | None" = None,
        tool_choice: str | None = None,
        output: Any = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(gate, Gate):
            raise ConfigError('An agent needs a model and a gate: Agent("openai:NAME", Gate([...])).')
        if not (instructions is None or isinstance(instructions, str) or callable(instructions)):
            raise ConfigError("instructions must be text, or a function of the user that gives text.")
        self.models = fallback.read_models(model)
        self.gate, self.instructions, self.budget, self.router = gate, instructions, budget, router
        self.tool_choice, self.output = tool_choice, output
        self.name = identity.DEFAULT_NAME if name is None else check_name("An agent's name", name)
        self._options(tool_choice, output)
        self._at_work: dict[str, tuple[RunLoop, asyncio.Task[Run]]] = {}
        made_in = os.path.abspath(sys._getframe(1).f_code.co_filename)
        self._identity = identity.Identity(made_in, is_named=name is not None)
        identity.register(self)

    @property
    def model(self) -> Model:
        """Return the first of `models`. Setting this replaces them all."""
        return self.models[0]

    @model.setter
    def model(self, model: fallback.Models) -> None:
        self.models = fallback.read_models(model)

    async def run(self, message: Message, *, user: User | str, **options: Unpack[RunOptions]) -> Run:
        """Answer a user's message: text, or a list of texts, `File`s and the provider's own content parts.

        With no `conversation` it starts a new one. The same `run_id` again continues or gives that run.
        """
        return await self._run(message, user, None, **options)

    async def start(self, message: Message, *, user: User | str, **options: Unpack[RunOptions]) -> Run:
        """Do as `run` does, but give the `Run` as soon as it is in the ledger, and work on in the background.

        The work is a task on the caller's event loop. If that loop closes first, it moves to callgate's own. If the
        gate or the process ends, a write that has started is finished and recorded, and `recover` goes on with the run.
        """
        run = await background.start(
            runtime_of(self.gate),
            lambda watcher: self._run(message, user, watcher, **options),
            lambda run_id, watcher: self._resume(run_id, options.get("output"), watcher),
        )
        return placed(run, Cursor()) if run.status == "running" else run

    async def follow(self, run_id: str, after: str | None = None, *, output: Any = None) -> AsyncGenerator[Event, None]:
        """Yield a run's events in any process, from its start or after the event with the id `after`.

        The last is the `Run`, once it has ended, waits or is deferred. Leaving early stops nothing.
        """
        async with aclosing(following.follow(runtime_of(self.gate), run_id, after)) as events:
            async for event in events:
                yield await _with_typed_output(event, output or self.output) if isinstance(event, Run) else event

    def stream(
        self, message: Message, *, user: User | str, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Event, None]:
        """Do as `run` does, but yield text and calls as they come, and last the `Run`."""
        return stream(self.gate, lambda watcher: self._run(message, user, watcher, **options))

    async def follow_for_customer(
        self, run_id: str, after: str | None = None, *, user: User | str
    ) -> AsyncGenerator[CustomerEvent, None]:
        """Return what `follow` yields, in the form for the browser of `user`. Another user's run is `NotFound`.

        Await it before you begin a response, so that a refusal can still be an HTTP error.
        """
        runtime, reader = runtime_of(self.gate), User.of(user)

        def check(tx: Transaction) -> None:
            run = queries.run(tx, run_id)
            if (run.user_id, run.tenant or None) != (reader.id, reader.tenant):
                raise NotFound(f"There is no run {run_id!r:.80}.")
            following.find_place(tx, run_id, after)

        await runtime.ledger.read(check)
        return customer.follow(runtime, run_id, after)

    async def resume(self, run_id: str, *, output: Any = None) -> Run:
        """Go on after an answer to a waiting call, a provider's failure or a crash."""
        return await self._resume(run_id, output, None)

    def resume_stream(self, run_id: str, *, output: Any = None) -> AsyncGenerator[Event, None]:
        return stream(self.gate, lambda watcher: self._resume(run_id, output, watcher))

    async def cancel(self, run_id: str) -> Run:
        """Stop a run for good, in whichever process it works. Its waiting calls are skipped."""
        run = await run_endings.cancel(runtime_of(self.gate), run_id)
        if at_work := self._at_work.get(run_id):
            loop, task = at_work
            loop.is_cancelled = True
            task.get_loop().call_soon_threadsafe(task.cancel)
        return run

    async def recover(self) -> list[Run]:
        """Continue this agent's runs whose owner died or whose wait is over, then do as `Gate.recover` does."""
        runtime, slots = runtime_of(self.gate), asyncio.Semaphore(_RECOVERED_AT_ONCE)

        async def go_on(run: RunRow) -> Run | None:
            async with slots:
                try:
                    return await self.resume(run.id)
                except Conflict:
                    return None  # Its conversation is busy, so it stays due.

        await sweep(runtime)
        due = await runtime.ledger.read(partial(due_runs, self))
        outcomes = await asyncio.gather(*map(go_on, due), return_exceptions=True)
        await self.gate.recover()
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return [outcome for outcome in outcomes if isinstance(outcome, Run)]

    run_sync = blocking(run)
    start_sync = blocking(start)
    resume_sync = blocking(resume)
    cancel_sync = blocking(cancel)
    recover_sync = blocking(recover)

    def stream_sync(self, message: Message, *, user: User | str, **options: Unpack[RunOptions]) -> Iterator[Event]:
        return blocking_stream(self.stream(message, user=user, **options))

    def resume_stream_sync(self, run_id: str, *, output: Any = None) -> Iterator[Event]:
        return blocking_stream(self.resume_stream(run_id, output=output))

    def follow_sync(self, run_id: str, after: str | None = None, *, output: Any = None) -> Iterator[Event]:
        return blocking_stream(self.follow(run_id, after, output=output))

    def follow_for_customer_sync(
        self, run_id: str, after: str | None = None, *, user: User | str
    ) -> Iterator[CustomerEvent]:
        return blocking_stream(run_blocking(self.follow_for_customer(run_id, after, user=user)))

    async def _run(
        self, message: Message, user: User | str, watcher: Watcher | None, **options: Unpack[RunOptions]
    ) -> Run:
        return await self._serve(self._request(message, User.of(user), watcher, **options))

    def _request(
        self,
        message: Message,
        user: User,
        watcher: Watcher | None,
        *,
        conversation: str | None = None,
        run_id: str | None = None,
        tool_choice: str | None = None,
        output: Any = None,
    ) -> RunRequest:
        output = output or self.output
        options = self._options(tool_choice or self.tool_choice, output)
        note = typed_output.instruction(options["output"]) if output else None
        said = UserMessage.of(message, dumps(options) if options else None, note)
        if conversation is None:
            # It derives from the run's id, so that a retried request finds the conversation that the first one made.
            conversation = new_id("conv") if run_id is None else f"conv_{digest(run_id)}"
        run_id = new_id("run") if run_id is None else check_name("run_id", run_id)
        key = ConversationKey.of(user, conversation)
        return RunRequest(key, run_id, CurrentUser(user), said, output, watcher, time.monotonic())

    async def _resume(self, run_id: str, output: Any, watcher: Watcher | None) -> Run:
        runtime, began, output = runtime_of(self.gate), time.monotonic(), output or self.output
        found = await runtime.ledger.read(lambda tx: queries.run(tx, run_id))
        if caller := await runtime.current_user(found, seconds_until(began + self.budget.seconds)):
            return await self._serve(
                RunRequest(ConversationKey.of_row(found), run_id, caller, None, output, watcher, began)
            )
        run = await runtime.get_run(run_id)
        if run.status in (Status.DONE, Status.STOPPED):
            return await _with_typed_output(run, output)
        return replace(run, reason="The user could not be looked up just now, so this will be tried again later.")

    async def _serve(self, request: RunRequest) -> Run:
        """Hold a lease on the run while we work on it."""
        runtime, key = runtime_of(self.gate), request.key
        for model in self.models:  # A fallback that lacks its key must not first show that in an outage.
            model.check()
        await self._let_abandoned_stream_end(key)
        async with awaiting_alerts(request.began + self.budget.seconds):
            with (
                telemetry.run_span(self.name, key.conversation, request.run_id, self.model.name) as span,
                runtime.ledger.leases.hold(key, request.run_id) as lease,
            ):
                try:
                    run = await self._claim_and_loop(runtime, request, lease, span)
                except asyncio.CancelledError:
                    # A cancel can come between the claim and the start of the loop.
                    release = ownership.end_lease if request.is_in_background else ownership.give_back
                    with suppress(LedgerError):
                        await runtime.transact(key, run_endings.needs_to_end(request.run_id), partial(release, lease))
                    raise
                telemetry.describe_run(span, run, request.message and request.message.content)
        return await _with_typed_output(run, request.output)

    async def _claim_and_loop(self, runtime: Runtime, request: RunRequest, lease: Lease, span: telemetry.Span) -> Run:
        claim = self._claim(request, lease, telemetry.traceparent(span))
        claimed = await runtime.transact(request.key, claim.needs(), partial(ownership.claim_run, claim))
        if isinstance(claimed, Run):
            return claimed
        telemetry.link(span, claimed.run.trace)
        loop = RunLoop(
            AgentSetup(runtime, self.models, self.instructions, self.budget, self.router), request, claimed, lease
        )
        # A task of its own, so that `cancel` can stop the run without cancelling our caller.
        self._at_work[request.run_id] = _, task = loop, asyncio.create_task(loop.run())
        if request.watcher:
            request.watcher.on_claim(claimed)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.cancel()  # Once, so that the loop can let a write finish and then release the run.
            await wait_despite_cancels(task)
            raise
        except LedgerError as error:
            raise _naming_the_run(error, request.run_id, loop.writes) from error.__cause__
        finally:
            self._at_work.pop(request.run_id, None)

    def _claim(self, request: RunRequest, lease: Lease, trace: str | None = None) -> ownership.Claim:
        return ownership.Claim(
            lease=lease,
            agent=self.name,
            profile=identity.stored_profile(self),
            why_not_own=partial(identity.why_not_own, self, was_given=True),
            codec=fallback.in_order(self.models)[0].codec,
            user=request.caller.user,
            message=request.message,
            trace=trace,
        )

    async def _let_abandoned_stream_end(self, key: ConversationKey) -> None:
        """Wait for a stream that was left with `break`. Python closes it a moment later, and until then it is busy."""
        for loop, task in list(self._at_work.values()):
            is_stream = loop.request.watcher and loop.request.watcher.is_stream
            if is_stream and loop.request.key == key and task.get_loop() is asyncio.get_running_loop():
                await asyncio.sleep(0.01)
                if task.cancelling():
                    await asyncio.wait([task])

    def _options(self, tool_choice: str | None, output: Any) -> dict[str, Any]:
        if tool_choice is not None and tool_choice not in (known := [*_CHOICES, *self.gate.tools]):
            hint = did_you_mean(str(tool_choice), known)
            raise ConfigError(f"tool_choice must be auto, none, required or a tool's name, not {tool_choice!r}.{hint}")
        options = {"tool_choice": tool_choice, "output": None if output is None else typed_output.schema_of(output)}
        return {name: value for name, value in options.items() if value is not None}


def due_runs(agent: Agent, tx: Transaction) -> list[RunRow]:
    """Return the runs that this agent should go on with.

    One with an open call of a tool that the agent lacks is left out too, since we would deny that call.
    """
    tools = agent.gate.tools

    def is_ours(run: RunRow) -> bool:
        calls = queries.calls_of(tx, run.id)
        if _why_not_own(agent, tx, run, calls):
            identity.warn_of_left_run(agent, run)
            return False
        return not any(call.state in OPEN and call.effect and call.tool not in tools for call in calls)

    return [run for run in queries.due_runs(tx) if run.agent == agent.name and is_ours(run)]


async def resume_found(agent: Agent, run_id: str) -> Run:
    """Resume a run that came from a queue, which other agents with no name may share."""

    def why_not(tx: Transaction) -> str | None:
        return _why_not_own(agent, tx, queries.run(tx, run_id), queries.calls_of(tx, run_id))

    if why := await runtime_of(agent.gate).ledger.read(why_not):
        raise Conflict(why)
    return await agent.resume(run_id)


def _why_not_own(agent: Agent, tx: Transaction, run: RunRow, calls: list[CallRow]) -> str | None:
    conversation = queries.conversation(tx, run.tenant, run.conversation)
    return identity.why_not_own(agent, run, conversation, calls) if conversation else None


def note_source(agent: Agent, path: str | os.PathLike[str]) -> Agent:
    """Say which file describes an agent that callgate itself has made. It helps to tell that agent from others."""
    agent._identity.source = Source.of(os.path.abspath(path))
    return agent


async def run_for_followers(agent: Agent, message: Message, user: User, **options: Unpack[RunOptions]) -> Run:
    """Do as `Agent.run` does for a caller who has left, so that the run's followers get its text as it comes."""
    return await agent._run(message, user, Watcher(lambda claimed: None), **options)


async def record_run(agent: Agent, message: Message, user: User, **options: Unpack[RunOptions]) -> None:
    """Store a run and its message, for another process to resume."""
    request = agent._request(message, user, None, **options)
    claim = agent._claim(request, Lease.nobodys(request.key, request.run_id))
    await runtime_of(agent.gate).transact(
        request.key, claim.needs(), partial(ownership.leave_for_others, claim), durable=True
    )


def _naming_the_run(error: LedgerError, run_id: str, writes: Iterable[str]) -> LedgerError:
    """Tell the caller to resume. The same message again would start a new run, in which a write could repeat."""
    calls = tuple(dict.fromkeys([*writes, *error.calls]))
    done = f", and its writes {', '.join(calls)} ran" if calls else ""
    named = LedgerError(
        f"Run {run_id} has begun{done}. Don't send its message again: call resume({run_id!r}) or recover() "
        f"once the ledger is back. The cause: {error}"
    )
    named.calls, named.run_id = calls, run_id
    return named


async def _with_typed_output(run: Run, output: Any) -> Run:
    if output is not None and run.status == "done":
        with suppress(ValidationError, HookTimeout):  # The run was made for another type, or its text was purged.
            return replace(run, output=await call_hook(typed_output.read, run.text, output))
    return run
