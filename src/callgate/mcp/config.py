"""The `mcpServers` file that desktop assistants and IDEs share, with callgate's settings in it."""

import io
import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from callgate.errors import ConfigError, did_you_mean, located
from callgate.mcp.credentials import Credentials
from callgate.mcp.entry import Command, Endpoint, Entry, Unusable
from callgate.mcp.files import read_json
from callgate.mcp.keys import TOOL_OPTIONS, entry_keys, option_keys
from callgate.policy.entries import one_of
from callgate.textfile import MAX_BYTES, read_text
from callgate.tools import Tool
from callgate.tools.summary import Summary
from callgate.urls import split_http_url
from callgate.user import check_name
from callgate.variables import fill_in

Source = str | os.PathLike[str] | Mapping[str, Any]
log = logging.getLogger("callgate.mcp")

_SECTIONS = ("mcpServers", "servers", "mcp_servers")
_TYPES = ("stdio", "local", "http", "streamablehttp", "remote")
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[\t -~]*", re.ASCII)
_KINDS = {str: "text", bool: "true or false", list: "a list", dict: "an object"}
_LONGEST_SECONDS = 3600
_MAX_ENV_BYTES = 50_000
_MAX_SERVERS, _MAX_SETTINGS, _MAX_PATTERN = 200, 10_000, 200


def read_config(source: Source) -> list[Entry]:
    """Return the entries that are switched on."""
    path = None if isinstance(source, Mapping) else Path(source).expanduser()
    document = source if path is None else read_json(path, "MCP configuration", MAX_BYTES)
    where = str(path or "The MCP configuration")
    entries = []
    for name, given in _section(document, where).items():
        with located(f"{where}, server {name!r}"):
            entries.append(_Reader(name, given, path).entry())
    return [entry for entry in entries if entry]


def _section(document: Any, where: str) -> Mapping[str, Any]:
    keys = document if isinstance(document, Mapping) else {}
    found = [keys[name] for name in _SECTIONS if name in keys]
    if not found and isinstance(keys.get("mcp"), Mapping):  # An editor's whole settings file.
        return _section({key: value for key, value in keys["mcp"].items() if key != "mcp"}, where)
    if len(found) != 1 or not isinstance(found[0], Mapping):
        hints = (f" It has {key!r}.{hint}" for key in keys if (hint := did_you_mean(str(key), _SECTIONS)))
        hint = "" if found else next(hints, "")
        raise ConfigError(f'{where} must hold one object of servers: {{"mcpServers": {{"NAME": {{...}}}}}}.{hint}')
    for key in keys.keys() & {*TOOL_OPTIONS, "allow", "exclude"}:
        raise ConfigError(f"{where}: {key!r} has no effect at the top. Move it into a server's entry.")
    if len(found[0]) > _MAX_SERVERS:
        raise ConfigError(f"{where} has {len(found[0]):,} servers, and may have at most {_MAX_SERVERS}.")
    values = [value for entry in found[0].values() if isinstance(entry, Mapping) for value in entry.values()]
    if len(values) + sum(len(value) for value in values if isinstance(value, list | dict)) > _MAX_SETTINGS:
        raise ConfigError(f"{where} has more than {_MAX_SETTINGS:,} keys and list items. A glob covers many tools.")
    return found[0]


class _CannotBeUsed(Exception):
    """An entry is well formed, but it needs something that callgate or this machine lacks."""


