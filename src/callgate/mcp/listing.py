"""What one server lists, sorted into the tools that are offered and those that are held back. No I/O."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jiter

from callgate.errors import ConfigError, did_you_mean
from callgate.mcp.content import map_strings
from callgate.mcp.entry import Entry, matches
from callgate.mcp.link import Listed
from callgate.mcp.pins import INSTRUCTIONS, PINNED, Definition, ServerPins, label_of
from callgate.mcp.remote import Host, RemoteTool, argument_names
from callgate.tools.schema import Schema, compile_schema
from callgate.user import check_name

MAX_DEFINITION, _MAX_DEPTH = 200_000, 64
_MOST_NAMED = 30


@dataclass(slots=True)
class Listing:
    """Everything is by the server's own name for a tool."""

    names: list[str] = field(default_factory=list)
    """All that it lists, also outside the allow-list."""
    sound: dict[str, Definition] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)
    instructions: Definition | None = None
    """None if they are broken, and empty if it has none."""

    @property
    def to_pin(self) -> dict[str, Definition]:
        return self.sound if self.instructions is None else {**self.sound, INSTRUCTIONS: self.instructions}


@dataclass(slots=True)
class Offer:
    tools: dict[str, RemoteTool] = field(default_factory=dict)
    held: dict[str, str] = field(default_factory=dict)
    mistakes: list[str] = field(default_factory=list)
    """Where the entry's settings don't fit what the server lists."""
    instructions: str | None = None


def read_listing(entry: Entry, listed: Listed) -> Listing:
    listing = Listing()
    if len(listed.instructions or "") > MAX_DEFINITION:
        listing.broken[label_of(INSTRUCTIONS)] = f"it is over {MAX_DEFINITION:,} characters"
    else:
        text = entry.clean(listed.instructions or "").strip()
        listing.instructions = {"instructions": text} if text else {}
    for raw in listed.tools:
        given = raw.get("name") if isinstance(raw, dict) else None
        name = given if isinstance(given, str) else "(no name)"
        listing.names.append(name)
        if not entry.admits(name):
            continue
        try:
            check_name("its name", given)
            check_name("its name with the prefix", entry.prefix + name)
            definition = _definition(raw)
            if entry.credentials.has_any:  # It goes to a model, and into a lock file that people commit.
                definition = map_strings(definition, entry.credentials.mask_data)
            if name in listing.broken or listing.sound.setdefault(name, definition) != definition:
                raise ConfigError("it is listed twice, in two ways")
        except Exception as error:  # Whatever a schema makes the compiler raise costs only this tool.
            listing.sound.pop(name, None)
            listing.broken[name] = entry.quote(getattr(error, "message", None) or str(error), 300)
    return listing


def make_offer(host: Host, listing: Listing, pins: ServerPins) -> Offer:
    entry, offer = host.entry, Offer(held=dict(listing.broken))
    for name, definition in listing.sound.items():
        if entry.pin and (objection := pins.objection(name, definition, annotations=entry.trust_annotations)):
            offer.held[name] = objection
            continue
        try:
            offer.tools[name] = RemoteTool(host, name, definition)
        except ConfigError as error:
            offer.held[name] = entry.quote(str(error))
            offer.mistakes.append(offer.held[name])
    accepted = pins.instructions if entry.pin else listing.instructions
    present = listing.instructions
    if entry.pin and present is not None and (objection := pins.objection(INSTRUCTIONS, present, annotations=False)):
        offer.held[label_of(INSTRUCTIONS)] = objection
    if accepted and offer.tools:
        offer.instructions = _introduced(entry, accepted["instructions"], offer.tools.values())
    return offer


def misnamed(entry: Entry, listing: Listing, gone: Mapping[str, Definition]) -> str | None:
    """Describe a name or a glob in the entry that matches nothing, if any. The tools in `gone` count too."""
    return _misnamed_tool(entry, [*listing.names, *gone]) or _misnamed_argument(entry, {**gone, **listing.sound})


def _introduced(entry: Entry, instructions: str, tools: Iterable[RemoteTool]) -> str:
    """Say whose instructions these are. They use the server's own names for its tools, which lack the prefix."""
    names = sorted(tool.name for tool in tools)
    listed = ", ".join(names[:_MOST_NAMED]) + (" and others" if len(names) > _MOST_NAMED else "")
    which = f"whose names begin with {entry.prefix}" if entry.prefix else listed
    return f"The MCP server {entry.name!r} gives these instructions for its own tools ({which}):\n{instructions}"


def _misnamed_argument(entry: Entry, tools: Mapping[str, Definition]) -> str | None:
    for pattern, options in [("*", entry.defaults), *entry.settings.items()]:
        if mask := options.get("mask"):
            known = {name for tool in tools if matches(tool, pattern) for name in argument_names(tools[tool])}
            for name in sorted(mask.keys() - known) if known else ():
                return f"mask names no argument {name!r}.{did_you_mean(name, known)}"
    return None


def _misnamed_tool(entry: Entry, names: Sequence[str]) -> str | None:
    allow = _unmatched(entry.allow or (), names)
    if len(allow) < len(entry.allow or ()):
        # An allow-list may name a tool that the server adds later. That admits too little, and never too much.
        left_out = [name for name in names if not entry.admits(name)]
        allow = [pattern for pattern in allow if did_you_mean(pattern, left_out)]
    unmatched = {
        "exclude": _unmatched(entry.exclude, names),
        "tools": _unmatched(entry.settings, names),
        "allow": allow,
    }
    for key, patterns in unmatched.items():
        for pattern in patterns:
            advice = "Write the server's own name for the tool, without the prefix, or remove it."
            return f"under {key!r}, no tool matches {pattern!r}.{did_you_mean(pattern, names)} {advice}"
    return None


def _unmatched(patterns: Iterable[str], names: Sequence[str]) -> list[str]:
    return [pattern for pattern in patterns if pattern != "*" and not any(matches(name, pattern) for name in names)]


def _definition(raw: dict[str, Any]) -> Definition:
    definition = {key: raw[key] for key in PINNED if raw.get(key) is not None}
    text = json.dumps(definition)
    if len(text) > MAX_DEFINITION or _is_deeper(definition, _MAX_DEPTH):
        raise ConfigError(f"its definition is over {MAX_DEFINITION:,} bytes or {_MAX_DEPTH} levels")
    jiter.from_json(text.encode(), allow_inf_nan=False)  # A lone surrogate would break every request to a model.
    if not all(isinstance(definition.get(key, ""), str) for key in ("title", "description")):
        raise ConfigError("its title and description must be text")
    Schema(definition.get("inputSchema"))
    if "outputSchema" in definition:
        compile_schema(definition["outputSchema"])
    return definition


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)
