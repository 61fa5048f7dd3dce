"""`mcp` and `pin`: a gate in front of MCP servers, and the lock file of their definitions."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from callgate.cli import exits, options, terminal
from callgate.errors import ConfigError
from callgate.user import User

if TYPE_CHECKING:
    from callgate.gate import Gate

_USUAL_CONFIG = "mcp.json"
_COLOURS = {"+": "green", "-": "red", "@": "dim", " ": ""}


def _option(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, show_default=False)


App = Annotated[str | None, typer.Argument(metavar="[APP]", help="Serve this application's tools.", show_default=False)]
File = Annotated[str | None, typer.Argument(metavar="[FILE]", help="The same as --config.", show_default=False)]
Config = Annotated[str | None, _option("--config", "FILE", f"An mcpServers file. Else {_USUAL_CONFIG}.")]
Policy = Annotated[str | None, _option("--policy", "FILE", "A policy file. Without one, reads run and writes ask.")]
Lock = Annotated[str | None, _option("--lock", "FILE", "The lock file. Else NAME.lock.json beside NAME.json.")]
UserId = Annotated[str | None, _option("--user", "ID", "Whom the client acts for. Else the app's `user`, or mcp-user.")]
Approver = Annotated[str | None, _option("--approver", "NAME", "Who confirms in the client. Else your login name.")]
Confirm = Annotated[bool, typer.Option(help="Ask in the client about calls whose rules name no approvers.")]
Wait = Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Begin without servers that take longer to start.")]
Check = Annotated[bool, typer.Option("--check", help="Write nothing, and fail if the lock file is out of date.")]


def register(app: typer.Typer) -> None:
    app.command()(mcp)
    app.command()(pin)


def mcp(
    app: App = None,
    config: Config = None,
    policy: Policy = None,
    lock: Lock = None,
    ledger: options.Ledger = None,
    conversation: options.Conversation = None,
    confirm: Confirm = True,
    approver: Approver = None,
    wait: Wait = 20,
    user: UserId = None,
    role: options.Roles = None,
    tenant: options.Tenant = None,
    email: options.Email = None,
    attr: options.Attributes = None,
) -> None:
    """Be an MCP server on stdio: a gate in front of other servers, or an application's own tools."""
    import asyncio

    from callgate.cli.loading import gate_of, load
    from callgate.mcp.proxy import Proxy, claim_stdout

    if app and (config or policy or lock):
        raise ConfigError("An APP has its own tools and policy. Give either APP, or --config with --policy and --lock.")
    stdout = claim_stdout()
    loaded = load(app, ledger) if app else None
    with gate_of(loaded.app) if loaded else _gate_for(config or _USUAL_CONFIG, policy, lock, ledger, wait) as gate:
        default = (loaded and loaded.user) or User("mcp-user")
        acting = options.acting_user(default, user, role, tenant, email, attr)
        conversation = conversation or f"mcp:{acting.id}"
        person = f"{options.approver(approver, None, None).id} (MCP client)" if confirm else None
        proxy = Proxy(gate, acting, conversation, person)
        terminal.note(f"Serving {len(gate.tools)} tools to {acting.id}, in the conversation {conversation}.")
        asyncio.run(proxy.serve(stdout))


def pin(
    file: File = None, config: Config = None, lock: Lock = None, check: Check = False, as_json: options.Json = False
) -> None:
    """Write the MCP servers' tool definitions to a lock file. Tools that differ from it are held back."""
    from callgate.mcp.pinning import survey
    from callgate.mcp.pins import lock_path, write_pins

    source = options.one_app(file, config) or _USUAL_CONFIG
    path = lock_path(source, lock)
    assert path
    found = survey(source, path)
    if not check:
        write_pins(path, found.pins)
    count = sum(map(len, found.pins.values()))
    if as_json:
        terminal.print_json({"lock": str(path), "tools": count, "changes": found.changes, "down": found.unavailable})
    else:
        for change in found.changes:
            for line in change.split("\n"):
                terminal.say((line, _COLOURS.get(line[:1], "bold")))
        state = "is out of date" if check and found.changes else f"pins {count} tool{'s' * (count != 1)}"
        terminal.say(f"{path} {state}.")
    for name in found.unavailable:
        terminal.error(f"The server {name!r} could not be reached, so its pins are as they were.")
    if found.unavailable or (check and found.changes):
        raise typer.Exit(exits.FAILED)


def _gate_for(config: str, policy: str | None, lock: str | None, ledger: str | None, wait: float) -> "Gate":
    from callgate.gate import Gate
    from callgate.mcp import connect

    # Should the gate be refused, the servers are stopped as the process exits.
    return Gate([connect(config, lock=lock, wait=wait)], policy, ledger)
