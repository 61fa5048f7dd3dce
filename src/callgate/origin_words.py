"""How the command line and the console say where an argument's value came from."""

from collections.abc import Mapping

from callgate.gate.grounding import Origin
from callgate.jsontext import loads

ORIGIN_WORDS: dict[str, str] = {
    Origin.SCHEMA: "among the tool's own values",
    Origin.USER: "typed by the user",
    Origin.TOOL: "from a trusted field",
    Origin.MODEL: "with no source found",
    Origin.UNTRUSTED: "from untrusted text",
}
"""Each origin in words that can follow a value or its name."""


def origins_after_edits(origins: Mapping[str, str], edits: str | None) -> dict[str, str]:
    """Say that an approver changed an argument in place of its origin, unless that is untrusted text."""
    edited = loads(edits or "{}")
    return {
        name: "changed by an approver" if name in edited and origin != Origin.UNTRUSTED else origin
        for name, origin in origins.items()
    }
