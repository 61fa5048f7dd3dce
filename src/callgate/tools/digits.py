"""Refuse a number whose digits would be lost on the way to a parameter that needs them all.

A JSON number with a point or an exponent is read as a float, which is sure to hold 15 digits. That is what a `float`
asks for. An integer or a `Decimal` would get another number than was sent.
"""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from callgate.jsontext import is_rounded
from callgate.tools import refusals, schema_walk
from callgate.tools.arguments import MAY_BE_LONG, Path, format_path, read_number
from callgate.tools.schema_walk import Json

_SURE_DIGITS = 15
_AS_INTEGER = "must be an integer, written in full with no decimal point or exponent"
_AS_STRING = "has more digits than a JSON number keeps. Send it as a string, in quotes"


class _Number(str):
    """A number with a point or an exponent, as it was written."""


def check_digits(text: str, schema: Json, *, was_parsed: bool, has_decimals: bool) -> None:
    """Raise `Invalid` if valid arguments have a number that may not arrive as it was sent.

    `was_parsed` says that `text` was written from floats, so that any rounding has happened already. With
    `has_decimals`, a value that may be a number or a string is taken for a `Decimal`.
    """
    if not MAY_BE_LONG.search(text):
        return

    def faults(value: Any, branches: list[Json], path: Path) -> Iterator[str]:
        if isinstance(value, dict):
            for name, item in value.items():
                yield from faults(item, schema_walk.inner_branches(branches, name, schema), [*path, name])
        elif isinstance(value, list):
            inner = schema_walk.inner_branches(branches, None, schema)
            for index, item in enumerate(value):
                yield from faults(item, _at_index(branches, index, schema) or inner, [*path, index])
        elif isinstance(value, _Number) and MAY_BE_LONG.search(value):
            if rule := _broken_rule(value, schema_walk.types(branches, schema), was_parsed, has_decimals):
                yield f"{format_path(path)}: {rule}"

    root = list(schema_walk.branches(schema, schema))
    if (error := refusals.refuse(faults(json.loads(text, parse_float=_Number), root, []))).args[0]:
        raise error


def _at_index(branches: list[Json], index: int, root: Json) -> list[Json]:
    """Return the schemas of one member of a tuple."""
    members = [each["prefixItems"][index] for each in branches if index < len(each.get("prefixItems", ()))]
    return list(schema_walk.branches(members, root))


def _broken_rule(text: str, types: set[str], was_parsed: bool, has_decimals: bool) -> str | None:
    number = float(text)
    is_whole = Decimal(text) == Decimal(text).to_integral_value() if number else not is_rounded(text)
    if "number" not in types:
        is_exact = abs(number) < 2**53 or (not was_parsed and isinstance(read_number(text), int))
        return _AS_INTEGER if "integer" in types and not (is_whole and is_exact) else None
    if not (has_decimals and "string" in types):
        return None
    if was_parsed:
        is_long = len(Decimal(text).normalize().as_tuple().digits) > _SURE_DIGITS
        return _AS_STRING if is_long or abs(number) >= 2**53 else None
    return _AS_STRING if is_rounded(text) and not is_whole else None
