"""The TOML files that users write."""

import os
import re
from typing import Any

from callgate.characters import CURLY_QUOTES, describe_lookalike
from callgate.errors import ConfigError
from callgate.textfile import MAX_BYTES, read_text

_MAX_KEY_PARTS = 32
_LONG_KEY = rf"""(?:\.[ \t]*+(?:[A-Za-z0-9_-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MAX_KEY_PARTS}}}"""


def read_toml(path: str | os.PathLike[str], what: str, *, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    """Return a file's top-level table. Errors call the file `what`."""
    import tomllib

    text = read_text(path, what, max_bytes=max_bytes)
    # The parser's time and memory grow with the square of a key's length.
    if found := re.search(_LONG_KEY, text):
        line = text.count("\n", 0, found.start()) + 1
        raise ConfigError(f"The {what} {path} has a dotted name of more than {_MAX_KEY_PARTS} parts, in line {line}.")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"The {what} {path} is not valid TOML: its lists or tables are nested too deeply.") from None
    except ValueError as error:
        fault = str(error)
    shown = fault if len(fault) <= 200 else f"{fault[:100]}…{fault[-100:]}"
    raise ConfigError(f"The {what} {path} is not valid TOML: {shown}.{_likely_cause(text, fault)}")


def _likely_cause(text: str, fault: str) -> str:
    """Name the character where the parser stopped, or else a curly quote that failed to close a string."""
    at_fault, before = "", text
    if place := re.search(r"\(at line (\d+), column (\d+)\)$", fault):
        line, column = text.split("\n")[int(place[1]) - 1], int(place[2]) - 1
        if line.startswith("```"):
            return " Delete the lines with ```, which are Markdown."
        at_fault, before = line[column : column + 1], line[:column]
    return describe_lookalike(at_fault + "".join(c for c in reversed(before) if c in CURLY_QUOTES))
