"""What `callgate demo` prints. Every outcome is read from a run, an application's database or the ledger."""

import json
from contextlib import closing
from pathlib import Path

import typer

from callgate.cli import exits, terminal
from callgate.examples import scenes
from callgate.examples.scenes import Played
from callgate.gate import Call, Run
from callgate.gate.grounding import Origin
from callgate.ledger import Ledger, audit
from callgate.origin_words import ORIGIN_WORDS

_LABEL, _WIDEST = 11, 100
_COLOURS = {"done": "green", "approved": "green", "waiting": "yellow", "repeat": "yellow"}


def play(example: str | None, folder: str, model: str | None) -> None:
    chosen = scenes.scenes_of(example)
    _opening(model)
    for number, scene in enumerate(chosen, 1):
        with terminal.spinner(scene.title):
            played = scenes.play(scene, folder, model)
        _scene(number, played)
        if played.runs[-1].status == "failed":
            raise typer.Exit(exits.FAILED)
    _ending(Path(folder, "callgate.db"), chosen[-1].example)


def _opening(model: str | None) -> None:
    about = f"The model is {model}." if model else "The model is scripted: no key, no network."
    terminal.say(("callgate demo", "bold"), f"  {about}")
    terminal.say(("The gate, the ledger and the databases are real, in a temporary folder.", "dim"))


def _scene(number: int, played: Played) -> None:
    first, last = played.runs[0], played.runs[-1]
    terminal.say((f"\n{number}. {played.scene.title}", "bold"), (f"  {played.scene.example}", "dim"))
    _row("user", played.scene.message, "cyan")
    for call in first.calls:
        _call(call, played)
    if len(played.runs) > 1:
        _after_approval(played)
    _answer(last)
    if played.rows:
        before, after = played.rows
        _row("database", f"{played.scene.table}: {before} rows before, {after} after", "blue")


def _ending(ledger: Path, example: str) -> None:
    with closing(Ledger(ledger)) as opened:
        report = audit.verify(opened)
    verdict = " ".join(report.problems) or "Their hash chains verify."
    terminal.say(f"\nThe ledger holds {report.events} audit events of {report.runs} runs. {verdict}")
    terminal.say("Take a copy to edit: ", (f"callgate init {example} my-{example}", "bold cyan"))


def _call(call: Call, played: Played) -> None:
    _row(call.state, _signature(call, played), _COLOURS.get(call.state, "red"), lines=1)
    if call.state == "waiting" and any(ask.confirm for ask in call.asks):
        _row("", f"{call.user} is asked to confirm: {call.summary or call.reason}", style="dim", lines=2)
    elif call.reason:
        _row("", call.reason.removeprefix(f"The arguments of {call.tool} were refused: "), style="dim", lines=2)
    elif call.tool == "get_post":
        _row("", " ".join(row["body"] for row in call.result["rows"]) or call.output, style="dim", lines=2)
    elif call.tool == "get_ticket":
        _row("", f"Untrusted text: {call.result['summary']}", style="dim", lines=2)
    elif call.tool == "read_mail":
        _row("", f"Untrusted text: {call.result['body']}", style="dim", lines=2)
    if call.untrusted and call.tool in played.tools and played.tools[call.tool].effect == "write":
        _origins(call)


def _origins(call: Call) -> None:
    chosen = {name: origin for name, origin in call.origins.items() if origin != Origin.SCHEMA}
    if chosen:
        _row("origins", "; ".join(f"{name} {ORIGIN_WORDS[origin]}" for name, origin in chosen.items()), "blue")


def _after_approval(played: Played) -> None:
    before = {call.id: call.state for call in played.runs[0].calls}
    for call in played.runs[-1].calls:
        if call.id not in before:
            _call(call, played)
        elif call.state == "waiting" and call.approvals:
            _row("waiting", f"{call.approvals[-1].by} has approved it, and it needs another person's yes", "yellow")
        elif call.state != before[call.id]:
            if call.approver == call.user:
                _row("approved", f"by {call.user}, who alone can confirm it", "green")
            elif call.approver:
                names = " and ".join(approval.by for approval in call.approvals)
                _row("approved", f"by {names}; the run is then resumed twice, as a retry would", "green")
            if call.reference:
                _row("deferred", f"as {call.reference}, until the demo reports for the bank", "yellow")
            _row(call.state, f"{call.tool} {terminal.sign('→')} {call.output}", _COLOURS.get(call.state, "red"))


def _answer(run: Run) -> None:
    if run.status == "done":
        _row("model", run.text, "magenta")
    elif run.status != "waiting":  # The waiting call has said so itself.
        _row(run.status, run.reason or "", "red")


def _signature(call: Call, played: Played) -> str:
    """The call as code, less the defaults that the gate filled in."""
    if not isinstance(call.masked_arguments, dict):
        return f"{call.tool}({call.masked_arguments or ''})"
    properties = played.tools[call.tool].parameters["properties"] if call.tool in played.tools else {}
    shown = [
        f"{name}={json.dumps(value, ensure_ascii=False)}"
        for name, value in call.masked_arguments.items()
        if value != properties.get(name, {}).get("default")
    ]
    return f"{call.tool}({', '.join(shown)})"


def _row(label: str, text: str, colour: str = "", *, style: str = "", lines: int = 6) -> None:
    """A label and its text, which wraps under itself and is cut after `lines`."""
    console, more = terminal.console(), terminal.sign("…")
    width = max(min(console.width, _WIDEST) - _LABEL, 20)
    wrapped = list(terminal.text(" ".join(text.split())).wrap(console, width))
    if len(wrapped) > lines:
        last = wrapped[lines - 1]
        last.rstrip()
        last.truncate(width - len(more) - 1)
        last.append(f" {more}")
    for line in wrapped[:lines]:
        terminal.say((f"  {label:<{_LABEL - 3}} ", colour), (line.plain.rstrip(), style))
        label = ""
