"""One server as its configuration describes it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from callgate.invisible import replace_deceptive
from callgate.mcp.credentials import Credentials
from callgate.tools.arguments import printable

_GLOB = re.compile(r"[*?\[]")
_TRUST = {"trusted", "trusted_fields"}


@dataclass(frozen=True, slots=True)
class Command:
    argv: Sequence[str] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    cwd: str | None


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Unusable:
    """Stands for the address of a server that is left out, such as for a variable that is not set."""

    reason: str


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    address: Command | Endpoint | Unusable
    prefix: str
    allow: Sequence[str] | None
    exclude: Sequence[str]
    trust_annotations: bool
    pin: bool
    required: bool
    start_timeout: float
    defaults: Mapping[str, Any]
    settings: Mapping[str, Mapping[str, Any]]
    """Tool options by the server's own name for a tool, or a glob."""
    credentials: Credentials = field(repr=False)

    def admits(self, tool: str) -> bool:
        allowed = self.allow is None or any(matches(tool, pattern) for pattern in self.allow)
        return allowed and not any(matches(tool, pattern) for pattern in self.exclude)

    def options(self, tool: str) -> dict[str, Any]:
        """The server's defaults, then the globs in their order, then the tool's own name. Tables add up."""
        layers = [layer for pattern, layer in self.settings.items() if pattern != tool and matches(tool, pattern)]
        merged: dict[str, Any] = {}
        for layer in (self.defaults, *layers, self.settings.get(tool, {})):
            tables = {key: {**merged.get(key, {}), **layer[key]} for key in ("bind", "mask") if key in layer}
            if layer.keys() & _TRUST:  # Each of the two says how far a result is trusted, so it replaces the other.
                merged = {key: value for key, value in merged.items() if key not in _TRUST}
            merged |= {**layer, **tables}
        return merged

    def could_name(self, pattern: str) -> bool:
        """Whether a policy's name or glob could match a name with this server's prefix."""
        head, *rest = _GLOB.split(pattern)
        return head.startswith(self.prefix) or (bool(rest) and self.prefix.startswith(head))

    def clean(self, text: str) -> str:
        """Return a description or instructions without credentials, and without text that no reviewer could see."""
        return self.credentials.mask_data(replace_deceptive(text, lambda hidden: " " * any(map(str.isspace, hidden))))

    def quote(self, text: str, limit: int = 500) -> str:
        """A server's words, fit for a log or a terminal."""
        return printable(" ".join(self.credentials.mask_message(text)[: 4 * limit].split()), limit)


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
