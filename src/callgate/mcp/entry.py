"""One server as its configuration describes it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from callgate.tools.arguments import printable
from callgate.tools.secrets import MASK

_GLOB = re.compile(r"[*?\[]")
_SHORTEST_SECRET = 6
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
class Entry:
    name: str
    address: Command | Endpoint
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
    secrets: frozenset[str] = field(repr=False)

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

    def scrub(self, text: str) -> str:
        for secret in sorted(self.secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, MASK)
        return text

    def quote(self, text: str, limit: int = 500) -> str:
        """A server's words, fit for a log or a terminal."""
        return printable(" ".join(self.scrub(text)[: 4 * limit].split()), limit)


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
