"""`runs` and `show`: reading back what happened."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from callgate.cli import cards, display, exits, loading, options, terminal
from callgate.cli.terminal import text, visible
from callgate.gate import Call, Run
from callgate.gate.conversation_secrets import conversation_scrubber, scrubbed_run
from callgate.gate.states import Cause, cause_of
from callgate.gate.views import message_view, run_view, usage_of
from callgate.ledger import Transaction, queries
from callgate.ledger.rows import EventRow, MessageRow, RunRow
from callgate.models import Usage
from callgate.policy.entries import one_of

if TYPE_CHECKING:
    from rich.table import Table
    from rich.tree import Tree

_QUOTED = 300
_DEEDS = {
    ("approval", "given"): "approved",
    ("call", "approved"): "approved",
    ("call", "rejected"): "rejected",
    ("call", "replaced"): "changed",
    ("completion", "result"): "completed",
    ("completion", "failure"): "reported as failed",
    ("note", "added"): "noted",
    ("untrusted", "cleared"): "started afresh",
    ("pause", "paused"): "paused",
    ("pause", "unpaused"): "unpaused",
}
"""What a person or an outside system did, by the kind and the outcome of its event."""


class _Reply(NamedTuple):
    text: str | None
    seconds: float | None
    usage: Usage
    model: str | None


def register(app: typer.Typer) -> None:
    for command in (runs, show):
        app.command(rich_help_panel="Look back")(command)


def runs(
    named: options.OptionalApp = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, max=100_000, metavar="N", help="At most N runs.")] = 20,
    status: Annotated[str | None, typer.Option(metavar="STATUS", help=f"Only {', '.join(exits.OF_STATUS)}.")] = None,
    user: options.OnlyUser = None,
    tenant: options.OnlyTenant = None,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """List runs, newest first."""
    wanted = None if status is None else one_of("--status", status, list(exits.OF_STATUS))

    def load(tx: Transaction) -> list[tuple[Run, bool]]:
        rows = queries.recent_runs(tx, limit, tenant=tenant, user=user, status=wanted)
        scrubber_of = cache(partial(conversation_scrubber, tx))
        return [(_run(tx, row, scrubber_of(row.tenant, row.conversation)), bool(row.purged_at)) for row in rows]

    with loading.open_ledger(ledger, options.one_app(named, app)) as opened:
        found = opened.read_blocking(load)
    if as_json:
        terminal.print_json([run.as_dict() for run, _ in found])
    elif found:
        terminal.show(_table(found))
    else:
        terminal.say(("No runs.", "dim"))


def show(
    words: options.AppAndRun,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Draw a run as a tree of steps, calls and verdicts."""
    app, run_id = options.app_and_id(words, app)

    def load(tx: Transaction) -> tuple[RunRow, Run, str | None, dict[int, _Reply], list[EventRow]]:
        row = queries.run(tx, run_id)
        scrub = conversation_scrubber(tx, row.tenant, row.conversation)
        messages = queries.messages(tx, row.tenant, row.conversation, row.id)
        asked = next((_said(message, scrub) for message in messages if message.role == "user"), None)
        replies = {
            message.step: _Reply(_said(message, scrub), message.seconds, usage_of(message.usage), message.model)
            for message in messages
            if message.role == "assistant" and message.step
        }
        events = tx.rows(EventRow, "WHERE run_id = ? ORDER BY position", row.id)
        for event in events:
            event.reason = event.reason and scrub(event.reason)
        return row, _run(tx, row, scrub), asked, replies, events

    with loading.open_ledger(ledger, app) as opened:
        row, run, asked, replies, events = opened.read_blocking(load)
    purged_at = datetime.fromtimestamp(row.purged_at, UTC) if row.purged_at else None
    if as_json:
        said = {"message": asked, "replies": [_reply(step, reply) for step, reply in replies.items()]}
        answers = [_answer(event, deed) for event in events if (deed := _deed(event))]
        purged = purged_at and purged_at.isoformat(timespec="milliseconds")
        terminal.print_json(run.as_dict() | said | {"answers": answers, "purged_at": purged})
    else:
        terminal.show(_tree(run, asked, replies, events, purged_at))


def _run(tx: Transaction, row: RunRow, scrub: Callable[[str], str]) -> Run:
    return scrubbed_run(run_view(row, queries.calls_of(tx, row.id)), scrub)


def _table(found: list[tuple[Run, bool]]) -> "Table":
    from rich.table import Table

    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for name in ("run", "status", "user", "started"):
        table.add_column(name, no_wrap=name != "user", overflow="fold")
    for name in ("calls", "tokens", "time"):
        table.add_column(name, justify="right", no_wrap=True, overflow="fold")
    for run, is_purged in found:
        status = text(display.word(run.status), (" (purged)" * is_purged, "dim"))
        numbers = str(len(run.calls)), f"{run.usage.total_tokens:,}", display.span(run.seconds)
        table.add_row(
            text(visible(run.id)), status, *map(text, (display.who(run), display.ago(run.created_at), *numbers))
        )
    return table


