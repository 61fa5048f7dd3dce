"""A pin is a tool's definition as it was accepted. This says how a server's present definition differs from it."""

import difflib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from callgate.invisible import visible
from callgate.jsontext import digest
from callgate.tools.schema_meaning import in_one_order

Definition = dict[str, Any]
Pins = dict[str, dict[str, Definition]]
"""By server, then by the server's own name for the tool."""
PINNED = ("title", "description", "inputSchema", "outputSchema", "annotations")
INSTRUCTIONS = ""
"""A server's instructions are pinned beside its tools under this name, which no tool can have.

A server that has none gets an empty pin, so that instructions which it adds later count as a change.
"""


class ServerPins(NamedTuple):
    """The pins that are in force for one server."""

    tools: Mapping[str, Definition]
    is_reviewed: bool
    """Whether a person has accepted this very list, so that a new tool is held back too."""
    is_in_file: bool
    instructions: Definition | None

    def objection(self, name: str, present: Definition, *, annotations: bool) -> str | None:
        """Say why a tool is held back and how to accept it, or return None."""
        pinned = self.instructions if name == INSTRUCTIONS else self.tools.get(name)
        diff = difference(pinned, present, annotations=annotations)
        if not diff:
            return None
        if pinned is None and not self.is_reviewed:
            return "it could not be pinned: the ledger is unavailable, or its server's pins have reached their limit."
        what = "it has changed since it was pinned" if pinned is not None else "it is not pinned"
        where = "the MCP file" if self.is_in_file else "--ledger or --app"
        return f"{what}. To accept it, run `callgate pin` with {where}.\n{diff}"


def label_of(name: str) -> str:
    """Return what a person is shown for the name of a pin."""
    return "(instructions)" if name == INSTRUCTIONS else name


def differs(pinned: Definition, present: Definition, *, annotations: bool) -> bool:
    """Tell whether two definitions differ. Annotations count only where they are believed."""
    return digest(_compared(pinned, annotations)) != digest(_compared(present, annotations))


def difference(pinned: Definition | None, present: Definition, *, annotations: bool) -> str:
    """Return a diff to show a person, or nothing."""
    if pinned is not None and not differs(pinned, present, annotations=annotations):
        return ""
    old, new = (_lines(_compared(definition, annotations)) for definition in (pinned or {}, present))
    return "\n".join(difflib.unified_diff(old, new, "pinned", "now", n=2, lineterm=""))


def _compared(definition: Definition, annotations: bool) -> Definition:
    """Return what counts of a definition. A server that builds `required` from a set lists it in any order."""
    kept = {key: value for key, value in definition.items() if annotations or key != "annotations"}
    return kept | {key: in_one_order(kept[key]) for key in kept.keys() & {"inputSchema", "outputSchema"}}


def _lines(definition: Definition) -> list[str]:
    lines = []
    for key, value in sorted(definition.items()):
        if isinstance(value, str):
            # With the backslashes doubled, text that only looks like an escape differs from a real one.
            text = value.replace("\\", "\\\\")
        else:
            text = json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)
        lines += [f"{key}:", *(f"  {line}" for line in visible(text, keep="\n").split("\n"))]
    return lines
