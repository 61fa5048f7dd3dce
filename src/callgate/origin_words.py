"""How the command line and the console say where an argument's value came from."""

from callgate.gate.grounding import Origin

ORIGIN_WORDS: dict[str, str] = {
    Origin.SCHEMA: "among the tool's own values",
    Origin.USER: "typed by the user",
    Origin.TOOL: "from a trusted field",
    Origin.MODEL: "with no source found",
    Origin.UNTRUSTED: "from untrusted text",
}
"""Each origin in words that can follow a value or its name."""
EDITED = "changed by an approver"
