"""Telling what a run does as it goes, how it ended, and how to go on with it."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from callgate.cli import cards, display, exits, terminal
from callgate.cli.hints import Hints, offer
from callgate.cli.progress import ProgressView
from callgate.errors import CallgateError
from callgate.gate import Call, Gate, Run
from callgate.gate.gate import runtime_of
from callgate.gate.states import SUSPENDED, UNSTARTED
from callgate.gate.views import call_view
from callgate.ledger import queries
from callgate.ledger.rows import CallRow, EventRow


@contextmanager
def telling_calls(gate: Gate) -> Iterator[None]:
    """Note on stderr each call's progress, and its outcome once that is on record."""
    runtime, progress = runtime_of(gate), ProgressView()

    def tell(event: EventRow) -> None:
        if event.kind == "call" and event.outcome not in (*UNSTARTED, "running"):
            progress.end(event.call_id)
            with suppress(terminal.ClosedPipe):
                arguments = json.loads(event.arguments or "null")
                display.tell(event.tool or "", arguments, event.outcome, event.seconds, event.reason)

    def tell_progress(row: CallRow) -> None:
        with suppress(terminal.ClosedPipe):
            progress.show(call_view(row))

    with ExitStack() as stack:
        if not terminal.wants_json():
            runtime.listeners.append(tell)
            stack.callback(runtime.listeners.remove, tell)
            runtime.progress_listeners.append(tell_progress)
            stack.callback(runtime.progress_listeners.remove, tell_progress)
        yield


@contextmanager
def resumable(run_id: str, hints: Hints) -> Iterator[None]:
    """On Ctrl-C, say how to go on."""
    try:
        yield
    except KeyboardInterrupt:
        with suppress(CallgateError):  # It came before the run was on record.
            run = hints.gate.get_run_sync(run_id)
            if terminal.wants_json():
                terminal.print_json(run.as_dict())
            terminal.note(("\nInterrupted. ", "yellow"), "To go on: ", (hints.resume(run.id), "cyan"))
        raise


def conclude(run: Run, hints: Hints) -> int:
    """Print a run's answer or what it needs, and give the exit code for its status."""
    if terminal.wants_json():
        terminal.print_json(run.as_dict())
        return exits.OF_STATUS[run.status]
    if run.text:
        terminal.say(run.text.rstrip())
    for call in run.calls:
        if call.state in ("waiting", "deferred", "unknown"):
            show_open(call, hints)
    show_held(run, hints.gate)
    if run.status == "deferred":
        terminal.say("Once its calls have ended, `callgate serve` or `callgate recover` goes on with the run. Or:")
        offer(hints.resume(run.id))
    elif run.status == "waiting":
        terminal.say("Then, to go on:")
        offer(hints.resume(run.id))
    explain(run, hints)
    tokens = display.count(run.usage.total_tokens, "token")
    spent = display.count(run.steps, "step"), tokens, display.span(run.seconds)
    facts = display.joined(run.status, run.model, *spent, run.id)
    terminal.note((terminal.visible(facts), "dim"))
    return exits.OF_STATUS[run.status]


def show_open(call: Call, hints: Hints, by: str | None = None) -> None:
    """Show a call's card, and the commands that answer for it if there are any."""
    cards.card(hints.gate, call)
    if call.state == "deferred":
        terminal.say("It was handed over, and the outside system says how it ends. To say so yourself:")
        offer(*hints.end(call))
    elif call.state in ("waiting", "unknown"):
        if call.state == "unknown":
            terminal.say("Look in the real system, then say what you found:")
        offer(*hints.answer(call, by))


def offer_to_go_on(call: Call, hints: Hints) -> None:
    """Say what follows for the run of a call that has just been answered."""
    run = runtime_of(hints.gate).ledger.read_blocking(lambda tx: queries.run(tx, call.run_id))
    if run.door == "agent" and run.status == "deferred" and run.deferred:
        terminal.say(f"Its run still waits for {display.count(run.deferred, 'deferred call')}.")
    elif run.door == "agent" and run.status in (*SUSPENDED, "failed"):
        go_on = "To go on:" if hints.app else "To go on, with your application in place of APP:"
        terminal.say(f"It has not run yet. {go_on}" if call.state == "approved" else go_on)
        offer(hints.resume(run.id))
    elif call.state == "approved":
        terminal.say("It has not run yet. It runs when the application goes on with it.")


def show_held(run: Run, gate: Gate) -> None:
    """Show each approved call that could not run, with the cause."""
    for call in run.calls:
        if call.state == "approved" and cards.why_held(gate, call):
            cards.card(gate, call)


def explain(run: Run, hints: Hints) -> None:
    """Say why a run has no answer."""
    if run.status == "failed":
        terminal.error(run.reason or "The run failed.")
        if runtime_of(hints.gate).ledger.read_blocking(lambda tx: queries.run(tx, run.id)).purged_at:
            terminal.note("A purged run can't be resumed. Send its message again.")
        else:
            terminal.note("To try again: ", (hints.resume(run.id), "cyan"))
    elif run.status == "stopped":
        terminal.note(("stopped: ", "bold yellow"), run.reason or "")
    elif run.status == "running":
        terminal.note("Another process has this run. If that one has died, try again once its lease has run out.")
