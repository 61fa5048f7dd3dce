"""The keys of a server's entry. Other clients' keys pass, but never one that may be a misspelt key of ours."""

import logging
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from callgate.errors import ConfigError, unknown_key

log = logging.getLogger("callgate.mcp")

TOOL_OPTIONS = (
    *("effect", "trusted", "outbound", "idempotent", "repeatable", "key", "bind", "mask", "timeout", "max_result"),
    *("on_error", "trusted_fields", "facts", "exclusive", "summary"),
)
_LAUNCH = ("type", "command", "args", "env", "env_file", "cwd", "url", "headers", "disabled", "enabled")
_OURS = ("prefix", "allow", "exclude", "tools", "trust_annotations", "pin", "required", "start_timeout")
ENTRY_KEYS = (*_LAUNCH, *_OURS, *TOOL_OPTIONS)
_SYNONYMS = {
    "type": ("transport", "transportType"),
    "url": ("serverUrl", "httpUrl"),
    "allow": ("includeTools", "enabledTools", "allowedTools"),
    "exclude": ("excludeTools", "disabledTools"),
}
# What other clients approve by themselves is their affair: here, policy decides.
_FOREIGN = (
    *("alwaysAllow", "autoApprove", "trust", "description", "name", "title", "icon", "id", "version", "source"),
    *("gallery", "dev", "watchPaths", "comment", "note", "notes"),
)
_SOUNDS_RESTRICTIVE = re.compile("tool|allow|deny|block|only|list|clude|filter|lock|pin|polic|sandbox")


def _plain(key: object) -> str:
    return re.sub("[-_ ]", "", str(key)).lower()


_OPTION_NAMES = {_plain(key): key for key in TOOL_OPTIONS}
_ENTRY_NAMES = {
    **{_plain(key): key for key in ENTRY_KEYS},
    **{_plain(other): key for key, others in _SYNONYMS.items() for other in others},
}


def entry_keys(server: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return an entry under our spelling of its keys, less those that belong to other clients."""
    known = []
    for key, value in given.items():
        plain = _plain(key)
        if plain == "tools" and isinstance(value, list):
            known.append(("allow", value))
        elif plain in _ENTRY_NAMES:
            known.append((_ENTRY_NAMES[plain], value))
        elif plain not in map(_plain, _FOREIGN) and not str(key).startswith(("//", "$", "x-")):
            _pass_over(server, str(key))
    return _once_each(known)


def option_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    for key in given:
        if _plain(key) not in _OPTION_NAMES:
            raise ConfigError(unknown_key(str(key), TOOL_OPTIONS))
    return _once_each((_OPTION_NAMES[_plain(key)], value) for key, value in given.items())


def _pass_over(server: str, key: str) -> None:
    plain = _plain(key := key[:200])
    near = get_close_matches(plain, _ENTRY_NAMES, n=1, cutoff=0.65)
    if near or _SOUNDS_RESTRICTIVE.search(plain):
        hint = f"Did you mean {_ENTRY_NAMES[near[0]]!r}?" if near else "An allow-list is called 'allow'."
        raise ConfigError(f"there is no key {key!r}. {hint} If it is another client's, remove it from this file.")
    log.warning("MCP server %r: the key %r is not callgate's, and has no effect.", server, key)


def _once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) not in [value]:  # In a list, NaN matches itself.
            raise ConfigError(f"{key!r} is given twice, in two spellings. Keep one.")
    return found
