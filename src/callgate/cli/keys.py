"""`callgate keys`."""

import base64
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, TypeVar

import typer

from callgate.cli import loading, options, terminal
from callgate.cli.options import option
from callgate.durations import duration
from callgate.gate import Gate
from callgate.gate.gate import runtime_of
from callgate.ledger import Transaction, access

T = TypeVar("T")
Key = Annotated[str, typer.Argument(metavar="KEY", help="Its id, or its name.", show_default=False)]


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Create, list, rotate and revoke the service's keys.", no_args_is_help=True)
    for name, command in (("create", create), ("list", listing), ("rotate", rotate), ("revoke", revoke)):
        group.command(name)(command)
    group.command("secret")(signing_secret)
    app.add_typer(group, name="keys")


def create(
    name: Annotated[str, typer.Argument(help="The application, or the person who answers or calls with it.")],
    scopes: Annotated[
        list[str], option("--scope", "SCOPE", f"One of {', '.join(access.SCOPES)}. Repeat it for more.")
    ] = ["run"],  # noqa: B006
    roles: Annotated[list[str] | None, option("--role", "ROLE", "A role of the person's. Repeat it for more.")] = None,
    tenant: Annotated[str | None, option("--tenant", "NAME", "Bind the key to one tenant.")] = None,
    email: Annotated[str | None, option("--email", "ADDRESS", "With the scope mcp, the person's address.")] = None,
    attributes: Annotated[
        list[str] | None, option("--attr", "K=V", "With the scope mcp, another attribute. V is JSON, or else text.")
    ] = None,
    expires: Annotated[str | None, option("--expires", "TIME", "How long it lasts, such as 90d.")] = None,
    signing: Annotated[bool, typer.Option("--signing", help="A key that signs requests, not a bearer key.")] = False,
    ledger: options.Ledger = None,
    app: options.LedgerApp = None,
    as_json: options.Json = False,
) -> None:
    """Create a key and print its secret, this once."""
    work = partial(
        access.create_key,
        name=name,
        scopes=[scope.lower() for scope in options.split_roles(scopes)],
        roles=options.split_roles(roles),
        tenant=tenant,
        seconds=None if expires is None else duration("--expires", expires),
        signing=signing,
        attributes=options.acting_user(user=name, email=email, attributes=attributes).attributes,
    )
    # Unlike the other commands, this one may come before the ledger exists.
    _print_new(*_commit(loading.open_gate(ledger, app, create=True), work), as_json)


def listing(ledger: options.Ledger = None, app: options.LedgerApp = None, as_json: options.Json = False) -> None:
    """List the keys, without their secrets."""
    from rich.table import Table

    rows = _commit(loading.open_gate(ledger, app), lambda tx: [_describe(key, tx.now) for key in access.list_keys(tx)])
    if as_json:
        terminal.print_json(rows)
        return
    columns = ("id", "name", "kind", "scopes", "roles", "tenant", "state", "expires_at")
    table = Table(*columns, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        cells = (", ".join(row[name]) if isinstance(row[name], list) else row[name] or "" for name in columns)
        table.add_row(*(terminal.text(terminal.visible(cell)) for cell in cells))
    terminal.show(table)


def rotate(
    key: Key,
    grace: Annotated[str, option("--grace", "TIME", "How long the old key goes on working.")] = "24h",
    ledger: options.Ledger = None,
    app: options.LedgerApp = None,
    as_json: options.Json = False,
) -> None:
    """Create a key's successor, and let the old one expire."""
    work = partial(access.rotate_key, id_or_name=key, grace=duration("--grace", grace))
    _print_new(*_commit(loading.open_gate(ledger, app), work), as_json)


def revoke(
    key: Key, ledger: options.Ledger = None, app: options.LedgerApp = None, as_json: options.Json = False
) -> None:
    """End a key now, on every instance."""
    revoked = _commit(loading.open_gate(ledger, app), lambda tx: _describe(access.revoke_key(tx, key), tx.now))
    if as_json:
        terminal.print_json(revoked)
    else:
        terminal.say(f"Revoked {revoked['id']} ({revoked['name']}).")


def signing_secret() -> None:
    """Print a new secret for HTTP tools or the webhook. It is stored nowhere."""
    terminal.write(f"whsec_{base64.b64encode(secrets.token_bytes(33)).decode()}\n")


def _commit(gate: Gate, work: Callable[[Transaction], T]) -> T:
    with gate:
        return runtime_of(gate).ledger.write_blocking(work, durable=True)


def _print_new(key: access.KeyRow, secret: str, as_json: bool) -> None:
    if as_json:
        terminal.print_json(_describe(key, key.created_at) | {"secret": secret})
        return
    terminal.note(f"Created {key.id} for {key.name} ({', '.join(key.scopes)}). Its secret is shown this once:")
    terminal.write(f"{secret}\n")


def _describe(key: access.KeyRow, now: float) -> dict[str, Any]:
    times = {name: getattr(key, name) for name in ("created_at", "expires_at", "revoked_at")}
    return {
        "id": key.id,
        "name": key.name,
        "kind": "bearer" if key.secret_hash else "signing",
        "scopes": list(key.scopes),
        "roles": list(key.roles),
        "tenant": key.tenant,
        "attributes": key.user.attributes,
        "state": key.state(now),
        **{name: at and datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds") for name, at in times.items()},
    }
