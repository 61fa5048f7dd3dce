"""Telling what a run does as it goes, how it ended, and how to go on with it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from callgate.cli import cards, display, exits, terminal
from callgate.cli.hints import Hints, offer
from callgate.errors import CallgateError
from callgate.gate import Call, Gate, Run
from callgate.gate.gate import runtime_of
from callgate.gate.states import UNSTARTED
from callgate.ledger import queries
from callgate.ledger.rows import EventRow


@contextmanager
def telling_calls(gate: Gate) -> Iterator[None]:
    """Note each call's outcome on stderr, once it is on record."""

    def tell(event: EventRow) -> None:
        if event.kind == "call" and event.outcome not in (*UNSTARTED, "running"):
            with suppress(terminal.ClosedPipe):
                arguments = json.loads(event.arguments or "null")
                display.tell(event.tool or "", arguments, event.outcome, event.seconds, event.reason)

    listeners = runtime_of(gate).listeners
    if not terminal.wants_json():
        listeners.append(tell)
    try:
        yield
    finally:
        with suppress(ValueError):
            listeners.remove(tell)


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
        if call.state in ("waiting", "unknown"):
            ask_for_answer(call, hints)
    show_held(run, hints.gate)
    if run.status == "waiting":
        terminal.say("Then, to go on:")
        offer(hints.resume(run.id))
    explain(run, hints)
    tokens = display.count(run.usage.total_tokens, "token")
    spent = display.count(run.steps, "step"), tokens, display.span(run.seconds)
    facts = display.joined(run.status, run.model, *spent, run.id)
    terminal.note((terminal.visible(facts), "dim"))
    return exits.OF_STATUS[run.status]


def ask_for_answer(call: Call, hints: Hints, by: str | None = None) -> None:
    cards.card(hints.gate, call)
    if call.state == "unknown":
        terminal.say("Look in the real system, then say what you found:")
    offer(*hints.answer(call, by))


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