class _Reader:
    """Reads one entry. Its messages never quote a value, which may be a secret."""

    def __init__(self, name: str, given: Any, path: Path | None) -> None:
        self.name, self.path = check_name("its name", name), path
        self.folder = path.absolute().parent if path else Path.cwd()
        self.given = _typed("its entry", given, dict)
        self.credentials = Credentials()

    def entry(self) -> Entry | None:
        if self.given.get("disabled") is True:
            return None
        self.given = entry_keys(self.name, self.given)
        if self._get("disabled", False) or not self._get("enabled", True):
            return None
        try:
            address: Command | Endpoint | Unusable = self._address()
        except _CannotBeUsed as error:
            address = Unusable(str(error))
        self.credentials.check_size()
        if isinstance(address, Command) and self._is_this_proxy(address):
            log.warning("MCP server %r is the proxy for this very file, so it is left out.", self.name)
            return None
        prefix = self._get("prefix", re.sub(r"[^\w-]", "_", self.name) + "__")
        return Entry(
            name=self.name,
            address=address,
            prefix=prefix and check_name("'prefix'", prefix),
            allow=self._names("allow") if "allow" in self.given else None,
            exclude=self._names("exclude"),
            trust_annotations=self._get("trust_annotations", False),
            pin=self._get("pin", True),
            required=self._get("required", False),
            start_timeout=_seconds("start_timeout", self.given.get("start_timeout", 30)),
            defaults=_options({key: self.given[key] for key in TOOL_OPTIONS if key in self.given}),
            settings={
                _pattern("tools", name): _options_of_tool(name, own) for name, own in self._get("tools", {}).items()
            },
            credentials=self.credentials,
        )

    def _address(self) -> Command | Endpoint:
        kind = re.sub("[-_]", "", self._get("type", "")).lower()
        if kind and kind not in _TYPES:
            if hint := did_you_mean(kind, _TYPES):
                raise ConfigError(f"there is no type {kind!r:.80}.{hint}")
            raise _CannotBeUsed(f"the type {kind!r:.80} is not supported. Use stdio or http (Streamable HTTP).")
        command, url = self._get("command", ""), self._get("url", "")
        if bool(command) == bool(url):
            raise ConfigError("it needs either a 'command' or a 'url'.")
        return self._command(command) if command else self._endpoint(url)

    def _command(self, command: str) -> Command:
        argv = [os.path.expanduser(self._text("'command'", command))]
        argv += [self._text("each of 'args'", argument) for argument in self._get("args", [])]
        env = self._env_file() | self._table("env")
        self.credentials.add_arguments(argv)
        for name, value in env.items():
            self.credentials.add_environment(name, value)
        return Command(argv, env, str(self._path("cwd")) if self._get("cwd", "") else None)

    def _env_file(self) -> dict[str, str]:
        if not self._get("env_file", ""):
            return {}
        if not os.path.exists(path := self._path("env_file")):
            raise _CannotBeUsed(f"its envFile {path} does not exist. Create it.")
        lines = io.StringIO(read_text(path, "envFile", max_bytes=_MAX_ENV_BYTES))
        env: dict[str, str] = {}
        room = MAX_BYTES

        def look_up(name: str, default: Callable[[], str] | None) -> str:
            nonlocal room
            value = env.get(name, os.environ.get(name)) or (default() if default else "")
            if (room := room - len(value)) < 0:
                raise ConfigError(f"the variables in its envFile add up to more than {MAX_BYTES:,} characters.")
            return value

        for name, value in dotenv_values(stream=lines, interpolate=False).items():
            env[name] = fill_in(value or "", look_up)
        return env

    def _endpoint(self, given: str) -> Endpoint:
        url, headers = self._text("'url'", given).strip(), self._table("headers")
        if split_http_url(url) is None:
            fault = ConfigError if url == given.strip() else _CannotBeUsed  # A variable may be set, and be empty.
            raise fault("'url' must be an http:// or https:// address.")
        self.credentials.add_url(url)
        for name, value in headers.items():
            headers[name] = value.strip()
            if not _HEADER.fullmatch(f"{name}:{headers[name]}"):
                raise ConfigError(f"the header {name!r} must be one line of ASCII text.")
            self.credentials.add_header(name, headers[name])
        return Endpoint(url, headers)

    def _is_this_proxy(self, command: Command) -> bool:
        """A client's own file names the proxy too, which would start itself without end."""
        if self.path is None or "mcp" not in command.argv or not any("callgate" in word for word in command.argv):
            return False
        files = (os.path.join(command.cwd or "", word.removeprefix("--config=")) for word in command.argv)
        return os.path.realpath(self.path) in map(os.path.realpath, files)

    def _get(self, key: str, default: Any) -> Any:
        value = self.given.get(key)
        return default if value is None else _typed(repr(key), value, type(default))

    def _names(self, key: str) -> list[str]:
        names = self.given.get(key, [])
        names = [names] if isinstance(names, str) else _typed(repr(key), names, list)
        return [_pattern(key, name) for name in names]

    def _table(self, key: str) -> dict[str, str]:
        return {name: self._text(f"{key}.{name}", value) for name, value in self._get(key, {}).items()}

    def _path(self, key: str) -> Path:
        return self.folder / os.path.expanduser(self._text(repr(key), self.given[key]))

    def _text(self, what: str, value: Any) -> str:
        if isinstance(value, int | float):
            return str(value).lower()
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if "\0" in _typed(what, value, str):
            raise ConfigError(f"{what} can't hold the NUL character.")
        return fill_in(value, self._variable)

    def _variable(self, name: str, default: Callable[[], str] | None) -> str:
        name = name.removeprefix("env:")
        if name == "workspaceFolder":
            return str(self.folder.parent if self.folder.name in (".vscode", ".cursor") else self.folder)
        if name == "userHome":
            return str(Path.home())
        if name.startswith("input:"):
            raise _CannotBeUsed(f"callgate can't prompt for {name!r:.80}. Use an environment variable, as ${{NAME}}.")
        if name not in os.environ and not default:
            raise _CannotBeUsed(f"the environment variable {name!r:.80} is not set. Set it, or disable this server.")
        value = os.environ.get(name) or (default() if default else "")
        self.credentials.add_variable(name, value, is_default=not os.environ.get(name))
        return value


