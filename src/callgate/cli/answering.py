"""`pending`, `approve`, `reject` and `resolve`: the part of the person at the terminal."""

import shlex
from collections.abc import Callable
from typing import Annotated

import typer

from callgate.cli import display, loading, options, outcome, terminal
from callgate.cli.hints import Hints, offer, roles_for
from callgate.errors import NotPermitted
from callgate.gate import Call, Gate
from callgate.gate.gate import runtime_of
from callgate.ledger import queries
from callgate.spelling import is_same_person
from callgate.user import User


def register(app: typer.Typer) -> None:
    for command in (pending, approve, reject, resolve):
        app.command(rich_help_panel="Answer")(command)


def pending(
    named: options.OptionalApp = None,
    by: Annotated[str | None, typer.Option(metavar="NAME", help="Only what this person may answer.")] = None,
    role: Annotated[list[str] | None, typer.Option(metavar="ROLE", help="Only what these roles may answer.")] = None,
    tenant: options.OnlyTenant = None,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """List the calls that wait for approval, or whose outcome is unknown."""
    app = options.one_app(named, app)
    with loading.open_gate(ledger, app) as gate:
        calls = [call for call in gate.pending_sync() if tenant in (None, call.tenant)]
        if by is not None or role:
            approvers = [options.approver(by, role, each) for each in {call.tenant for call in calls}]
            answerable = {call.id for approver in approvers for call in gate.pending_sync(approver)}
            calls = [call for call in calls if call.id in answerable]
        if as_json:
            terminal.print_json([call.as_dict() for call in calls])
            return
        for call in calls:
            outcome.ask_for_answer(call, Hints(gate, app, ledger))
            terminal.say()
        terminal.say((f"{display.count(len(calls), 'call')} pending." if calls else "Nothing is pending.", "dim"))


def approve(
    words: options.AppAndCall,
    by: options.By = None,
    role: options.ApproverRoles = None,
    tenant: options.ApproverTenant = None,
    reason: options.Reason = None,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Let a waiting call run once. It runs when its run is resumed."""
    _answer(words, app, ledger, options.approver(by, role, tenant), lambda g, c, u: g.approve_sync(c, u, reason))


def reject(
    words: options.AppAndCall,
    by: options.By = None,
    role: options.ApproverRoles = None,
    tenant: options.ApproverTenant = None,
    reason: options.Reason = None,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Refuse a waiting call. The model is told the reason."""
    _answer(words, app, ledger, options.approver(by, role, tenant), lambda g, c, u: g.reject_sync(c, u, reason))


def resolve(
    words: options.AppAndCall,
    happened: Annotated[
        bool, typer.Option("--happened/--not-happened", help="What you found in the real system.", show_default=False)
    ],
    by: options.By = None,
    role: options.ApproverRoles = None,
    tenant: options.ApproverTenant = None,
    reason: options.Reason = None,
    app: options.LedgerApp = None,
    ledger: options.Ledger = None,
    as_json: options.Json = False,
) -> None:
    """Say whether a call whose outcome is unknown took effect."""
    approver = options.approver(by, role, tenant)
    _answer(words, app, ledger, approver, lambda g, c, u: g.resolve_sync(c, u, happened, reason))


def _answer(
    words: list[str], app: str | None, ledger: str | None, by: User, answer: Callable[[Gate, str, User], Call]
) -> None:
    app, call_id = options.app_and_id(words, app)
    with loading.open_gate(ledger, app) as gate:
        call = gate.get_call_sync(call_id)
        try:
            call = answer(gate, call.id, User(by.id, by.roles, by.tenant or call.tenant))
        except NotPermitted as error:
            raise NotPermitted(f"{error} {_way_out(call, by)}") from None
        if terminal.wants_json():
            terminal.print_json(call.as_dict())
            return
        display.card(call)
        terminal.say(("  by    ", "dim"), terminal.visible(by.id))
        run = runtime_of(gate).ledger.read_blocking(lambda tx: queries.run(tx, call.run_id))
        if run.door == "agent" and run.status in ("waiting", "failed"):
            terminal.say("It has not run yet. To go on:" if call.state == "approved" else "To go on:")
            offer(Hints(gate, app, ledger).resume(run.id))
        elif call.state == "approved":
            terminal.say("It has not run yet. It runs when the application goes on with it.")


def _way_out(call: Call, by: User) -> str:
    if is_same_person(by.id, call.user):
        return "They name themselves with --by NAME."
    return f"If you have it, say so: {shlex.join(word for role in roles_for(call) for word in ('--role', role))}"
