"""The page of one conversation: its turns in order, a page at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote

from starlette.responses import Response

from callgate.errors import NotFound
from callgate.gate.conversation_secrets import conversation_scrubber
from callgate.gate.states import Door
from callgate.gate.views import in_order
from callgate.jsontext import storable
from callgate.ledger import Transaction, integrity, queries, reports, turns
from callgate.ledger.chain import ChainKeys
from callgate.ledger.rows import RunRow, SaidRow
from callgate.ledger.run_search import Listed
from callgate.service.console import timeline
from callgate.service.console.site import Visit
from callgate.service.console.timeline import Entry

TURNS = 20
"""How many turns a page holds."""
_TURNS_FROM_RUN = 5
"""A link from a run's page shows mostly the turns before it."""
_CALLS_IN_TURN = 10
_EVENTS_IN_TURN = 20


class CallLine(NamedTuple):
    id: str
    tool: str
    state: str
    summary: str | None
    differences: list[str]


@dataclass(slots=True)
class Turn:
    """A run, or a message that started none."""

    time: float
    before_calls: list[Entry]
    run: RunRow | None = None
    outcome: str = ""
    calls: list[CallLine] = field(default_factory=list)
    after_calls: list[Entry] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)


def url_of(visit: Visit, tenant: str, conversation: str, **query: Any) -> str:
    """Return the link to a conversation. It names the tenant, since two tenants may use one id."""
    return visit.url(f"/conversations/{quote(conversation, safe='')}", tenant=tenant, **query)


async def show(visit: Visit) -> Response:
    name = storable(visit.request.path_params["conversation"])
    tenant = storable(visit.request.query_params.get("tenant", visit.viewer.tenant))
    asked_before, run_id = visit.number("before"), visit.query("run")

    def load(tx: Transaction) -> dict[str, Any]:
        conversation = queries.conversation(tx, tenant, name) if visit.viewer.sees(tenant) else None
        if conversation is None:
            raise NotFound(f"There is no conversation {name!r:.80}.")
        before = asked_before
        if run_id and (run := turns.run_in(tx, tenant, name, run_id)):
            before = turns.time_after(tx, tenant, name, run.created_at, _TURNS_FROM_RUN)
        window, scrub = turns.window(tx, tenant, name, before, TURNS), conversation_scrubber(tx, tenant, name)
        checker = integrity.Checker(tx, keys := visit.service.ledger.chain_keys)
        found = [_message_turn(message, is_edited=checker.is_said_edited(message)) for message in window.said]
        found += [_turn(tx, keys, each, scrub) for each in window.runs]
        for entry in (entry for turn in found for entry in (*turn.before_calls, *turn.after_calls)):
            entry.mask(scrub)
        later = None if before is None else turns.time_after(tx, tenant, name, before, TURNS)
        return {
            "conversation": conversation,
            "halted": conversation.halted and scrub(conversation.halted),
            "turns": sorted(found, key=lambda turn: turn.time),
            "earlier_url": window.earlier and url_of(visit, tenant, name, before=window.earlier),
            "later_url": before is not None and url_of(visit, tenant, name, before=later),
        }

    return await visit.render("conversation.html", **await visit.service.ledger.read(load), chosen=run_id)


def _message_turn(message: SaidRow, *, is_edited: bool) -> Turn:
    differences = ["It was edited after it was stored."] if is_edited else []
    return Turn(message.created_at, [timeline.of_said(message)], differences=differences)


def _turn(tx: Transaction, keys: ChainKeys, listed: Listed, scrub: Callable[[str], str]) -> Turn:
    run = listed.run
    messages = [message for message in turns.messages_of(tx, run) if message.role != "note"]
    # The model's words in a step with calls came before those calls, and its answer after them.
    first = [timeline.of_message(each) for each in messages if each.role == "user" or (each.calls and each.items)]
    last = [timeline.of_message(each) for each in messages if each.role != "user" and not each.calls and each.items]
    if run.door == Door.LOOP and run.text:
        last.append(Entry("assistant", "Answer", None, run.text, model=run.model))
    events = [event for event in reports.last_events(tx, run.id, _EVENTS_IN_TURN) if event.call_id is None]
    # The turn's own line tells that it is done, or purged.
    last += [entry for entry in timeline.of_run_events(run, events) if entry.title not in ("Done", "Purged")]
    last.sort(key=lambda entry: entry.time or 0.0)
    calls = [
        CallLine(row.id, row.tool, row.state, row.summary and scrub(row.summary), integrity.differences(tx, keys, row))
        for row in in_order(reports.last_calls(tx, run.id, _CALLS_IN_TURN))
    ]
    return Turn(run.created_at, first, run, listed.outcome, calls, last, integrity.message_differences(tx, keys, run))
