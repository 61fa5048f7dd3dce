"""`callgate serve`."""

import os
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from callgate.agent import Agent
from callgate.cli import loading, mcp, oauth_options, options, receivers, terminal
from callgate.cli.options import option
from callgate.errors import ConfigError
from callgate.files import MAX_FILE_BYTES
from callgate.gate import Gate
from callgate.gate.gate import runtime_of
from callgate.ledger import access

_APP = "A Python file, a module, a folder with app.py, a .toml file, or an example. Give several for several agents."
_PROXY = "Behind a proxy"
_SERVERS = "In front of MCP servers, with no APP"
_USUAL_CONFIG = "mcp.json"


def register(app: typer.Typer) -> None:
    app.command()(serve)
    receivers.register(app)


def serve(
    apps: Annotated[list[str] | None, typer.Argument(metavar="APP", help=_APP, show_default=False)] = None,
    host: Annotated[str, option("--host", "ADDRESS", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("--port", "N", "With 0, any free one.", min=0, max=65535)] = 8000,
    ledger: options.Ledger = None,
    model: options.Models = None,
    config: Annotated[
        str | None, option("--config", "FILE", f"An mcpServers file. Else {_USUAL_CONFIG}.", _SERVERS)
    ] = None,
    policy: Annotated[
        str | None, option("--policy", "FILE", "A policy file. Without one, reads run and writes ask.", _SERVERS)
    ] = None,
    lock: Annotated[
        str | None, option("--lock", "FILE", "The lock file. Else NAME.lock.json beside NAME.json.", _SERVERS)
    ] = None,
    wait: Annotated[
        float, option("--wait", "SECONDS", "Begin without servers that take longer to start.", _SERVERS, min=0)
    ] = 20,
    notify: receivers.Notify = None,
    webhook: receivers.WebhookUrl = None,
    public_url: receivers.PublicUrl = None,
    max_body: Annotated[int, option("--max-body", "BYTES", "The largest body, less files.", min=1)] = 2_000_000,
    max_upload: Annotated[
        int, option("--max-upload", "BYTES", "The most for the files of one message.", min=0, max=MAX_FILE_BYTES)
    ] = MAX_FILE_BYTES,
    rate_limit: Annotated[int, option("--rate-limit", "N", "Requests a minute for each key.", min=1)] = 6000,
    proxies: Annotated[
        list[str] | None, option("--trusted-proxy", "NETWORK", "Believe its headers. Repeat it for more.", _PROXY)
    ] = None,
    user_header: Annotated[str | None, option("--user-header", "NAME", "Who signed in there.", _PROXY)] = None,
    roles_header: Annotated[str | None, option("--roles-header", "NAME", "Their roles.", _PROXY)] = None,
    tenant_header: Annotated[str | None, option("--tenant-header", "NAME", "Their tenant.", _PROXY)] = None,
    root_path: Annotated[str, option("--root-path", "/PATH", "A prefix that the proxy strips.", _PROXY)] = "",
    mcp_hold: Annotated[
        str | None, option("--mcp-hold", "TIME", "How long a call at /mcp holds on for an answer. Else 20s; 0 is off.")
    ] = None,
    issuer: oauth_options.Issuer = None,
    audience: oauth_options.Audience = None,
    scope: oauth_options.Scope = None,
    user_claim: oauth_options.UserClaim = None,
    roles_claim: oauth_options.RolesClaim = None,
    tenant_claim: oauth_options.TenantClaim = None,
    attribute_claims: oauth_options.AttributeClaims = None,
) -> None:
    """Serve the HTTP API, the approvers' console and the MCP gateway."""
    from callgate.service import create_app, server

    claims = {"user_claim": user_claim, "roles_claim": roles_claim, "tenant_claim": tenant_claim}
    oauth = oauth_options.oauth_from(
        issuer, audience=audience, scope=scope, attribute_claims=attribute_claims, **claims
    )
    signed = receivers.webhook_at(webhook)
    with ExitStack() as stack:
        loaded: list[Agent | Gate]
        if config := _mcp_file(apps or [], config, has_its_options=bool(policy or lock), has_model=any(model or ())):
            loaded = [mcp.gate_for(config, policy, lock, ledger, wait)]
        else:
            loaded = loading.load_all(apps or [], ledger)
        gates = [stack.enter_context(gate) for gate in dict.fromkeys(map(loading.gate_of, loaded))]
        for app in loaded if any(model or ()) else ():
            loading.agent_of(app, model)
        listener = stack.enter_context(server.listen(host, port))
        public_url = public_url or next(filter(None, (runtime_of(gate).audience.public_url for gate in gates)), None)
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
        service = api.state.service
        _greet(loaded, server.url_of(listener), server.is_loopback(listener), _key_command(config, ledger))
        receivers.introduce(service.audience, *service.apps.policies, is_url_given=bool(public_url))
        server.run(api, listener, root_path, service.worker.stop, stack.close)


def _mcp_file(apps: list[str], config: str | None, *, has_its_options: bool, has_model: bool) -> str | None:
    """Return the mcpServers file to serve, or None where an application is named."""
    if len(apps) == 1 and not config and loading.is_mcp_file(apps[0]):
        apps, config = [], apps[0]
    if apps and (config or has_its_options or any(map(loading.is_mcp_file, apps))):
        raise ConfigError("An APP has its own tools and policy. Give either APP, or --config with --policy and --lock.")
    if apps:
        return None
    if config is None and not os.path.exists(_USUAL_CONFIG):
        raise ConfigError(f"Name an APP, or an MCP file with --config. This folder has no {_USUAL_CONFIG}.")
    if config == "":  # A script may pass a variable that is not set.
        raise ConfigError("--config needs the name of an MCP file.")
    if has_model:
        raise ConfigError("--model is for an APP with an agent. The clients of an MCP file bring their own models.")
    return config or _USUAL_CONFIG


def _key_command(config: str | None, ledger: str | None) -> str:
    """Return the command that makes a first key in the ledger that is served."""
    command = f"callgate keys create NAME --scope {'mcp' if config else 'run'}"
    if ledger is not None:
        return f"{command}, with the same --ledger"
    is_elsewhere = config and os.path.isfile(config) and Path(config).resolve().parent != Path.cwd()
    return f"{command} --app {shlex.quote(config)}" if config and is_elsewhere else command


def _greet(apps: list[Agent | Gate], url: str, is_loopback: bool, key_command: str) -> None:
    ledger, agents = runtime_of(loading.gate_of(apps[0])).ledger, [app for app in apps if isinstance(app, Agent)]
    terminal.say("Serving on ", (url, "bold"), f" (console at /console, MCP at /mcp, ledger {ledger.database.name})")
    if len(agents) > 1:
        terminal.note(f"Agents: {', '.join(agent.name for agent in agents)}. /mcp has the tools of {agents[0].name}.")
    warnings = [] if is_loopback else ["This is plain HTTP on an address that others can reach. Put TLS in front."]
    if not ledger.read_blocking(access.list_keys):
        warnings.append(f"The ledger has no keys yet. Make one: {key_command}")
    for agent in agents:
        try:
            for model in agent.models:
                model.check()
        except ConfigError as error:
            warnings.append(f"No run{f' of {agent.name}' * (len(agents) > 1)} can start. {error}")
    for warning in warnings:
        terminal.note(("warning: ", "yellow"), warning)
