"""Keeping secret arguments from a person who reads a conversation, also where a message or a result repeats them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from callgate.gate.views import Call, Run
from callgate.jsontext import dumps, loads
from callgate.ledger import Transaction, secret_arguments
from callgate.ledger.rows import CallRow, EventRow
from callgate.ledger.secret_arguments import Forms
from callgate.tools.scrubbing import MASK, Scrubber, masked_texts, scrubbed, texts_in
from callgate.tools.secret_names import kind_of

WITHHELD = "[Not shown: this conversation's secret arguments could not all be read and masked.]"
_REPEATED = "[repeats a secret]"
"""An auditor must be able to tell this from a secret argument, since a model can make any value repeat one."""
_NAMED_VALUE = re.compile(r"""(?<![\w-])([\w-]{1,80})["']?\s*[:=]\s*(?=("[^"]{1,999}|'[^']{1,999}|[^\s,&}]{1,999}))""")


def conversation_scrubber(tx: Transaction, tenant: str, conversation: str, mask: str = MASK) -> Callable[[str], str]:
    """Return a function that masks the secrets of every call of a conversation in a text.

    It masks the values that the stored masks hide, and so works without the tools. Where a conversation has too many
    to read, it gives `WITHHELD` in place of any text. Make one for each conversation on a page, not for each text.
    """
    if (calls := secret_arguments.in_conversation(tx, tenant, conversation)) is not None:
        with suppress(ValueError):  # A damaged row must not take down a page that lists other conversations too.
            return Scrubber((secret for call in calls for secret in _secrets_of(call)), mask)
    return withhold


def withhold(text: str) -> str:
    return text and WITHHELD


def scrubbed_events(tx: Transaction, events: list[EventRow]) -> list[EventRow]:
    """Copy events with their conversations' secrets masked. Where those are too many to read, an event stays whole."""
    scrubber_of = cache(partial(conversation_scrubber, tx, mask=_REPEATED))

    def masked(event: EventRow) -> EventRow:
        if (
            not (event.arguments or event.reason)
            or (scrub := scrubber_of(event.tenant, event.conversation)) is withhold
        ):
            return event
        copy = replace(event, reason=event.reason and scrub(event.reason))
        with suppress(ValueError, TypeError):  # An edited event may hold anything, and has to be shown all the same.
            values = json.loads(event.arguments or "null")
            if (shown := scrubbed(values, scrub)) != values:
                copy.arguments = dumps(shown)
        return copy

    return list(map(masked, events))


def scrubbed_run(run: Run, scrub: Callable[[str], str]) -> Run:
    """Copy a run with the secrets masked in all that a person reads of it."""
    calls = [scrubbed_call(call, scrub) for call in run.calls]
    return replace(run, text=scrub(run.text), reason=run.reason and scrub(run.reason), calls=calls)


def scrubbed_call(call: Call, scrub: Callable[[str], str]) -> Call:
    """Copy a call with the secrets masked in all that a person reads of it."""
    parts = ("masked_arguments", "summary", "facts", "reason", "result", "output", "reference")
    masked: dict[str, Any] = {name: scrubbed(getattr(call, name), scrub) for name in parts}
    if call.progress:
        masked["progress"] = replace(call.progress, message=scrubbed(call.progress.message, scrub))
    approvals = [replace(each, reason=each.reason and scrub(each.reason)) for each in call.approvals]
    changes = [
        replace(each, before=scrubbed(each.before, scrub), after=scrubbed(each.after, scrub)) for each in call.changes
    ]
    return replace(call, approvals=approvals, changes=changes, **masked)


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


def scrubber_for(calls: Iterable[CallRow]) -> Scrubber:
    """Return what masks these calls' secret arguments and personal numbers in a text. It needs none of their tools."""
    secrets = set[str]()
    for call in calls:
        if call.arguments and (shown := call.logged or call.masked):
            secrets |= set(texts_in(loads(call.arguments))) - set(texts_in(loads(shown)))
    return Scrubber(secrets)
