"""An application in a TOML file: HTTP tools, a policy and, if it is to start runs, a model."""

import os
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from callgate.agent import Agent, Budget
from callgate.agent.agent import note_source
from callgate.agent.fallback import read_models
from callgate.durations import duration
from callgate.errors import ConfigError, located
from callgate.gate import Gate
from callgate.ledger.address import parse_address
from callgate.ledger.location import choose_ledger
from callgate.policy.entries import one_of
from callgate.tables import Table, key_fault, must_be, read_by, read_table
from callgate.tomlfile import read_toml
from callgate.tools import Tool
from callgate.tools.arguments import Invalid, parse
from callgate.tools.http import http_tool

SECRET_ENV = "CALLGATE_TOOL_SECRET"
_AGENT_KEYS = {"model", "instructions", "name", "budget"}
_NO_SECRETS = "secrets stay out of this file. Name an environment variable with {}_env."
_NO_POLICY = '[[{}]] belongs in the policy file, which this one names: policy = "policy.toml".'
_Models = Annotated[str | list[str], must_be('a model in quotes, or a list such as ["openai:A", "anthropic:B"]')]
_Names = Annotated[str | list[str], must_be('a list of arguments\' names, such as ["order_id"]')]


class AppTable(Table):
    misplaced_keys = {key: _NO_SECRETS.format(key) for key in ("secret", "headers")}
    misplaced_keys |= {"models": 'write a list of models as model = ["openai:A", "anthropic:B"].'}
    misplaced_keys |= {key: _NO_POLICY.format(key) for key in ("rule", "limit", "quota")}

    model: _Models | None = None
    instructions: str | None = None
    name: str | None = None
    budget: dict[str, Any] = {}
    policy: str | None = None
    secret_env: str = SECRET_ENV
    ledger: str | None = None
    ledger_env: str | None = None
    base_url: str | None = None
    base_url_env: str | None = None
    tool: Annotated[list[dict[str, Any]], must_be("written as [[tool]], with double brackets")] = []


class ToolTable(Table):
    """The arguments of `http_tool`. It has the defaults, so a key that is left out is not passed on."""

    misplaced_keys = {
        key: f"{key} belongs at the top of the file, above the first table." for key in AppTable.model_fields
    }
    misplaced_keys |= AppTable.misplaced_keys

    name: str
    description: str
    url: str
    verify_url: str | None = None
    facts_url: str | None = None
    summary: str | None = None
    parameters: Any = {"type": "object", "additionalProperties": False}
    secret_env: str | None = None
    headers_env: dict[str, Any] = {}
    effect: Annotated[str, read_by(partial(one_of, words=("read", "write")))] | None = None
    timeout: Annotated[float, read_by(duration)] | None = None
    deferred_timeout: Annotated[float, read_by(duration)] | None = None
    key: _Names | None = None
    exclusive: _Names | None = None
    bind: dict[str, Any] | None = None
    idempotent: bool | None = None
    repeatable: bool | None = None
    trusted: bool | None = None
    trusted_fields: Annotated[str | list[str], must_be('a list of paths, such as ["id", "items.*.id"]')] | None = None
    outbound: bool | None = None
    mask: Annotated[dict[str, bool], must_be("a table of arguments' names, such as { pin = true }")] | None = None
    max_result: int | None = None
    max_response: int | None = None


def load(path: str | os.PathLike[str]) -> Agent | Gate:
    """Return an agent if the file has any of an agent's keys, else a gate. Paths in it start from its own folder."""
    document, folder = read_toml(path, "application file"), Path(path).absolute().parent
    with located(os.fspath(path)):
        app = read_table(AppTable, document)
        if not app.tool:
            raise ConfigError("it declares no tool. Add a [[tool]] table.")
    tools = []
    for number, table in enumerate(app.tool, 1):
        with located(f"{os.fspath(path)}, tool {number}"):
            tools.append(_tool(read_table(ToolTable, table), app))
    with located(os.fspath(path)):
        if fault := key_fault(app.budget, [field.name for field in fields(Budget)], ToolTable.misplaced_keys):
            raise ConfigError(fault)
        models, budget = read_models(app.model), Budget(**app.budget)
        gate = Gate(tools, None if app.policy is None else folder / app.policy, _ledger(app, folder))
        if not app.model_fields_set & _AGENT_KEYS:
            return gate
        return note_source(Agent(models, gate, instructions=app.instructions, budget=budget, name=app.name), path)


def _tool(table: ToolTable, app: AppTable) -> Tool:
    options = table.model_dump(exclude_unset=True, exclude={"headers_env"})
    options["parameters"] = _schema(table.parameters)
    options["secret"] = _from_environment(options.pop("secret_env", app.secret_env))
    options["headers"] = {name: _from_environment(variable) for name, variable in table.headers_env.items()}
    for key in ("url", "verify_url", "facts_url"):
        if options.get(key, "").startswith("/") and (base := _setting("base_url", app.base_url, app.base_url_env)):
            options[key] = base.rstrip("/") + options[key]
    return http_tool(**options)


def _schema(given: Any) -> dict[str, Any]:
    """Read a TOML table, or JSON text for a schema that is pasted in or needs `null`."""
    try:
        schema = parse(given)
    except Invalid as error:
        raise ConfigError(f"parameters is no JSON Schema: {str(error).replace('the arguments', 'they')}.") from None
    # TOML puts every key that follows [tool.parameters] into it, where a schema would ignore it.
    for key in sorted(schema.keys() & ToolTable.model_fields.keys() - {"description", "name"}):
        raise ConfigError(f"{key} stands in the parameters. Move it up, to just below [[tool]].")
    return schema


def _ledger(app: AppTable, folder: Path) -> str:
    url = _setting("ledger", app.ledger, app.ledger_env)
    if url is None or not isinstance(path := parse_address(url, "ledger"), Path) or path.is_absolute():
        return choose_ledger(url, folder)
    # Earlier versions started the path of a sqlite:/// URL from the working folder.
    if ":" in url and path.is_file() and path.resolve() != (folder / path).resolve():
        raise ConfigError(f"two ledgers could be meant: {folder / path} and {path.absolute()}. Give an absolute path.")
    return str(folder / path)


def _setting(key: str, value: str | None, variable: str | None) -> str | None:
    """Return the value of a key, or that of the environment variable which the key's `_env` form names."""
    if value is not None and variable is not None:
        raise ConfigError(f"give {key} or {key}_env, not both.")
    return value if variable is None else _from_environment(variable)


def _from_environment(name: Any) -> str:
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("whsec_"):
        raise ConfigError("a key that ends in _env takes the name of an environment variable, not the secret itself.")
    if value := os.environ.get(name, "").strip():
        return value
    raise ConfigError(f"the environment variable {name} is not set.")
