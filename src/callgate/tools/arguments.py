"""Parse a model's arguments as strict JSON, before they are checked against a schema."""

import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import jiter

from callgate.argument_limits import MAX_BYTES, MAX_DEPTH, TOO_DEEP, TOO_LARGE, Refused, bounded
from callgate.jsontext import dumps, is_rounded

_FORBIDDEN_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")
MAY_BE_LONG = re.compile(r"[0-9.]{17}|[0-9][eE][-+]?0*[1-9][0-9]|[0-9.]{7}[eE]")
"""Finds each JSON number that a float may not hold, and some other text."""
_TYPE_NAMES = {type(None): "null", list: "an array", str: "a string", bool: "a boolean"}

Path = Sequence[str | int]


class Invalid(Exception):
    """The arguments are refused. The message is for the model, and holds no secret."""


class Parsed(dict[str, Any]):
    """Arguments that keep the text that they were read from, since a float may have dropped some of its digits."""

    text: str


def format_path(path: Path) -> str:
    """Format a path into the arguments, such as `items[0].name`."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{printable(part, 60)}" for part in path)
    return "".join(parts).removeprefix(".") or "the arguments"


def printable(text: str, limit: int) -> str:
    """Shorten and escape a model's text, so that a message can quote it on one line."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
    return shown + "…" * (len(text) > limit)


def parse(arguments: Any) -> dict[str, Any]:
    """Read arguments from JSON text or a dict into a new dict, with 36.0 as 36. Raise `Invalid` for bad ones."""
    if isinstance(arguments := bounded(arguments), Refused):
        raise Invalid(str(arguments))
    is_text = isinstance(arguments, str | bytes)
    value = _parse_text(arguments) if is_text else arguments
    if not isinstance(value, dict):
        raise Invalid(f"the arguments must be a JSON object; got {_TYPE_NAMES.get(type(value), 'another value')}")
    normalised: dict[str, Any] = _normalise(value, [])
    if not is_text and len(dumps(normalised).encode()) > MAX_BYTES:
        raise Invalid(TOO_LARGE)
    if is_text and MAY_BE_LONG.search(text := arguments if isinstance(arguments, str) else arguments.decode()):
        normalised = Parsed(normalised)
        normalised.text = text
    return normalised


def int_if_whole(number: float) -> int | float:
    """Convert a float such as 36.0 to an int, if it fits the 64-bit integers of policy conditions."""
    return int(number) if number.is_integer() and abs(number) < 2**63 else number


def _parse_text(text: str | bytes) -> Any:
    if len(text) > MAX_BYTES:
        raise Invalid(TOO_LARGE)
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    if len(data) > MAX_BYTES:
        raise Invalid(TOO_LARGE)
    if not data.strip():
        return {}
    try:
        return jiter.from_json(
            data, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys", float_mode="lossless-float"
        )
    except ValueError as error:
        fault = printable(str(error), 160)
    if "recursion limit" in fault:
        raise Invalid(TOO_DEEP)
    raise Invalid(f"the arguments are not valid JSON: {fault}")


def read_number(text: str) -> int | float:
    """Read a number that has a point or an exponent. A whole one keeps all its digits, as an int if it must."""
    number = float(text)
    if not 2**53 <= abs(number) <= sys.float_info.max or (exact := Decimal(text)) != exact.to_integral_value():
        return number
    return int(exact) if is_rounded(text) or (abs(number) < 2**63 and exact == int(number)) else number


def _normalise(value: Any, path: list[str | int]) -> Any:
    """Copy a JSON value with its numbers normalised. Raise `Invalid` for anything that strict JSON forbids."""
    if isinstance(value, str):
        if found := _FORBIDDEN_CHARACTER.search(value):
            what = "a lone surrogate" if found[0] >= "\ud800" else "a control character"
            raise Invalid(f"{format_path(path)}: holds {what} (U+{ord(found[0]):04X}), which is not allowed")
        return value
    if isinstance(value, jiter.LosslessFloat):
        value = read_number(bytes(value).decode())
    if isinstance(value, (int, float)):
        # An integer of 400 digits would reach a `float` parameter as infinity.
        if not abs(value) <= sys.float_info.max:
            raise Invalid(f"{format_path(path)}: must be a finite number, within 1.7e308 of 0")
        # A larger float stands for many integers, and it is not known which of them was meant.
        return int_if_whole(value) if isinstance(value, float) and abs(value) < 2**53 else value
    if value is None:
        return None
    if not isinstance(value, dict | list | tuple):
        raise Invalid(f"{format_path(path)}: a {type(value).__name__} is not a JSON value")
    if len(path) >= MAX_DEPTH:
        raise Invalid(TOO_DEEP)
    if not isinstance(value, dict):
        return [_normalise(item, [*path, index]) for index, item in enumerate(value)]
    if not all(isinstance(key, str) for key in value):
        raise Invalid(f"{format_path(path)}: has a key that is not a string")
    return {_normalise(key, path): _normalise(item, [*path, key]) for key, item in value.items()}
