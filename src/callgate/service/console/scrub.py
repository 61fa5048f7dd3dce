"""Keeping secret arguments off a page, also where a message or a result repeats them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from callgate.ledger import Transaction, secret_arguments
from callgate.ledger.rows import CallRow
from callgate.ledger.secret_arguments import Forms
from callgate.tools.scrubbing import MASK, Scrubber, texts_in
from callgate.tools.secret_names import kind_of

WITHHELD = "[Not shown: this conversation holds too many secret arguments to mask them all.]"
_NAMED_VALUE = re.compile(r"""(?<![\w-])([\w-]{1,80})["']?\s*[:=]\s*(?=("[^"]{1,999}|'[^']{1,999}|[^\s,&}]{1,999}))""")


def conversation_scrubber(tx: Transaction, tenant: str, conversation: str) -> Callable[[str], str]:
    """Return a function that masks the secrets of every call of a conversation in a text.

    It masks the values that the stored masks hide, and so works without the tools. Where a conversation has too many
    to read, it gives `WITHHELD` in place of any text. Make one for each conversation on a page, not for each text.
    """
    calls = secret_arguments.in_conversation(tx, tenant, conversation)
    if calls is None:
        return lambda text: text and WITHHELD
    return Scrubber(secret for call in calls for secret in _secrets_of(call))


def scrubber(calls: Iterable[CallRow]) -> Callable[[str], str]:
    return Scrubber(secret for c in calls for secret in _secrets_of(Forms(None, c.arguments, c.masked)))


def _secrets_of(call: Forms) -> Iterator[str]:
    given = json.loads(call.given or "null")
    if call.arguments and call.masked:
        masked = json.loads(call.masked)
        yield from _masked_values(json.loads(call.arguments), masked)
        with suppress(ValueError, RecursionError):  # A validator may have changed the value that the user typed.
            yield from _masked_values(json.loads(given) if isinstance(given, str) else given, masked)
    elif given is not None and not call.arguments:  # They did not parse, so only their names tell what is secret.
        for name, value in _NAMED_VALUE.findall(given if isinstance(given, str) else call.given or ""):
            if kind_of(name) == "secret":
                yield value.lstrip("\"'")


def _masked_values(value: Any, masked: Any) -> Iterator[str]:
    if masked == MASK:
        yield from texts_in(value)
    elif isinstance(value, dict) and isinstance(masked, dict):
        for name in value.keys() & masked.keys():
            yield from _masked_values(value[name], masked[name])
    elif isinstance(value, list) and isinstance(masked, list):
        for item, masked_item in zip(value, masked, strict=False):
            yield from _masked_values(item, masked_item)
