"""`callgate serve` and `callgate keys`."""

import base64
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, TypeVar

import typer

from callgate.agent import Agent
from callgate.cli import loading, options, receivers, terminal
from callgate.errors import ConfigError
from callgate.files import MAX_FILE_BYTES
from callgate.gate import Gate
from callgate.gate.gate import runtime_of
from callgate.ledger import Transaction, access
from callgate.policy.entries import duration

T = TypeVar("T")
_PROXY = "Behind a proxy"
Key = Annotated[str, typer.Argument(metavar="KEY", help="Its id, or its name.", show_default=False)]


def _option(flag: str, metavar: str, help: str, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel, **more)


def register(app: typer.Typer) -> None:
    app.command()(serve)
    receivers.register(app)
    group = typer.Typer(help="Create, list, rotate and revoke the service's keys.", no_args_is_help=True)
    for name, command in (("create", create), ("list", listing), ("rotate", rotate), ("revoke", revoke)):
        group.command(name)(command)
    group.command("secret")(signing_secret)
    app.add_typer(group, name="keys")


def serve(
    app: options.App,
    host: Annotated[str, _option("--host", "ADDRESS", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("--port", "N", "With 0, any free one.", min=0, max=65535)] = 8000,
    ledger: options.Ledger = None,
    model: options.Models = None,
    notify: receivers.Notify = None,
    webhook: receivers.WebhookUrl = None,
    public_url: receivers.PublicUrl = None,
    max_body: Annotated[int, _option("--max-body", "BYTES", "The largest body, less files.", min=1)] = 2_000_000,
    max_upload: Annotated[
        int, _option("--max-upload", "BYTES", "The most for the files of one message.", min=0, max=MAX_FILE_BYTES)
    ] = MAX_FILE_BYTES,
    rate_limit: Annotated[int, _option("--rate-limit", "N", "Requests a minute for each key.", min=1)] = 6000,
    proxies: Annotated[
        list[str] | None, _option("--trusted-proxy", "NETWORK", "Believe its headers. Repeat it for more.", _PROXY)
    ] = None,
    user_header: Annotated[str | None, _option("--user-header", "NAME", "Who signed in there.", _PROXY)] = None,
    roles_header: Annotated[str | None, _option("--roles-header", "NAME", "Their roles.", _PROXY)] = None,
    tenant_header: Annotated[str | None, _option("--tenant-header", "NAME", "Their tenant.", _PROXY)] = None,
    root_path: Annotated[str, _option("--root-path", "/PATH", "A prefix that the proxy strips.", _PROXY)] = "",
) -> None:
    """Serve the HTTP API and the approvers' console."""
    from callgate.service import create_app, server

    signed = receivers.webhook_at(webhook)
    loaded = loading.load_agent(app, ledger, model) if any(model or ()) else loading.load_app(app, ledger)
    with loading.gate_of(loaded) as gate, server.listen(host, port) as listener:
        public_url = public_url or runtime_of(gate).audience.public_url
        api = create_app(
            loaded,
            user_header=user_header,
            roles_header=roles_header,
            tenant_header=tenant_header,
            trusted_proxies=options.split_roles(proxies),
            notify=notify or (),
            webhook=signed,
            public_url=public_url or server.reachable_url_of(listener),
            max_body=max_body,
            max_upload=max_upload,
            rate_limit=rate_limit,
        )
        _greet(loaded, gate, server.url_of(listener), server.is_loopback(listener))
        receivers.introduce(api.state.service.audience, runtime_of(gate).policy, is_url_given=bool(public_url))
        server.run(api, listener, root_path, api.state.service.worker.stop)


def _greet(app: Agent | Gate, gate: Gate, url: str, is_loopback: bool) -> None:
    ledger = runtime_of(gate).ledger
    terminal.say("Serving on ", (url, "bold"), f" (console at /console, ledger {ledger.database.name})")
    warnings = [] if is_loopback else ["This is plain HTTP on an address that others can reach. Put TLS in front."]
    if not ledger.read_blocking(access.list_keys):
        warnings.append("The ledger has no keys yet. Make one: callgate keys create NAME --scope run")
    try:
        for model in app.models if isinstance(app, Agent) else ():
            model.check()
    except ConfigError as error:
        warnings.append(f"No run can start. {error}")
    for warning in warnings:
        terminal.note(("warning: ", "yellow"), warning)


def create(
    name: Annotated[str, typer.Argument(help="The application, or the person who answers with it.")],
    scopes: Annotated[
        list[str], _option("--scope", "SCOPE", f"One of {', '.join(access.SCOPES)}. Repeat it for more.")
    ] = ["run"],  # noqa: B006
    roles: Annotated[list[str] | None, _option("--role", "ROLE", "An approver's role. Repeat it for more.")] = None,
    tenant: Annotated[str | None, _option("--tenant", "NAME", "Bind the key to one tenant.")] = None,
    expires: Annotated[str | None, _option("--expires", "TIME", "How long it lasts, such as 90d.")] = None,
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
    grace: Annotated[str, _option("--grace", "TIME", "How long the old key goes on working.")] = "24h",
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
        "state": key.state(now),
        **{name: at and datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds") for name, at in times.items()},
    }
