"""`purge`."""

import sys
from typing import Annotated

import typer

from callgate.cli import display, exits, loading, options, stdin, terminal
from callgate.durations import duration
from callgate.errors import ConfigError
from callgate.gate.gate import runtime_of
from callgate.gate.purging import check_tenant
from callgate.ledger import Transaction, queries
from callgate.user import check_name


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
    """Erase message text, arguments and results, for good. A run that is at work or has an open call is kept."""
    if older_than is None and user is None and tenant is None:
        raise ConfigError("Say what to purge: --older-than AGE, --user ID, --tenant NAME, or several of them.")
    age = None if older_than is None else duration("--older-than", older_than)
    for flag, name in (("--user", user), ("--tenant", tenant)):
        if name is not None:  # An empty shell variable must not widen the purge.
            check_name(flag, name)
    scope = [user and f"of user {user}", tenant and f"in tenant {tenant}", older_than and f"older than {older_than}"]
    with loading.open_gate(ledger, options.one_app(named, app)) as gate:
        opened = runtime_of(gate).ledger
        doubt = opened.read_blocking(lambda tx: _doubt(tx, user, tenant))
        if not yes and sys.stdin and sys.stdin.isatty():
            verb = "Cancel the open runs and erase" if cancel_open else "Erase"
            _confirm(f"{verb} the text of all runs {' '.join(filter(None, scope))} in {opened.database.name}?")
        with terminal.spinner("Purging"):
            result = gate.purge_sync(user, tenant, age, cancel_open)
    if doubt:
        terminal.warn(doubt)
    if as_json:
        terminal.print_json({"runs": result.purged, "kept": result.kept})
    else:
        terminal.say(f"Purged {display.count(result.purged, 'run')}.")
        if result.kept:
            terminal.say(f"Kept {display.count(result.kept, 'run')} still at work or with an open call.")
            way_out = "" if cancel_open else "--cancel-open cancels the calls that wait. "
            terminal.say(f"{way_out}A running or deferred call has to end first, and an unknown one to be resolved.")
    if result.kept and (user or older_than is None):  # Someone is to be forgotten, and isn't yet.
        raise typer.Exit(exits.CONFLICT)


def _doubt(tx: Transaction, user: str | None, tenant: str | None) -> str | None:
    """Say why these names may not be the ones that were meant. Raise where they plainly are not."""
    if user is None:
        is_known = tenant is None or queries.has_tenant(tx, tenant)
        return None if is_known else f"This ledger has never seen the tenant {tenant!r}. Check its spelling."
    check_tenant(tx, user, tenant, "Add --tenant.")
    tenants = queries.tenants_of(tx, user)
    if not tenants:
        return f"This ledger has never seen the user {user!r}. Check the id's spelling."
    others = ", ".join(repr(name) for name in tenants[:5] if name)
    if tenant is None and others:
        return f"The id {user!r} is also that of a user in {others}, whose runs stay. To erase those, add --tenant."
    if tenant and tenant not in tenants:
        elsewhere = f"in {others}" if others else "with no tenant"
        return f"The tenant {tenant!r} has no user {user!r}. That id is in use {elsewhere}."
    return None


def _confirm(question: str) -> None:
    terminal.note(f"{question} It can't be undone. [y/N] ", end="")
    if stdin.read(stdin.open_stream().readline).strip().lower() not in ("y", "yes"):
        terminal.note("Nothing was erased.")
        raise typer.Exit(exits.STOPPED)
