"""`audit seal`, `audit verify` and `audit export`."""

from typing import Annotated

import typer

from callgate.cli import display, exits, loading, options, terminal
from callgate.errors import ConfigError
from callgate.ledger import audit, exports
from callgate.ledger.rows import EVENT_KINDS
from callgate.ledger.verification import Report
from callgate.policy.entries import one_of

_KINDS = f"{', '.join(EVENT_KINDS[:-1])} or {EVENT_KINDS[-1]}"


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Seal, verify or export the audit log.", no_args_is_help=True)
    for command in (seal, verify, export):
        group.command()(command)
    app.add_typer(group, name="audit", rich_help_panel="Look back")


def seal(
    named: options.OptionalApp = None,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Print a digest of the log so far, to keep somewhere else."""
    with loading.open_ledger(ledger, options.one_app(named, app)) as opened, terminal.spinner("Sealing"):
        sealed = audit.seal(opened)
    if as_json:
        terminal.print_json({"seal": sealed})
    else:
        terminal.say(sealed)


def verify(
    named: options.OptionalApp = None,
    sealed: Annotated[
        str | None, typer.Option("--seal", metavar="SEAL", help="What `audit seal` printed. It shows removed runs too.")
    ] = None,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Check the events, and that the calls and messages are as the events recorded them."""
    if named and sealed is None and audit.SEAL.search(named):
        named, sealed = None, named
    with loading.open_ledger(ledger, options.one_app(named, app)) as opened, terminal.spinner("Verifying"):
        report = audit.verify(opened, sealed)
    if as_json:
        terminal.print_json(report.as_dict())
    else:
        _show(report)
    raise typer.Exit(exits.UNVERIFIED if report.problems else exits.OK)


def _show(report: Report) -> None:
    for problem in report.problems:
        terminal.say(display.mark("failed"), terminal.visible(problem))
    counts = (report.events, "event"), (report.calls, "call"), (report.runs, "run")
    checked = "{} and {} of {}".format(*(display.count(*each) for each in counts))
    state = " The log is signed." * report.is_signed + " The seal matches." * bool(report.seal_matches)
    if not report.problems:
        terminal.say(display.mark("done"), f"Verified {checked}.{state}")
    else:
        terminal.say(f"Checked {checked}{'' if report.is_complete else ', and stopped at so many problems'}.{state}")
    for heading, sentences in (("Covered", report.covers()), ("Not covered", report.limits())):
        terminal.say((f"{heading}:", "dim"))
        for sentence in sentences:
            terminal.say((f"  {sentence}", "dim"))


def export(
    named: options.OptionalApp = None,
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="jsonl or csv.")] = "jsonl",
    user: options.OnlyUser = None,
    tenant: options.OnlyTenant = None,
    tool: Annotated[str | None, typer.Option(metavar="NAME", help="Only this tool's.")] = None,
    state: Annotated[str | None, typer.Option(metavar="STATE", help="Only this outcome, such as denied.")] = None,
    kind: Annotated[str | None, typer.Option(metavar="KIND", help=f"Only this kind: {_KINDS}.")] = None,
    run: Annotated[str | None, typer.Option(metavar="ID", help="Only this run's.")] = None,
    since: options.Since = None,
    until: options.Until = None,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Stream the audit log to stdout, oldest event first."""
    as_csv = one_of("--format", form, ["jsonl", "json", "csv"]) == "csv"
    if as_csv and as_json:
        raise ConfigError("Choose one of --json and --format csv.")
    matching = audit.Filter(
        tenant=tenant,
        user=user,
        tool=tool,
        state=state and state.lower(),
        kind=kind and kind.lower(),
        run_id=run,
        since=options.moment("--since", since),
        until=options.moment("--until", until),
    )
    terminal.use_json()  # Keeps whatever else is printed out of the export.
    with loading.open_ledger(ledger, options.one_app(named, app)) as opened:
        found = audit.events(opened, matching)
        terminal.write_file(exports.csv_lines(found) if as_csv else exports.json_lines(found))
