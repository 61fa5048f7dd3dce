"""A call's card: all that a person needs in order to say whether it should be allowed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from callgate.gate.grounding import Origin
from callgate.gate.states import Door
from callgate.gate.views import call_view, message_view
from callgate.jsontext import loads
from callgate.ledger import inbox_queries, queries, reports
from callgate.ledger.integrity import Checker, differences
from callgate.ledger.rows import CallRow, RunRow, SaidRow
from callgate.origin_words import origins_after_edits
from callgate.service.console import wording
from callgate.service.console.passages import Passage, passages_of
from callgate.service.console.standing import Reader, Standing

_SOURCES = 5


class Message(NamedTuple):
    """What the user wrote. Its text is not yet masked where `messages_behind` gives it."""

    text: str
    time: float
    said: SaidRow | None = None
    """None for a run of ledger format 1."""


@dataclass(frozen=True, slots=True)
class Card:
    """All but `standing` is for approvers, and stays empty for the user who caused the call."""

    standing: Standing
    actor: dict[str, Any] = field(default_factory=dict)
    message: Message | None = None
    is_message_masked: bool = False
    passages: dict[str, list[Passage]] = field(default_factory=dict)
    """For each argument with a value that was found only in untrusted text."""
    origins: dict[str, list[str]] = field(default_factory=dict)
    """The names of the other arguments, under the words for where they came from."""
    read: list[tuple[str, str]] = field(default_factory=list)
    """The tool and text of untrusted results that the model had read."""
    more_read: int = 0
    differences: list[str] = field(default_factory=list)
    """Where the call differs from its audit events."""


def cards_of(reader: Reader, standings: Sequence[Standing]) -> list[Card]:
    whole = [each for each in standings if each.is_for_approver]
    messages = messages_behind(reader, [each.row for each in whole], {each.run.id: each.run for each in whole})
    return [
        _card(reader, each, messages.get(each.row.id)) if each.is_for_approver else Card(each) for each in standings
    ]


def messages_behind(reader: Reader, calls: Sequence[CallRow], runs: dict[str, RunRow]) -> dict[str, Message]:
    """Return the user's message behind each call that has one on record."""
    found = inbox_queries.messages_behind(reader.tx, calls, runs)
    messages = {call_id: Message(said.text, said.created_at, said) for call_id, said in found.items()}
    for call in calls:
        if (run := runs[call.run_id]).door == Door.AGENT and not run.said_id:  # It began in ledger format 1.
            stored = queries.messages(reader.tx, run.tenant, run.conversation, run.id)
            if first := next((each for each in stored if each.role == "user" and each.items), None):
                messages[call.id] = Message(message_view(first)["text"], first.created_at)
    return messages


def _card(reader: Reader, standing: Standing, message: Message | None) -> Card:
    tx, row, scrub = reader.tx, standing.row, reader.scrubber(standing.row)
    sources, more = reports.untrusted_before(tx, row, _SOURCES)
    keys = reader.runtime.ledger.chain_keys
    is_message_edited = bool(message and message.said and Checker(tx, keys).is_said_edited(message.said))
    shown = message and message._replace(text=scrub(message.text))
    return Card(
        standing=standing,
        actor=loads(standing.run.actor),
        message=shown,
        is_message_masked=shown != message,
        passages=passages_of(tx, row, scrub),
        origins=_other_origins(standing),
        read=[(source.tool, scrub(call_view(source).output)) for source in sources],
        more_read=more,
        differences=differences(tx, keys, row) + ["The user's message fails its check."] * is_message_edited,
    )


def _other_origins(standing: Standing) -> dict[str, list[str]]:
    """Group the arguments that are not from untrusted text by their origin, the weakest first."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    shown = origins_after_edits(standing.call.origins, standing.row.edits)
    for name, origin in sorted(standing.call.origins.items(), key=lambda each: -list(Origin).index(Origin(each[1]))):
        if origin != Origin.UNTRUSTED:
            names[wording.origin(shown[name])].append(name)
    return names
