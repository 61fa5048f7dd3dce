"""`runs` and `show`: reading back what happened."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from callgate.cli import display, exits, loading, options, terminal
from callgate.cli.terminal import text, visible
from callgate.gate import Call, Run
from callgate.gate.views import message_view, run_view, usage_of
from callgate.ledger import Transaction, queries
from callgate.ledger.rows import MessageRow
from callgate.policy.entries import one_of

if TYPE_CHECKING:
    from rich.table import Table
    from rich.tree import Tree

_QUOTED = 300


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

    def load(tx: Transaction) -> list[Run]:
        rows = queries.recent_runs(tx, limit, tenant=tenant, user=user, status=wanted)
        return [run_view(row, queries.calls_of(tx, row.id)) for row in rows]

    with loading.open_ledger(ledger, options.one_app(named, app)) as opened:
        found = opened.read_blocking(load)
    if as_json:
        terminal.print_json([run.as_dict() for run in found])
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

    def load(tx: Transaction) -> tuple[Run, list[MessageRow]]:
        row = queries.run(tx, run_id)
        return run_view(row, queries.calls_of(tx, row.id)), queries.messages(tx, row.tenant, row.conversation, row.id)

    with loading.open_ledger(ledger, app) as opened:
        run, messages = opened.read_blocking(load)
    asked = next((_said(message) for message in messages if message.role == "user"), None)
    replies = {message.step: message for message in messages if message.role == "assistant" and message.step}
    if as_json:
        terminal.print_json(run.as_dict() | {"message": asked, "replies": list(map(_reply, replies.values()))})
    else:
        terminal.show(_tree(run, asked, replies))


def _table(found: list[Run]) -> "Table":
    from rich.table import Table

    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for name in ("run", "status", "user", "started"):
        table.add_column(name, no_wrap=name != "user", overflow="fold")
    for name in ("calls", "tokens", "time"):
        table.add_column(name, justify="right", no_wrap=True, overflow="fold")
    for run in found:
        numbers = str(len(run.calls)), f"{run.usage.total_tokens:,}", display.span(run.seconds)
        cells = visible(run.id), display.word(run.status), _who(run), display.ago(run.created_at), *numbers
        table.add_row(*map(text, cells))
    return table


def _tree(run: Run, asked: str | None, replies: dict[int, MessageRow]) -> "Tree":
    from rich.tree import Tree

    started = run.created_at.astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    facts = display.joined(_who(run), started, display.span(run.seconds), _tokens(run.usage.total_tokens))
    head = [display.mark(run.status), (f"{visible(run.id)} ", "bold"), display.word(run.status)]
    tree = Tree(text(*head, (f"\n{facts}\nconversation {visible(run.conversation)}", "dim")), guide_style="dim")
    if asked:
        tree.add(text(("user ", "bold"), _quote(asked)))
    for step in sorted({*replies, *(call.step for call in run.calls)}):
        branch = _add_step(tree, step, replies.get(step)) if run.steps else tree
        for call in run.calls:
            if call.step == step:
                _add_call(branch, call)
    if run.reason:
        tree.add(text(display.word(run.status), f" {visible(run.reason)}"))
    return tree


def _add_step(tree: "Tree", step: int, reply: MessageRow | None) -> "Tree":
    if reply is None:
        return tree.add(text((f"step {step}", "bold")))
    facts = display.joined(display.span(reply.seconds or 0), _tokens(usage_of(reply.usage).total_tokens))
    branch = tree.add(text((f"step {step} ", "bold"), (facts, "dim")))
    if said := _said(reply):
        branch.add(text(("model ", "bold"), _quote(said)))
    return branch


def _add_call(branch: "Tree", call: Call) -> None:
    from rich.table import Table

    answered = call.approver and f"{'rejected' if call.state == 'rejected' else 'approved'} by {call.approver}"
    verdict = display.joined(call.rule, answered, call.repeats and f"repeats {call.repeats}", call.id)
    details = [(f"\n{visible(line)}", "dim") for line in (call.reason, verdict) if line]
    mark, *line = display.call_line(call.tool, call.masked_arguments, call.state, call.seconds)
    hanging = Table.grid()  # So that wrapped lines stay to the right of the mark.
    hanging.add_column(width=2)
    hanging.add_column(overflow="fold")
    hanging.add_row(text(mark), text(*line, *details, *display.evidence(call)))
    branch.add(hanging)


def _reply(message: MessageRow) -> dict[str, Any]:
    usage = asdict(usage_of(message.usage))
    return {"step": message.step, "text": _said(message), "seconds": message.seconds, "usage": usage}


def _said(message: MessageRow) -> str | None:
    """None once it is purged."""
    return message_view(message)["text"] if message.items else None


def _quote(said: str) -> str:
    line = " ".join(said.split())
    return line if len(line) <= _QUOTED else line[:_QUOTED] + terminal.sign("…")


def _who(run: Run) -> str:
    return visible(f"{run.tenant}/{run.user}" if run.tenant else run.user)


def _tokens(number: int) -> str | None:
    return display.count(number, "token") if number else None
