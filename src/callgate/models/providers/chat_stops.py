"""Read why a Chat Completions reply stopped. Compatible servers and gateways have words of their own for it."""

import re

from callgate.models.payload import as_label, as_object
from callgate.models.wire import Item, Stop

_WHOLE = {"stop", "tool_calls", "eos", "eos_token", "stop_sequence", "end_turn", "tool_use"}
_FAULTS: dict[Stop, str] = {
    "discard": r"malformed|unexpected_tool_call",
    "refused": r"content_filter|safety|refusal|recitation|prohibited|blocklist|spii|guardrail|sensitive",
    "overflow": r"context_window",
    "cut": r"length|max_|limit|incomplete|truncat|error|fail|abort|cancel|time_?out|pause|insufficient|^other$",
}


def is_whole(reason: str) -> bool:
    return reason.lower() in _WHOLE


def reason_of(choice: Item) -> str:
    """Return a choice's stop reason. A gateway may call a cut-off reply whole, and give the true reason beside that."""
    given = as_label(choice.get("finish_reason"))
    fields = as_object(choice.get("provider_specific_fields")) | choice
    native = as_label(fields.get("native_finish_reason"))
    return native if _fault(native) and (_fault(given) is None or given == "error") else given


def stop_for(reason: str) -> Stop | None:
    """Return what a stop reason says is wrong with its reply, or None if the reply is whole."""
    return None if is_whole(reason) else _fault(reason) or "cut"


def _fault(reason: str) -> Stop | None:
    if not reason or is_whole(reason):
        return None
    return next((stop for stop, pattern in _FAULTS.items() if re.search(pattern, reason.lower())), None)
