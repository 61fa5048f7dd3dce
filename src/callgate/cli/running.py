"""`run`, `resume`, `cancel` and `recover`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from callgate.agent import Agent
from callgate.agent.message import Message
from callgate.blocking import background_loop, run_blocking
from callgate.cli import display, loading, options, outcome, receivers, stdin, terminal
from callgate.cli.hints import Hints
from callgate.durations import duration
from callgate.errors import ConfigError, Conflict, LedgerError, located
from callgate.files import File
from callgate.gate import Call, Gate, Run
from callgate.gate.gate import runtime_of
from callgate.gate.runtime import Runtime
from callgate.jsontext import storable
from callgate.ledger.rows import new_id
from callgate.notices import Audience, Courier


def register(app: typer.Typer) -> None:
    for command in (run, resume, cancel, recover):
        app.command(rich_help_panel="Run")(command)


def run(
    app: options.App,
    message: Annotated[str, typer.Argument(metavar="MESSAGE", help="The user's message, or - to read it from stdin.")],
    paths: Annotated[
        list[str] | None, typer.Option("--file", metavar="PATH", help="An image or a PDF to send. Repeat it for more.")
    ] = None,
    conversation: options.Conversation = None,
    run_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Name the run. The same id again starts nothing new.")
    ] = None,
    model: options.Models = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
    user: options.UserId = None,
    role: options.Roles = None,
    tenant: options.Tenant = None,
    email: options.Email = None,
    attr: options.Attributes = None,
) -> None:
    """Give an agent one message, and print its answer."""
    if message == "-":
        message = stdin.read(stdin.open_stream().read)
    elif storable(message) != message:
        raise ConfigError("The message has bytes that are not text in this locale. Pipe it in as UTF-8, with -.")
    files = [_read_file(path) for path in paths or ()]
    loaded = loading.load(app, ledger)
    agent = loading.agent_of(loaded.app, model)
    with agent.gate as gate:
        acting = options.acting_user(loaded.user, user, role, tenant, email, attr)
        if run_id is None:  # Drawn here, so that after Ctrl-C we know which run to name.
            run_id, conversation = new_id("run"), new_id("conv") if conversation is None else conversation
        hints = Hints(gate, app, ledger, model)
        with outcome.resumable(run_id, hints), outcome.telling_calls(gate), terminal.spinner("Working"):
            said: Message = [message, *files] if files else message
            ended = agent.run_sync(said, user=acting, conversation=conversation, run_id=run_id)
        raise typer.Exit(outcome.conclude(ended, hints))


def _read_file(path: str) -> File:
    with located(f"--file {terminal.visible(path)}"):
        try:
            return File.from_path(os.path.expanduser(path))
        except OSError as error:
            raise ConfigError(f"it can't be read: {error.strerror}.") from None


def resume(
    app: options.App,
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    model: options.Models = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Go on with a run after an answer, the end of a deferred call, a failure or a crash."""
    with loading.existing_ledger():
        agent = loading.load_agent(app, ledger, model)
    with agent.gate as gate:
        hints = Hints(gate, app, ledger, model)
        with outcome.resumable(run_id, hints), outcome.telling_calls(gate), terminal.spinner("Working"):
            ended = agent.resume_sync(run_id)
        raise typer.Exit(outcome.conclude(ended, hints))


def cancel(
    words: options.AppAndRun,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Stop a run for good. Its waiting calls are skipped, but work that was handed over goes on."""
    app, run_id = options.app_and_id(words, app)
    with loading.open_gate(ledger, app) as gate:
        ended = Agent(None, gate).cancel_sync(run_id)  # Cancelling asks no model.
    if ended.status != "stopped":
        raise Conflict(f"Run {ended.id} is {ended.status}, so there is nothing to cancel.")
    if as_json:
        terminal.print_json(ended.as_dict())
        return
    _say_run(ended)
    for call in ended.deferred:
        terminal.say(f"{terminal.visible(call.tool)} ({call.id}) was handed over, and goes on in the outside system.")


def recover(
    app: options.App,
    every: Annotated[str | None, typer.Option(metavar="SECONDS", help="Keep doing it, at this interval.")] = None,
    model: options.Models = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
    notify: receivers.Notify = None,
    webhook: receivers.WebhookUrl = None,
    public_url: receivers.PublicUrl = None,
) -> None:
    """Continue runs whose owner died or whose wait is over, expire what is overdue, and deliver notices."""
    is_seconds = every and every.replace(".", "", 1).isdecimal()  # An interval, unlike an age, may be a bare number.
    pause = None if every is None else duration("--every", f"{every}s" if is_seconds else every)
    with loading.existing_ledger():
        loaded = loading.load_app(app, ledger)
    if any(model or ()):
        loaded = loading.agent_of(loaded, model)
    with loading.gate_of(loaded) as gate, outcome.telling_calls(gate):
        runtime = runtime_of(gate)
        runtime.audience = runtime.audience.including(notify, receivers.webhook_at(webhook), public_url)
        runtime.audience.register(runtime.ledger)
        receivers.introduce(runtime.audience, runtime.policy, is_url_given=True)
        if not pause:
            with terminal.spinner("Recovering"):
                runs, calls = _recover_once(loaded)
            _report(runs, calls)
            return
        terminal.note((f"Recovering every {display.span(pause)}. Ctrl-C stops.", "dim"))
        with _delivering_apart(runtime):
            while True:
                try:
                    runs, calls = _recover_once(loaded)
                    if runs or calls:
                        _report(runs, calls)
                except LedgerError as error:  # The database may be back by the next round.
                    terminal.error(str(error))
                time.sleep(pause)


@contextmanager
def _delivering_apart(runtime: Runtime) -> Iterator[None]:
    """Deliver notices all the time, and not from `recover`, so that they and the runs never wait for each other."""
    courier, runtime.audience = Courier(runtime.ledger, runtime.audience), Audience()
    background_loop().call_soon_threadsafe(courier.start)
    try:
        yield
    finally:
        run_blocking(courier.stop())


def _recover_once(app: Agent | Gate) -> tuple[list[Run], list[Call]]:
    return (app.recover_sync(), []) if isinstance(app, Agent) else ([], app.recover_sync())


def _report(runs: list[Run], calls: list[Call]) -> None:
    if terminal.wants_json():
        terminal.print_json({"runs": [run.as_dict() for run in runs], "calls": [call.as_dict() for call in calls]})
        return
    for ended in runs:
        _say_run(ended)
    if calls:
        terminal.say(f"Settled {display.count(len(calls), 'call')}.")
    if not (runs or calls):
        terminal.say("No run needs to be continued.")


def _say_run(run: Run) -> None:
    name, reason = terminal.visible(run.id), terminal.visible(run.reason or "")
    terminal.say(display.mark(run.status), f"{name} ", display.word(run.status), (f"  {reason}".rstrip(), "dim"))