def _pattern(key: str, given: Any) -> str:
    pattern: str = _typed(f"each of {key!r}", given, str)
    if len(pattern) > _MAX_PATTERN:
        raise ConfigError(f"each name under {key!r} may have at most {_MAX_PATTERN} characters.")
    return pattern


def _options_of_tool(name: str, given: Any) -> dict[str, Any]:
    with located(f"tools.{name}"):
        return _options(_typed("its options", given, dict))


def _options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return tool options, checked as far as they can be while the server's tools are not known."""
    options = option_keys(given)
    if "effect" in options:
        options["effect"] = one_of("effect", options["effect"], ("read", "write"))
    if "on_error" in options:
        options["on_error"] = one_of("on_error", options["on_error"], ("unknown", "failed"))
    if "timeout" in options:
        options["timeout"] = _seconds("timeout", options["timeout"])
    if not callable(options.get("facts", print)):
        raise ConfigError("'facts' must be a function, so give connect() the configuration as a dict.")
    keys, bind = _argument_names(options, "key"), _typed("'bind'", options.get("bind", {}), dict)
    named = [*bind, *keys, *_argument_names(options, "exclusive"), *_typed("'mask'", options.get("mask", {}), dict)]
    schema: dict[str, Any] = {
        "properties": {str(name): {"type": "string"} for name in named},
        "required": list({*keys}),
    }
    if "summary" in options:
        Summary(options["summary"], ())  # Which arguments and facts it may name is known only with its tool.
    try:
        Tool("any", "", schema, print, **{name: options[name] for name in options.keys() - {"on_error", "summary"}})
    except ConfigError as error:
        raise ConfigError(str(error).removeprefix("Tool 'any': ")) from None
    return options


def _argument_names(options: Mapping[str, Any], key: str) -> list[str]:
    given = options.get(key, [])
    names = [given] if isinstance(given, str) else _typed(repr(key), given, list)
    return [_typed(f"each of {key!r}", name, str) for name in names]


def _seconds(key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise ConfigError(f"{key!r} must be a number of seconds above 0.")
    if value > _LONGEST_SECONDS:
        log.warning("The MCP setting %s = %s is read as milliseconds, as some clients write it.", key, value)
        return value / 1000
    return value


def _typed(what: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ConfigError(f"{what} must be {_KINDS[kind]}.")
    return value
