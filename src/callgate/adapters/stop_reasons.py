"""Reading why a reply ended, from the metadata in which frameworks pass on each provider's own words."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

_REASON_KEY = re.compile(r"(native|normalized)?(finish|stop|done|completion)(reason|state)|status")
_NESTED_KEYS = ("details", "generation_info", "llm_output", "generation_metadata")
# Adding up a stream's chunks joins a reason that came twice: "tool_callstool_calls".
_ENDED_WELL = re.compile(
    r"(stop(ped|sequence)?|(tool|function)(calls?|use)|end(turn|oftext)?|eos(token)?|completed?|finish(ed)?"
    r"|normal|succe(ss|eded)|ok)+"
)
_ENDED_BADLY = re.compile(
    r"length|max|limit|exceed|truncat|incomplete|inprogress|cancel|abort|interrupt|timeout|error|fail|malformed"
    r"|unexpected|toomany|filter|safety|refus|guardrail|block|prohibit|recitation|spii|toxic|sensitive|armor"
)


def is_whole(metadata: Mapping[str, Any]) -> bool | None:
    """Tell whether a reply ended as the model meant it to. Return None if the metadata doesn't say.

    One reason must be known to be good. A second may be unknown, since vLLM gives the stop string as one.
    """
    reasons = list(_reasons(metadata))
    if _is_flagged(metadata) or any(map(_ENDED_BADLY.search, reasons)):
        return False
    return any(map(_ENDED_WELL.fullmatch, reasons)) if reasons else None


def is_json(text: str) -> bool:
    """Tell whether the text of a call's arguments has arrived to its end."""
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _reasons(metadata: Mapping[str, Any]) -> Iterator[str]:
    for key, value in metadata.items():
        if key in _NESTED_KEYS and isinstance(value, Mapping):
            yield from _reasons(value)
        elif _REASON_KEY.fullmatch(name := _letters(key)):
            value = getattr(value, "name", value)  # Google's SDKs give an enum, or its number.
            if isinstance(value, int) and value and name == "finishreason":
                yield "stop" if value == 1 else "error"
            elif isinstance(value, str) and (
                word := re.sub("finishreason|reason|unspecified|^n(one|ull)$", "", _letters(value))
            ):
                yield word


def _is_flagged(metadata: Mapping[str, Any]) -> bool:
    """Look for the signs that Ollama, Vertex AI, the Responses API and Bedrock give beside a reason."""
    return bool(
        metadata.get("done") is False
        or metadata.get("is_blocked")
        or metadata.get("refusal")
        or metadata.get("incomplete_details")
        or metadata.get("amazon-bedrock-guardrailAction") == "INTERVENED"
    )


def _letters(text: object) -> str:
    return re.sub("[^a-z]", "", str(text).lower())
