"""Reading the two JSON files: the list of servers and its lock."""

import json
import re
from pathlib import Path
from typing import Any

from callgate.characters import describe_lookalike
from callgate.errors import ConfigError
from callgate.textfile import read_text

# A string or a comment that is never closed matches too, and is kept for the parser to refuse. If it did not match,
# the rest of the text would be searched again from each later opening.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*|/\*.*?\*/)|/\*.*", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + r"|(,)(?=\s*[\]}])", re.DOTALL)


def read_json(path: Path, what: str, max_bytes: int) -> Any:
    """Read a JSON file. Comments and trailing commas pass, since the editors that keep such files allow them."""
    text = read_text(path, what, max_bytes=max_bytes)
    for extra in (_COMMENT, _LAST_COMMA):
        text = extra.sub(lambda found: re.sub(".", " ", found[1]) if found[1] else found[0], text)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        cause = _cause(text[error.pos :]) if isinstance(error, json.JSONDecodeError) else ""
        raise ConfigError(f"The {what} {path} is not valid JSON: {error}.{cause}") from None


def _cause(rest: str) -> str:
    """Name what the parser stopped at, where that is a usual mistake. `rest` is the text from there on."""
    if not rest:
        return " The file is empty, or is cut short."
    if rest.startswith("```"):
        return " Remove the Markdown fence (```) around it."
    return " A comment is never closed with */." if rest.startswith("/*") else describe_lookalike(rest[0])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} stands twice in one object")
        found[key] = value
    return found
