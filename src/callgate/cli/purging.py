"""`purge`."""

import sys
from typing import Annotated

import typer

from callgate.cli import display, exits, loading, options, stdin, terminal
from callgate.errors import ConfigError, NotFound
from callgate.gate.gate import runtime_of
from callgate.ledger import queries
from callgate.policy.entries import duration


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Look back")(purge)


def purge(
    named: options.OptionalApp = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Runs that were last active longer ago, such as 90d.")
    ] = None,
    user: Annotated[str | None, typer.Option(metavar="ID", help="This user's runs.")] = None,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="This tenant's runs. A tenant's user needs it.")
    ] = None,
    cancel_open: Annotated[
        bool, typer.Option("--cancel-open", help="Cancel the runs that wait or are at work, and erase those too.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")] = False,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Erase message text, arguments and results, for good. Open calls keep theirs."""
    if older_than is None and user is None and tenant is None:
        raise ConfigError("Say what to purge: --older-than AGE, --user ID, --tenant NAME, or several of them.")
    age = None if older_than is None else duration("--older-than", older_than)
    scope = [user and f"of user {user}", tenant and f"in tenant {tenant}", older_than and f"older than {older_than}"]
    with loading.open_gate(ledger, options.one_app(named, app)) as gate:
        opened = runtime_of(gate).ledger
        if user and tenant is None:
            _check_has_no_tenant(user, opened.read_blocking(lambda tx: queries.tenants_of(tx, user)))
        if not yes and sys.stdin and sys.stdin.isatty():
            _confirm(f"Erase the text of all runs {' '.join(filter(None, scope))} in {opened.database.name}?")
        with terminal.spinner("Purging"):
            result = gate.purge_sync(user, tenant, age, cancel_open)
    if as_json:
        terminal.print_json({"runs": result.purged, "kept": result.kept})
    else:
        terminal.say(f"Purged {display.count(result.purged, 'run')}.")
        if result.kept:
            terminal.say(f"Kept {display.count(result.kept, 'run')} still at work or with an open call.")
            way_out = "" if cancel_open else "--cancel-open cancels the calls that wait. "
            terminal.say(f"{way_out}A running write has to end first, and an unknown one to be resolved.")
    if result.kept and (user or older_than is None):  # Someone is to be forgotten, and isn't yet.
        raise typer.Exit(exits.CONFLICT)


def _check_has_no_tenant(user: str, tenants: list[str]) -> None:
    if tenants and "" not in tenants:
        names = ", ".join(map(repr, tenants[:5]))
        raise NotFound(f"Nothing was erased: the user {user!r} belongs to a tenant ({names}). Add --tenant.")


def _confirm(question: str) -> None:
    terminal.note(f"{question} It can't be undone. [y/N] ", end="")
    if stdin.read(stdin.open_stream().readline).strip().lower() not in ("y", "yes"):
        terminal.note("Nothing was erased.")
        raise typer.Exit(exits.STOPPED)
