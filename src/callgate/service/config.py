"""An application in a TOML file: HTTP tools, a policy and, if it is to start runs, a model."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from callgate.agent import Agent, Budget
from callgate.errors import ConfigError, did_you_mean
from callgate.gate import Gate
from callgate.models import Model
from callgate.policy.entries import duration, one_of
from callgate.tomlfile import read_toml
from callgate.tools import Tool
from callgate.tools.arguments import Invalid, parse
from callgate.tools.http import http_tool

SECRET_ENV = "CALLGATE_TOOL_SECRET"
_AGENT = {"model": str, "instructions": str, "name": str, "budget": dict}
_FILE = {
    **_AGENT,
    **dict.fromkeys(("policy", "secret_env", "ledger", "ledger_env", "base_url", "base_url_env"), str),
    "tool": list,
}
_TOOL = {
    **dict.fromkeys(("name", "description", "url", "verify_url", "secret_env", "effect"), str),
    **dict.fromkeys(("idempotent", "repeatable", "trusted", "outbound"), bool),
    **dict.fromkeys(("max_result", "max_response"), int),
    **dict.fromkeys(("bind", "headers_env"), dict),
    **dict.fromkeys(("parameters", "timeout", "key"), object),
}
_KINDS = {
    str: "text in quotes",
    bool: "true or false",
    int: "a whole number",
    dict: "a table",
    list: "written as [[tool]], with double brackets",
}


def load(path: str | os.PathLike[str]) -> Agent | Gate:
    """An agent if the file has any of an agent's keys, else a gate. Paths in it start from its own folder."""
    document, folder = read_toml(path, "application file"), Path(path).absolute().parent
    with _at(os.fspath(path)):
        _check(document, _FILE)
        if not document.get("tool"):
            raise ConfigError("it declares no tool. Add a [[tool]] table.")
    tools = []
    for number, table in enumerate(document["tool"], 1):
        with _at(f"{os.fspath(path)}, tool {number}"):
            tools.append(_tool(table, document))
    with _at(os.fspath(path)):
        given = document.get("budget", {})
        _check(given, dict.fromkeys((field.name for field in fields(Budget)), object))
        model, budget = Model(document.get("model")), Budget(**given)
        policy = folder / document["policy"] if "policy" in document else None
        gate = Gate(tools, policy, _ledger(document, folder))
        if not document.keys() & _AGENT:
            return gate
        options = {key: document[key] for key in ("instructions", "name") if key in document}
        return Agent(model, gate, budget=budget, **options)


def _tool(table: Any, document: dict[str, Any]) -> Tool:
    if not isinstance(table, dict):
        raise ConfigError(f"each tool must be {_KINDS[list]}.")
    _check(table, _TOOL)
    for key in ("name", "description", "url"):
        if key not in table:
            raise ConfigError(f"{key} is missing.")
    options = dict(table)
    options["parameters"] = _schema(table.get("parameters", {"type": "object", "additionalProperties": False}))
    options["secret"] = _from_environment(options.pop("secret_env", document.get("secret_env", SECRET_ENV)))
    options["headers"] = {name: _from_environment(held) for name, held in options.pop("headers_env", {}).items()}
    for key in ("url", "verify_url"):
        if table.get(key, "").startswith("/") and (base := _setting(document, "base_url")):
            options[key] = base.rstrip("/") + table[key]
    if "effect" in table:
        options["effect"] = one_of("effect", table["effect"], ("read", "write"))
    if "timeout" in table:
        options["timeout"] = duration("timeout", table["timeout"])
    if not isinstance(names := table.get("key", ""), str | list) or not all(isinstance(n, str) for n in names):
        raise ConfigError('key must be a list of arguments\' names, such as ["order_id"].')
    return http_tool(**options)


def _schema(given: Any) -> dict[str, Any]:
    """A TOML table, or JSON text for a schema that is pasted in or needs `null`."""
    try:
        schema = parse(given)
    except Invalid as error:
        raise ConfigError(f"parameters is no JSON Schema: {str(error).replace('the arguments', 'they')}.") from None
    # TOML puts every key that follows [tool.parameters] into it, where a schema would ignore it.
    for key in sorted(schema.keys() & _TOOL.keys() - {"description", "name"}):
        raise ConfigError(f"{key} stands in the parameters. Move it up, to just below [[tool]].")
    return schema


def _ledger(document: dict[str, Any], folder: Path) -> str | Path | None:
    url = _setting(document, "ledger")
    return folder / url if url and ":" not in url else url


def _setting(document: dict[str, Any], key: str) -> str | None:
    """The value of `key`, or of the environment variable that `key_env` names."""
    if f"{key}_env" not in document:
        return document.get(key)
    if key in document:
        raise ConfigError(f"give {key} or {key}_env, not both.")
    return _from_environment(document[f"{key}_env"])


def _from_environment(name: Any) -> str:
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("whsec_"):
        raise ConfigError("a key that ends in _env takes the name of an environment variable, not the secret itself.")
    if value := os.environ.get(name, "").strip():
        return value
    raise ConfigError(f"the environment variable {name} is not set.")


def _check(table: dict[str, Any], kinds: dict[str, Any]) -> None:
    for key, value in table.items():
        if key not in kinds:
            raise ConfigError(_unknown(key, kinds))
        if kinds[key] is not object and type(value) is not kinds[key]:
            raise ConfigError(f"{key} must be {_KINDS[kinds[key]]}.")


def _unknown(key: str, known: Iterable[str]) -> str:
    if key in ("secret", "headers"):
        return f"secrets stay out of this file. Name an environment variable with {key}_env."
    if key in ("rule", "limit"):
        return f'[[{key}]] belongs in the policy file, which this one names: policy = "policy.toml".'
    if key in _FILE:
        return f"{key} belongs at the top of the file, above the first table."
    return f"unknown key {key!r}.{did_you_mean(key, known) or ' Use ' + ', '.join(known) + '.'}"


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None
