"""`callgate serve`."""

from typing import Annotated, Any

import typer

from callgate.agent import Agent
from callgate.cli import loading, oauth_options, options, receivers, terminal
from callgate.errors import ConfigError
from callgate.files import MAX_FILE_BYTES
from callgate.gate import Gate
from callgate.gate.gate import runtime_of
from callgate.ledger import access

_PROXY = "Behind a proxy"


def _option(flag: str, metavar: str, help: str, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel, **more)


def register(app: typer.Typer) -> None:
    app.command()(serve)
    receivers.register(app)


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
    mcp_hold: Annotated[
        str | None, _option("--mcp-hold", "TIME", "How long a call at /mcp holds on for an answer.")
    ] = None,
    issuer: oauth_options.Issuer = None,
    audience: oauth_options.Audience = None,
    scope: oauth_options.Scope = None,
    user_claim: oauth_options.UserClaim = None,
    roles_claim: oauth_options.RolesClaim = None,
    tenant_claim: oauth_options.TenantClaim = None,
) -> None:
    """Serve the HTTP API, the approvers' console and the MCP gateway."""
    from callgate.service import create_app, server

    claims = {"user_claim": user_claim, "roles_claim": roles_claim, "tenant_claim": tenant_claim}
    oauth = oauth_options.oauth_from(issuer, audience=audience, scope=scope, **claims)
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
            oauth=oauth,
            mcp_hold=mcp_hold,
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
