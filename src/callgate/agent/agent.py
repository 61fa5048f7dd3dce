"""The agent's public face."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from pydantic_core import ValidationError

from callgate import telemetry
from callgate.agent import answer, ownership
from callgate.agent.budget import Budget
from callgate.agent.drive import Drive, Order, Setup
from callgate.agent.stream import Watcher, blocking_stream, stream
from callgate.blocking import blocking
from callgate.errors import ConfigError, Conflict, LedgerError, did_you_mean
from callgate.events import Event
from callgate.gate import Gate, Run
from callgate.gate.answers import sweep
from callgate.gate.clerk import Clerk
from callgate.gate.core import Core, Place
from callgate.gate.gate import core_of
from callgate.jsontext import digest, dumps, storable
from callgate.ledger import Transaction, queries
from callgate.ledger.leases import Lease
from callgate.ledger.rows import RunRow, new_id
from callgate.models import Model
from callgate.models.wire import Item
from callgate.user import User, check_name

if TYPE_CHECKING:
    from callgate.router import Router

Message = str | Sequence[Item]
_CHOICES = ("auto", "none", "required")
_RECOVERED_AT_ONCE = 64


class RunOptions(TypedDict, total=False):
    conversation: str | None
    run_id: str | None
    tool_choice: str | None
    output: Any


class Agent:
    """A model that works through a gate. It keeps no state: any process with the same one can go on."""

    def __init__(
        self,
        model: str | Model | None = None,
        gate: Gate | None = None,
        *,
        instructions: str | Callable[[User], Any] | None = None,
        budget: Budget = Budget(),  # noqa: B008
        router: "Router | None" = None,
        tool_choice: str | None = None,
        output: Any = None,
        name: str = "agent",
    ) -> None:
        if not isinstance(gate, Gate):
            raise ConfigError('An agent needs a model and a gate: Agent("openai:NAME", Gate([...])).')
        if not (instructions is None or isinstance(instructions, str) or callable(instructions)):
            raise ConfigError("instructions must be text, or a function of the user that gives text.")
        self.model = model if isinstance(model, Model) else Model(model)
        self.gate, self.instructions, self.budget, self.router = gate, instructions, budget, router
        self.tool_choice, self.output = tool_choice, output
        self.name = check_name("An agent's name", name)
        self._options(tool_choice, output)
        self._at_work: dict[str, tuple[Drive, asyncio.Task[Run]]] = {}

    async def run(self, message: Message, *, user: User | str, **options: Unpack[RunOptions]) -> Run:
        """Answer a user's message: text, or the provider's own content parts.

        With no `conversation` it starts a new one. The same `run_id` again continues or gives that run.
        """
        return await self._start(message, User.of(user), None, **options)

    def stream(
        self, message: Message, *, user: User | str, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Event, None]:
        """As `run`, yielding text and calls as they come, and last the `Run`."""
        return stream(lambda watcher: self._start(message, User.of(user), watcher, **options))

    async def resume(self, run_id: str, *, output: Any = None) -> Run:
        """Go on after an answer to a waiting call, a provider's failure or a crash."""
        return await self._resume(run_id, output, None)

    def resume_stream(self, run_id: str, *, output: Any = None) -> AsyncGenerator[Event, None]:
        return stream(lambda watcher: self._resume(run_id, output, watcher))

    async def cancel(self, run_id: str) -> Run:
        """Stop a run for good, in whichever process it works. Its waiting calls are skipped."""
        core = core_of(self.gate)
        found = await core.ledger.read(lambda tx: queries.run(tx, run_id))
        run = await core.write(Place.holding(found), lambda clerk: ownership.cancel(clerk, run_id), durable=True)
        if at_work := self._at_work.get(run_id):
            drive, task = at_work
            drive.cancelled = True
            task.get_loop().call_soon_threadsafe(task.cancel)
        return run

    async def recover(self) -> list[Run]:
        """Continue this agent's runs whose owner died or whose wait is over, then recover the gate's calls."""
        core, slots = core_of(self.gate), asyncio.Semaphore(_RECOVERED_AT_ONCE)

        async def go_on(run: RunRow) -> Run | None:
            async with slots:
                try:
                    return await self.resume(run.id)
                except Conflict:
                    return None  # Its conversation is busy, so it stays due.

        await sweep(core)
        due = await core.ledger.read(self._due)
        outcomes = await asyncio.gather(*map(go_on, due), return_exceptions=True)
        await self.gate.recover()
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return [outcome for outcome in outcomes if isinstance(outcome, Run)]

    run_sync = blocking(run)
    resume_sync = blocking(resume)
    cancel_sync = blocking(cancel)
    recover_sync = blocking(recover)

    def stream_sync(self, message: Message, *, user: User | str, **options: Unpack[RunOptions]) -> Iterator[Event]:
        return blocking_stream(self.stream(message, user=user, **options))

    def resume_stream_sync(self, run_id: str, *, output: Any = None) -> Iterator[Event]:
        return blocking_stream(self.resume_stream(run_id, output=output))

    async def _start(self, message: Message, user: User, watcher: Watcher | None, **options: Unpack[RunOptions]) -> Run:
        return await self._drive(self._order(message, user, watcher, **options))

    def _order(
        self,
        message: Message,
        user: User,
        watcher: Watcher | None,
        *,
        conversation: str | None = None,
        run_id: str | None = None,
        tool_choice: str | None = None,
        output: Any = None,
    ) -> Order:
        output = output or self.output
        options = self._options(tool_choice or self.tool_choice, output)
        note = answer.instruction(options["output"]) if output else None
        ask = ownership.Asking(_content(message), dumps(options) if options else None, note)
        if conversation is None:
            # Derived, so that a retried request finds the conversation that the first one made.
            conversation = new_id("conv") if run_id is None else f"conv_{digest(run_id)}"
        run_id = new_id("run") if run_id is None else check_name("run_id", run_id)
        return Order(Place.of(user, conversation), run_id, user, None, ask, output, watcher)

    async def _resume(self, run_id: str, output: Any, watcher: Watcher | None) -> Run:
        core = core_of(self.gate)
        found = await core.ledger.read(lambda tx: queries.run(tx, run_id))
        user, veto = await core.present_user(found)
        return await self._drive(Order(Place.holding(found), run_id, user, veto, None, output or self.output, watcher))

    async def _drive(self, order: Order) -> Run:
        core, place = core_of(self.gate), order.place
        self.model.check()
        await self._let_abandoned_stream_end(place)
        with (
            telemetry.run_span(self.name, place.conversation, order.run_id, self.model.name) as span,
            core.ledger.leases.hold(place.tenant, place.conversation, order.run_id) as lease,
        ):
            try:
                run = await self._work(core, order, lease, span)
            except asyncio.CancelledError:
                # A cancel can land between taking the run and starting on it.
                with suppress(LedgerError):
                    await core.write(place, lambda clerk: ownership.give_back(clerk, lease))
                raise
            telemetry.describe_run(span, run, order.ask and order.ask.content)
            return _typed(run, order.output)

    async def _work(self, core: Core, order: Order, lease: Lease, span: telemetry.Span) -> Run:
        def take(clerk: Clerk) -> ownership.Taken | Run:
            taken = ownership.take(clerk, lease, self.name, self.model.codec, order.user, order.ask)
            if isinstance(taken, ownership.Taken) and taken.is_new:
                taken.run.trace = telemetry.traceparent(span)
            return taken

        taken = await core.write(order.place, take)
        if isinstance(taken, Run):
            return taken
        telemetry.link(span, taken.run.trace)
        drive = Drive(Setup(core, self.model, self.instructions, self.budget, self.router), order, taken, lease)
        # A task of its own, so that `cancel` can stop the run without cancelling our caller.
        self._at_work[order.run_id] = _, task = drive, asyncio.create_task(drive.run())
        try:
            return await task
        finally:
            self._at_work.pop(order.run_id, None)

    async def _let_abandoned_stream_end(self, place: Place) -> None:
        """After `break`, Python closes a stream only a moment later, and its run would still seem busy."""
        for drive, task in list(self._at_work.values()):
            if drive.watcher and drive.place == place and task.get_loop() is asyncio.get_running_loop():
                await asyncio.sleep(0.01)
                if task.cancelling():
                    await asyncio.wait([task])

    def _options(self, tool_choice: str | None, output: Any) -> dict[str, Any]:
        if tool_choice is not None and tool_choice not in (known := [*_CHOICES, *self.gate.tools]):
            hint = did_you_mean(str(tool_choice), known)
            raise ConfigError(f"tool_choice must be auto, none, required or a tool's name, not {tool_choice!r}.{hint}")
        options = {"tool_choice": tool_choice, "output": None if output is None else answer.schema_of(output)}
        return {name: value for name, value in options.items() if value is not None}

    def _due(self, tx: Transaction) -> list[RunRow]:
        """Not the runs of another application that shares the ledger: we would deny its approved calls."""
        tools = self.gate.tools
        foreign = {call.run_id for call in queries.open_calls(tx) if call.effect and call.tool not in tools}
        return [run for run in queries.due_runs(tx) if run.agent == self.name and run.id not in foreign]


async def record_run(agent: Agent, message: Message, user: User, **options: Unpack[RunOptions]) -> None:
    """Store a run and its message, for another process to resume."""
    core, order = core_of(agent.gate), agent._order(message, user, None, **options)
    nobody = Lease("", 0, order.place.tenant, order.place.conversation, order.run_id)
    given = nobody, agent.name, agent.model.codec, user, order.ask
    await core.write(order.place, lambda clerk: ownership.leave_for_others(clerk, *given), durable=True)


def _content(message: Message) -> str | list[Item]:
    if isinstance(message, str) and message.strip():
        return storable(message)
    if isinstance(message, list | tuple) and message and all(isinstance(part, dict) for part in message):
        return list(message)
    raise ConfigError("A message must be text that isn't blank, or a list of the provider's content parts.")


def _typed(run: Run, output: Any) -> Run:
    if output is not None and run.status == "done":
        with suppress(ValidationError):  # The run was made for another type, or its text was purged.
            return replace(run, output=answer.read(run.text, output))
    return run
