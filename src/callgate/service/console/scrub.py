"""Keeping secret arguments off a page, also where a message or a result repeats them."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from callgate.ledger.rows import CallRow
from callgate.tools.secrets import MASK, Secrets


def scrubber(calls: Iterable[CallRow]) -> Callable[[str], str]:
    """Hide exactly the values that the stored masks hide, so that this works without the tools."""
    pairs = [(json.loads(c.arguments), json.loads(c.masked)) for c in calls if c.arguments and c.masked]
    hidden = {"values": [value for arguments, masked in pairs for value in _masked_values(arguments, masked)]}
    return lambda text: Secrets(frozenset(hidden)).scrub(text, hidden)


def _masked_values(value: Any, masked: Any) -> Iterator[Any]:
    if masked == MASK:
        yield value
    elif isinstance(value, dict) and isinstance(masked, dict):
        for name in value.keys() & masked.keys():
            yield from _masked_values(value[name], masked[name])
    elif isinstance(value, list) and isinstance(masked, list):
        for item, masked_item in zip(value, masked, strict=False):
            yield from _masked_values(item, masked_item)
