"""Keeping secret arguments off a page, also where a message or a result repeats them."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from callgate.ledger.rows import CallRow
from callgate.tools.secrets import MASK, Secrets


def scrubber(calls: Iterable[CallRow]) -> Callable[[str], str]:
    """What is secret is read off the stored masks, so this works without the tools."""
    pairs = [(json.loads(c.arguments), json.loads(c.masked)) for c in calls if c.arguments and c.masked]
    secrets = Secrets(frozenset(name for _, masked in pairs for name in _masked_names(masked)))
    arguments = [values for values, _ in pairs]
    return lambda text: secrets.scrub(text, arguments)


def _masked_names(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (name for name, item in value.items() if item == MASK)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _masked_names(item)
