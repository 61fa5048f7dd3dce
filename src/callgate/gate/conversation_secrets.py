"""Keeping secret arguments from a person who reads a conversation, also where a message or a result repeats them."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from callgate.gate.views import Call, Run
from callgate.ledger import Transaction, secret_arguments
from callgate.ledger.secret_arguments import Forms
from callgate.tools.scrubbing import Scrubber, masked_texts
from callgate.tools.secret_names import kind_of

WITHHELD = "[Not shown: this conversation's secret arguments could not all be read and masked.]"
_LONG_NUMBER = 10**11
"""A shorter number may be an amount that equals a PIN by chance, and an amount must stay readable."""
_NAMED_VALUE = re.compile(r"""(?<![\w-])([\w-]{1,80})["']?\s*[:=]\s*(?=("[^"]{1,999}|'[^']{1,999}|[^\s,&}]{1,999}))""")


def conversation_scrubber(tx: Transaction, tenant: str, conversation: str) -> Callable[[str], str]:
    """Return a function that masks the secrets of every call of a conversation in a text.

    It masks the values that the stored masks hide, and so works without the tools. Where a conversation has too many
    to read, it gives `WITHHELD` in place of any text. Make one for each conversation on a page, not for each text.
    """
    if (calls := secret_arguments.in_conversation(tx, tenant, conversation)) is not None:
        with suppress(ValueError):  # A damaged row must not take down a page that lists other conversations too.
            return Scrubber(secret for call in calls for secret in _secrets_of(call))
    return lambda text: text and WITHHELD


def scrubbed_run(run: Run, scrub: Callable[[str], str]) -> Run:
    """Copy a run with the secrets masked in all that a person reads of it."""
    calls = [scrubbed_call(call, scrub) for call in run.calls]
    return replace(run, text=scrub(run.text), reason=run.reason and scrub(run.reason), calls=calls)


def scrubbed_call(call: Call, scrub: Callable[[str], str]) -> Call:
    """Copy a call with the secrets masked in all that a person reads of it."""
    parts = ("masked_arguments", "summary", "facts", "reason", "result", "output")
    masked: dict[str, Any] = {name: _scrubbed(getattr(call, name), scrub) for name in parts}
    approvals = [replace(each, reason=each.reason and scrub(each.reason)) for each in call.approvals]
    return replace(call, approvals=approvals, **masked)


def _scrubbed(value: Any, scrub: Callable[[str], str]) -> Any:
    """Copy a JSON value with each string masked, and each number that is as long as a card's."""
    if isinstance(value, dict):
        return {name: _scrubbed(item, scrub) for name, item in value.items()}
    if isinstance(value, list):
        return [_scrubbed(item, scrub) for item in value]
    if isinstance(value, int) and value >= _LONG_NUMBER and (masked := scrub(str(value))) != str(value):
        return masked
    return scrub(value) if isinstance(value, str) else value


def _secrets_of(call: Forms) -> Iterator[str]:
    given = json.loads(call.given or "null")
    if call.arguments and call.masked:
        masked = json.loads(call.masked)
        yield from masked_texts(json.loads(call.arguments), masked)
        with suppress(ValueError, RecursionError):  # A validator may have changed the value that the user typed.
            yield from masked_texts(json.loads(given) if isinstance(given, str) else given, masked)
    elif given is not None and not call.arguments:  # They did not parse, so only their names tell what is secret.
        for name, value in _NAMED_VALUE.findall(given if isinstance(given, str) else call.given or ""):
            if kind_of(name) == "secret":
                yield value.lstrip("\"'")