def _tree(
    run: Run, asked: str | None, replies: dict[int, _Reply], events: Sequence[EventRow], purged_at: datetime | None
) -> "Tree":
    from rich.tree import Tree

    by_call: defaultdict[str | None, list[EventRow]] = defaultdict(list)
    for event in events:
        by_call[event.call_id].append(event)
    purged = f"purged {_local(purged_at)}" if purged_at else None
    spent = display.span(run.seconds), _tokens(run.usage.total_tokens)
    facts = display.joined(display.who(run), _local(run.created_at), *spent, purged)
    head = [display.mark(run.status), (f"{visible(run.id)} ", "bold"), display.word(run.status)]
    tree = Tree(text(*head, (f"\n{facts}\nconversation {visible(run.conversation)}", "dim")), guide_style="dim")
    if asked:
        tree.add(text(("user ", "bold"), _quote(asked)))
    for step in sorted({*replies, *(call.step for call in run.calls)}):
        branch = _add_step(tree, step, replies.get(step)) if run.steps else tree
        for call in run.calls:
            if call.step == step:
                _add_call(branch, call, by_call[call.id])
    for line in _history(by_call[None]):
        tree.add(text(visible(line)))
    if run.reason:
        tree.add(text(display.word(run.status), f" {visible(run.reason)}"))
    return tree


def _add_step(tree: "Tree", step: int, reply: _Reply | None) -> "Tree":
    if reply is None:
        return tree.add(text((f"step {step}", "bold")))
    facts = display.joined(display.span(reply.seconds or 0), _tokens(reply.usage.total_tokens), reply.model)
    branch = tree.add(text((f"step {step} ", "bold"), (visible(facts), "dim")))
    if reply.text:
        branch.add(text(("model ", "bold"), _quote(reply.text)))
    return branch


def _add_call(branch: "Tree", call: Call, events: Sequence[EventRow]) -> None:
    from rich.table import Table

    links = {"repeats": call.repeats, "replaces": call.replaces, "replaced by": call.replaced_by}
    verdict = display.joined(call.rule, *(f"{word} {other}" for word, other in links.items() if other), call.id)
    is_told = call.cause in (Cause.ANSWER, Cause.RESOLVED) or (call.cause, call.state) == (Cause.COMPLETION, "done")
    reason = None if is_told or call.state == "deferred" else call.reason  # The history tells of those.
    due = f"due: {cards.describe_deadline(call)}" if call.state == "deferred" else None
    now = call.progress and f"progress: {display.describe_progress(call.progress, _QUOTED)}"
    lines = *_history(events, call.reference), reason, now, due, verdict
    details = [(f"\n{visible(line)}", "dim") for line in lines if line]
    summary = f"{visible(call.summary)}\n" if call.summary else ""
    mark, *line = display.call_line(call.tool, call.masked_arguments, call.state, call.seconds)
    hanging = Table.grid()  # So that wrapped lines stay to the right of the mark.
    hanging.add_column(width=2)
    hanging.add_column(overflow="fold")
    hanging.add_row(text(mark), text(summary, *line, *details, *display.evidence(call)))
    branch.add(hanging)


def _history(events: Sequence[EventRow], reference: str | None = None) -> list[str]:
    """Return a line for each answer, and for each time that a call asked again, was held or was handed over."""
    lines, asks = [], [event for event in events if (event.kind, event.outcome) == ("call", "waiting")]
    for event in events:
        is_ask = event in asks
        if deed := _deed(event):
            line = f"{event.tool} " * (event.kind == "pause") + deed + f" by {event.approver}" * bool(event.approver)
            if asks and event.position < asks[-1].position:
                line = f"before it changed, {line}"
        elif event.call_id and event.outcome == "deferred":
            line = "handed over" + f" as {reference}" * bool(reference)
        else:
            line = "held" if event.kind == "held" else "asked again" if event in asks[1:] else ""
        if line:
            lines.append(f"{line}: {event.reason}" if event.reason and not is_ask else line)
    return lines


def _deed(event: EventRow) -> str | None:
    """Say what the event's `approver` did, or return None if no person caused it."""
    is_resolved = event.kind == "call" and event.outcome in ("done", "failed") and cause_of(event) == Cause.RESOLVED
    return "resolved" if is_resolved else _DEEDS.get((event.kind, event.outcome))


def _answer(event: EventRow, deed: str) -> dict[str, Any]:
    time = datetime.fromtimestamp(event.time, UTC).isoformat(timespec="milliseconds")
    return {"call_id": event.call_id, "answer": deed, "by": event.approver, "reason": event.reason, "time": time}


def _local(time: datetime) -> str:
    return time.astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def _reply(step: int, reply: _Reply) -> dict[str, Any]:
    return {"step": step, **reply._asdict(), "usage": asdict(reply.usage)}


def _said(message: MessageRow, scrub: Callable[[str], str]) -> str | None:
    """Return a message's text without secrets, or None once it is purged."""
    return scrub(message_view(message)["text"]) if message.items else None


def _quote(said: str) -> str:
    line = " ".join(said.split())
    return line if len(line) <= _QUOTED else line[:_QUOTED] + terminal.sign("…")


def _tokens(number: int) -> str | None:
    return display.count(number, "token") if number else None
