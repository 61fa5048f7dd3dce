"""A tool's `summary`: a template that says in one line what a call will do."""

import re
from collections.abc import Collection, Mapping, Sequence
from string import Formatter
from typing import Any

from callgate.errors import ConfigError, did_you_mean
from callgate.jsontext import dumps, storable
from callgate.tools.secrets import MASK

Path = tuple[str, ...]
ABSENT = "(none)"
_ROOTS = ("args", "facts", "user")
_FIELD = re.compile(r"\w+(\.[\w-]+)+")
_MAX_TEMPLATE = 1000
_MAX_VALUE = 200
_EXAMPLE = 'as in "Refund {args.cents} cents to {facts.card}"'


class Summary:
    """Text with dotted look-ups in braces. A look-up reads JSON values alone, so it can reach no attribute or code."""

    def __init__(self, template: Any, arguments: Collection[str]) -> None:
        if not isinstance(template, str) or not template.strip() or len(template) > _MAX_TEMPLATE:
            raise ConfigError(f"summary must be a text of at most {_MAX_TEMPLATE:,} characters, {_EXAMPLE}")
        try:
            parts = list(Formatter().parse(template))
        except ValueError as error:
            raise ConfigError(f"summary can't be read ({error}). Double a brace that is to stand as it is") from None
        self._parts: list[tuple[str, Path]] = []
        for text, field, form, conversion in parts:
            if field is not None and (form or conversion or not _FIELD.fullmatch(field)):
                raise ConfigError(f"summary takes only dotted look-ups with no format, {_EXAMPLE}. Change {{{field}}}")
            self._parts.append((text, _checked(field, arguments) if field else ()))
        self.fact_paths = [path[1:] for _, path in self._parts if path[:1] == ("facts",)]
        self.user_paths = [path[1:] for _, path in self._parts if path[:1] == ("user",)]

    def render(self, values: Mapping[str, Any]) -> str:
        """Fill in the template from the masked `args`, `facts` and `user`."""
        return storable("".join(text + (_as_text(look_up(values, path)) if path else "") for text, path in self._parts))


def look_up(value: Any, path: Sequence[str]) -> Any:
    """Return the part of a JSON value at a path, or None. Each part of a masked value is masked too."""
    for name in path:
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        elif value != MASK:
            value = value.get(name) if isinstance(value, Mapping) else None
    return value


def _checked(field: str, arguments: Collection[str]) -> Path:
    root, name, *_ = path = tuple(field.split("."))
    if root not in _ROOTS:
        raise ConfigError(f"summary can look up args, facts and user, not {root!r}.{did_you_mean(root, _ROOTS)}")
    if root == "args" and arguments and name not in arguments:
        raise ConfigError(f"summary names no argument {name!r}.{did_you_mean(name, arguments)}")
    return path


def _as_text(value: Any) -> str:
    """Keep a value short and on its line, so that it can't pass for the rest of the summary."""
    text = ABSENT if value is None else " ".join((value if isinstance(value, str) else dumps(value)).split())
    return text if len(text) <= _MAX_VALUE else f"{text[:_MAX_VALUE]}…"
