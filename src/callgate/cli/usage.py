"""`usage`: the tokens that requests to models have used."""

from functools import partial
from typing import TYPE_CHECKING, Any

import typer

from callgate.cli import display, loading, options, terminal
from callgate.cli.terminal import Part, text
from callgate.errors import ConfigError
from callgate.ledger import tokens
from callgate.ledger.tokens import Used

if TYPE_CHECKING:
    from rich.table import Table


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Look back")(usage)


def usage(
    named: options.OptionalApp = None,
    since: options.Since = None,
    until: options.Until = None,
    user: options.OnlyUser = None,
    tenant: options.OnlyTenant = None,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Sum the models' tokens by tenant and model."""
    start, end = options.moment("--since", since), options.moment("--until", until)
    if start is not None and end is not None and start >= end:
        raise ConfigError("The period is empty: --since must be earlier than --until, as in --since 7d --until 1d.")
    report = partial(tokens.by_tenant_and_model, tenant=tenant, user_id=user, since=start, until=end)
    with loading.open_ledger(ledger, options.one_app(named, app)) as opened, terminal.spinner("Summing"):
        used = opened.read_blocking(report)
    if as_json:
        terminal.print_json([_as_dict(each) for each in used])
    elif used:
        terminal.show(_table(used))
    else:
        terminal.say(("No tokens were used.", "dim"))


def _as_dict(used: Used) -> dict[str, Any]:
    names = {"tenant": used.tenant or None, "model": used.model or None}
    return used._asdict() | names | {"total_tokens": used.total_tokens}


def _table(used: list[Used]) -> "Table":
    from rich.table import Table

    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="dim")
    for name in ("tenant", "model"):
        table.add_column(name, overflow="fold")
    for name in ("requests", "input", "cached", "output", "total"):
        table.add_column(name, justify="right", no_wrap=True, overflow="fold")
    for each in used:
        table.add_row(*map(text, (_name(each.tenant, "(none)"), _name(each.model, "(unnamed)"), *_numbers(each))))
    if len(used) > 1:
        table.add_row(*map(text, ("all", "", *_numbers(tokens.total_of(used)))), style="bold")
    return table


def _name(name: str, if_empty: str) -> Part:
    return display.shorten(name) if name else (if_empty, "dim")


def _numbers(used: Used) -> list[str]:
    numbers = used.requests, used.input_tokens, used.cached_tokens, used.output_tokens, used.total_tokens
    return [f"{number:,}" for number in numbers]
