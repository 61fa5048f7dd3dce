"""Fill in `${NAME}` and `${NAME:-default}` in a setting. A default may hold braces and other variables."""

import re
from collections.abc import Callable

from callgate.errors import ConfigError

LookUp = Callable[[str, Callable[[], str] | None], str]
"""Takes a name and, if there is a default, a function that returns it. It returns the text to put in their place."""
_BRACE = re.compile(r"\$?\{|\}")
_WITH_DEFAULT = re.compile(r"\$\{\w+:-")
_MAX_DEPTH = 10


def fill_in(text: str, look_up: LookUp) -> str:
    """Replace each variable in `text`. A default is filled in only if it is used, and a variable's value never is."""
    ends = _closing_braces(text) if "${" in text else {}

    def between(start: int, end: int, depth: int) -> str:
        if depth > _MAX_DEPTH:
            raise ConfigError(f"defaults may stand inside each other only {_MAX_DEPTH} deep.")
        parts, done = [], start
        while (at := text.find("${", start, end)) >= 0:
            start = at + 2
            if at in ends:
                parts += [text[done:at], variable(start, ends[at], depth)]
                start = done = ends[at] + 1
        return "".join([*parts, text[done:end]])

    def variable(start: int, end: int, depth: int) -> str:
        if (middle := text.find(":-", start, end)) < 0:
            return look_up(text[start:end], None)
        return look_up(text[start:middle], lambda: between(middle + 2, end, depth + 1))

    return between(0, len(text), 0)


def _closing_braces(text: str) -> dict[int, int]:
    """Return the place of each brace that is closed, with the place where it is."""
    ends, still_open = {}, []
    for brace in _BRACE.finditer(text):
        if brace[0] != "}":
            still_open.append(brace.start())
        elif still_open:
            ends[still_open.pop()] = brace.start()
    last = text.rfind("}")
    if any(at < last and _WITH_DEFAULT.match(text, at) for at in still_open):
        raise ConfigError("a ${NAME:-default} lacks its closing brace. Add it.")
    return ends
