"""A call's card: what a person needs in order to answer for it, with nothing cut short or hidden."""

from collections.abc import Iterator
from datetime import UTC, datetime

from callgate.cli import display, terminal
from callgate.cli.terminal import Part, visible
from callgate.gate import Call, Gate
from callgate.gate.answers import unmet_asks
from callgate.gate.gate import runtime_of
from callgate.gate.grounding import GROUNDED
from callgate.gate.states import Cause
from callgate.ledger import Transaction, queries
from callgate.ledger.rows import EventRow
from callgate.origin_words import ORIGIN_WORDS
from callgate.policy import Ask

_LONGEST_REPORT = 500


def card(gate: Gate, call: Call) -> None:
    terminal.say(
        display.mark(call.state), (visible(call.tool), "bold"), " ", display.word(call.state), (f"  {call.id}", "dim")
    )
    if call.summary:
        row("what", (visible(call.summary), "bold"))
    arguments = call.masked_arguments if isinstance(call.masked_arguments, dict) else {}
    for name, value in arguments.items():
        terminal.say((f"    {visible(name)}", "cyan"), (" = ", "dim"), display.as_json(value), _doubt(call, name))
    for name, value in call.facts.items():
        row("fact", visible(name), (" = ", "dim"), display.as_json(value))
    for change in call.changes:
        row("new", (display.describe_change(change), "bold yellow"))
    for label, line in _details(gate, call):
        row(label, visible(line))


def row(label: str, *parts: Part) -> None:
    terminal.say((f"  {label:<6}", "dim"), *parts)


def still_needed(gate: Gate, call: Call) -> list[tuple[Ask, int]]:
    """Return each of a call's asks that lacks approvals, with how many it lacks."""
    if not call.approvals:
        return [(ask, ask.count) for ask in call.asks]
    # Only the ledger has the roles with which each approval was given.
    return unmet_asks(runtime_of(gate).ledger.read_blocking(lambda tx: queries.call(tx, call.id)))


def why_held(gate: Gate, call: Call) -> str | None:
    """Say why an approved call can't run just now, where that is known."""

    def find(tx: Transaction) -> str | None:
        for pause in queries.pauses(tx, call.tenant or ""):
            if pause.covers(call.tool):
                return f"{pause.paused_by} has paused {call.tool}. {pause.reason or ''}".rstrip()
        if call.state != "approved" or queries.call(tx, call.id).held in (None, "paused"):
            return None
        last = "WHERE run_id = ? AND call_id = ? AND kind = 'held' ORDER BY position DESC LIMIT 1"
        return event.reason if (event := tx.row(EventRow, last, call.run_id, call.id)) else None

    return runtime_of(gate).ledger.read_blocking(find) if call.state in ("waiting", "approved") else None


def describe_deadline(call: Call) -> str:
    """Say how long a deferred call's outside system has left."""
    if call.expires_at and call.expires_at > datetime.now(UTC):
        return f"within {display.until(call.expires_at)}"
    return "its time is up"


def _details(gate: Gate, call: Call) -> Iterator[tuple[str, str]]:
    tenant = f" of {call.tenant}" if call.tenant else ""
    yield "for", f"{call.user}{tenant}, {display.ago(call.created_at)}"
    if call.replaces:
        yield "note", f"An approver made this call by changing {call.replaces}."
    if call.replaced_by:
        yield "note", f"An approver changed it, and {call.replaced_by} has taken its place."
    if call.state == "waiting" and call.changes and not call.replaces:
        yield "note", "It has changed since it was approved, so it asks again. Earlier approvals don't count."
    if call.state == "waiting":
        yield from (("why", f"{ask.reason} ({ask.rule})") for ask in call.asks)
    elif call.reason and call.state not in ("approved", "deferred"):  # Other lines give the reasons of those.
        yield "why", call.reason
    if call.reference:
        yield "ref", call.reference
    if call.progress:
        yield "now", display.describe_progress(call.progress, _LONGEST_REPORT)
    if call.state == "deferred":
        yield "due", describe_deadline(call)
    if call.state == "unknown" and call.cause == Cause.OVERDUE:
        yield "note", "It may still be under way there. A late `complete` or `fail` settles it."
    for approval in call.approvals:
        yield "yes", f"{approval.by}, {display.ago(approval.time)}" + f": {approval.reason}" * bool(approval.reason)
    if call.state == "waiting":
        needs = dict.fromkeys(_describe_need(ask, lacking, call) for ask, lacking in still_needed(gate, call))
        within = f", within {display.until(call.expires_at)}" if call.expires_at else ""
        yield "needs", ", and ".join(needs) + within
    if held := why_held(gate, call):
        yield "held", held
    if call.untrusted:
        yield "note", f"The model had read untrusted text from {call.untrusted}."
    yield from (("note", line) for line in display.observations(call))


def _describe_need(ask: Ask, lacking: int, call: Call) -> str:
    if ask.confirm:
        return f"{call.user}'s own confirmation"
    who = " or ".join(ask.roles) or ("any user" if ask.self_approval else "any other user")
    if ask.count == 1:
        return who
    return f"{who} ({ask.count} people)" if lacking == ask.count else f"{who} ({lacking} more of {ask.count} people)"


def _doubt(call: Call, argument: str) -> Part:
    origin = call.origins.get(argument)
    return "" if origin is None or origin in GROUNDED else (f"  ({ORIGIN_WORDS[origin]})", display.style_of(origin))
