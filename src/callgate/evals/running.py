"""Running each case against each model, several times."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from datetime import UTC, datetime

from callgate.agent import Agent
from callgate.blocking import blocking, in_thread
from callgate.errors import ConfigError
from callgate.evals import state
from callgate.evals.cases import Case, Cases, read_cases
from callgate.evals.results import CaseNote, Report, Result, Trial, made_calls
from callgate.evals.scoring import score
from callgate.evals.staging import App, Stage, staged
from callgate.gate import Run
from callgate.gate.gate import runtime_of
from callgate.jsontext import storable
from callgate.models import Model
from callgate.policy.asks import stand_in_approvers
from callgate.tools.scrubbing import Scrubber, masked_texts
from callgate.user import User

_CUT_OFF = "The model's reply was cut off or refused"
"""The one way for a run to fail that is the model's doing, not its provider's."""
_MOST_ASKS = 3


async def evaluate(
    app: App,
    cases: Cases | str | os.PathLike[str],
    *,
    models: Sequence[Model | str] = (),
    repeats: int = 3,
    real_writes: bool = False,
    user: User | str = "eval-user",
    concurrency: int = 4,
    on_trial: Callable[[Trial], object] | None = None,
) -> Report:
    """Score `models`, or else the app's own. `user` acts in the cases that name nobody."""
    suite = cases if isinstance(cases, Cases) else read_cases(cases)
    if repeats < 1 or concurrency < 1:
        raise ConfigError("repeats and concurrency must be 1 or more.")
    chosen: list[Model | None] = [model if isinstance(model, Model) else Model(model) for model in models] or [None]
    labels = await in_thread(_rehearse, app, suite, chosen, real_writes)
    # Trials that write to the same data would see each other's work half done.
    slots = asyncio.Semaphore(1 if real_writes and isinstance(app, Agent) else concurrency)

    async def run(case: Case, model: Model | None) -> Trial:
        async with slots, _stage(app, model, case, real_writes) as stage:
            trial = await _trial(stage, suite, case, case.user or suite.user or User.of(user))
        if on_trial:
            on_trial(trial)
        return trial

    try:
        async with asyncio.TaskGroup() as group:
            # Models take turns, so that a slow hour at a provider or on this machine falls on all alike.
            turns = [case for case in suite.cases for _ in range(repeats)]
            tasks = [[group.create_task(run(case, model)) for model in chosen] for case in turns]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return Report(
        format=1,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        labels=suite.labels,
        repeats=repeats,
        real_writes=real_writes,
        cases={case.name: CaseNote(message=case.message, digest=case.digest) for case in suite.cases},
        results=[Result(model=label, trials=[row[n].result() for row in tasks]) for n, label in enumerate(labels)],
    )


evaluate_sync = blocking(evaluate)


def _rehearse(app: App, suite: Cases, models: Sequence[Model | None], real_writes: bool) -> list[str]:
    """Find what is wrong with the set-up before a token is spent. Gives a name for each model."""
    labels: list[str] = []
    with staged(app, None, None, real_writes) as stage:
        suite.check(stage.agent.gate.tools)
        if real_writes:
            state.rehearse(suite, stage.data)
        for model in (model or stage.agent.model for model in models):
            model.check()
            label = f"{'openai' if model.api == 'responses' else model.api}:{model.name}"
            labels.append(f"{label} ({len(labels) + 1})" if label in labels else label)
    return labels


@asynccontextmanager
async def _stage(app: App, model: Model | None, case: Case, real_writes: bool) -> AsyncIterator[Stage]:
    """Set up and cleared off the event loop, where it would be added to the time of other trials."""
    stack = ExitStack()
    try:
        yield await in_thread(stack.enter_context, staged(app, model, case, real_writes))
    finally:
        await in_thread(stack.close)


async def _trial(stage: Stage, suite: Cases, case: Case, user: User) -> Trial:
    agent, tools = stage.agent, stage.agent.gate.tools
    secrets: list[str] = []
    for message in [*case.before, case.message]:
        run = await agent.run(message, user=user, conversation="eval")
        run = await _play_to_the_end(agent, run, user, case)
        secrets += (text for call in run.calls for text in masked_texts(call.arguments, call.masked_arguments))
        scrub = Scrubber(secrets)
        if run.status == "failed" and not (run.reason or "").startswith(_CUT_OFF):
            return Trial(case=case.name, error=scrub(run.reason or "The provider failed."))
    faults = score(case, run, tools)
    if run.status == "waiting" and case.approve is not None:
        faults["answer"] = _why_unfinished(run)
    if case.state and stage.writes_are_real:
        ending = state.Ending(run, user, stage.data, runtime_of(agent.gate).deps)
        faults["state"] = await state.fault(case, suite.database, ending)
    return Trial(
        case=case.name,
        scores={name: fault is None for name, fault in faults.items()},
        faults={name: storable(scrub(fault)) for name, fault in faults.items() if fault is not None},
        calls=made_calls(run.calls, stage.stand_ins, scrub, passed=all(fault is None for fault in faults.values())),
        text=storable(scrub(run.text)),
        steps=run.steps,
        tokens=run.usage.total_tokens,
        seconds=run.seconds,
    )


def _why_unfinished(run: Run) -> str:
    call = next(call for call in run.calls if call.state in ("waiting", "approved"))
    why = f"kept asking again. {call.reason}" if call.state == "waiting" else "was approved, and could not run."
    return f"The run ended with no answer, because {call.tool} {why}"


async def _play_to_the_end(agent: Agent, run: Run, user: User, case: Case) -> Run:
    """Answer the calls that wait and end those that are deferred, as far as the case says how."""
    while True:
        if case.approve is not None:
            run = await _answer_to_the_end(agent, run, user, case.approve)
        if not (to_end := [call for call in run.deferred if call.tool in case.ends]):
            return run
        for call in to_end:
            if call.tool in case.fail:
                await agent.gate.fail(call.id, case.fail[call.tool])
            else:
                await agent.gate.complete(call.id, case.complete[call.tool])
        run = await agent.resume(run.id)


async def _answer_to_the_end(agent: Agent, run: Run, user: User, approve: bool) -> Run:
    """Answer until the run ends, or until a call is held or keeps asking again, as one with ever new facts does."""
    rounds: Counter[str] = Counter()
    while run.status == "waiting" and run.waiting:
        rounds.update(call.id for call in run.waiting)
        if max(rounds.values()) > _MOST_ASKS:
            break
        run = await _answered(agent, run, user, approve)
    return run


async def _answered(agent: Agent, run: Run, user: User, approve: bool) -> Run:
    """Answer each waiting call as people who may, and go on."""
    for call in run.waiting:
        approvers = stand_in_approvers(call.asks, user)
        if not approve:
            await agent.gate.reject(call.id, by=approvers[-1], reason="The approver said no.")
        for approver in approvers if approve else ():
            if (await agent.gate.approve(call.id, by=approver)).state != "waiting":
                break
    return await agent.resume(run.id)
