"""Finding the passages of untrusted text that a call's values came from, with the gate's own search."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, repeat
from typing import Any, NamedTuple

from callgate.gate.grounding import Finding, Origin, Text, Value, fragment, values_in
from callgate.gate.origins import sources_in
from callgate.jsontext import loads
from callgate.ledger import ConversationKey, Needs, Transaction, inbox_queries
from callgate.ledger.conversation import load
from callgate.ledger.rows import CallRow
from callgate.service.console.wording import pretty
from callgate.spelling import plain_spelling

_MAX_SOUGHT = 200
"""How many of one argument's values are looked for."""
_MAX_SHOWN = 3
_AROUND = 160
"""How many characters are shown on each side of a value."""


class Passage(NamedTuple):
    tool: str | None
    """The tool whose result holds it. None for a message with outside text."""
    before: str
    value: str
    """The value as the text spells it. It is empty where a mask hides it."""
    after: str


def passages_of(tx: Transaction, call: CallRow, scrub: Callable[[str], str]) -> dict[str, list[Passage]]:
    """Return the passages for each argument that has a value which was found only in untrusted text."""
    origins, shown = loads(call.origins or "{}"), loads(call.masked or call.arguments or "{}")
    names = [name for name, origin in origins.items() if origin == Origin.UNTRUSTED]
    sought = {name: _ungrounded_in(shown.get(name), loads(call.made_up or "[]")) for name in names}
    if not (fragments := {fragment(value) for values in sought.values() for value in values}):
        return {name: [] for name in names}

    state = load(tx, ConversationKey.of_row(call), Needs(fragments=fragments, looks_far_back=True), lock=False)
    then = inbox_queries.proposed_at(tx, call)  # What came later was no source, and must not explain a value away.
    state.said = [said for said in state.said if said.created_at <= then]
    state.results = [each for each in state.results if (each.started_at or 0) < then and each.id != call.id]
    sources, outside = sources_in(state), [said.text for said in state.said if said.untrusted]

    def passages(values: list[Value]) -> Iterator[Passage]:
        findings = (finding for finding in map(sources.find, values) if finding.origin == Origin.UNTRUSTED)
        return (_passage(finding, outside, scrub) for finding in findings)

    return {name: list(islice(passages(values), _MAX_SHOWN)) for name, values in sought.items()}


def _ungrounded_in(argument: Any, made_up: Sequence[Value]) -> list[Value]:
    """Return an argument's ungrounded values. A secret is not among them, since the argument is given masked."""
    own = set(values_in(argument))
    if not (found := [value for value in made_up if value in own]):
        # They are stored as the model wrote them, which validation may have tidied.
        text = plain_spelling("\0".join(map(str, own)))
        found = [value for value in made_up if plain_spelling(str(value)) in text]
    return found[:_MAX_SOUGHT]


def _passage(finding: Finding, outside: Sequence[str], scrub: Callable[[str], str]) -> Passage:
    value, result = finding.value, finding.result
    data = loads(result.shown) if result else outside
    holders = (str(piece) for piece in values_in(data) if Text([str(piece)]).holds(value, repeat(True, 1000)))
    text = next(holders, "")
    if result and len(text) <= len(str(value)):  # It is a whole field, so the fields around it say more.
        text = data if isinstance(data, str) else pretty(data)
    text = scrub(text)  # Before it is cut, or half a secret would show.
    start, end = _place(value, text)
    before = "…" * (start > _AROUND) + text[max(start - _AROUND, 0) : start]
    after = text[end : end + _AROUND] + "…" * (len(text) > end + _AROUND)
    return Passage(result.tool if result else None, before, text[start:end], after)


def _place(value: Value, text: str) -> tuple[int, int]:
    spellings = [str(value)] if isinstance(value, str) else [str(value), f"{value:,}"]
    spellings += filter(None, [re.sub(r"\D", "", str(value))])  # The model may have respelt a number.
    for pattern in (r"(?<![0-9A-Za-z]){}(?![0-9A-Za-z])", "{}"):
        for spelling in spellings:
            if found := re.search(pattern.format(re.escape(spelling)), text, re.IGNORECASE):
                return found.span()
    return 0, 0
