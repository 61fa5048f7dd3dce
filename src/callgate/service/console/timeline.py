"""One run as a list of what happened, drawn from its messages and its audit events."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from callgate.gate.conversation_secrets import conversation_scrubber, scrubbed_call
from callgate.gate.history import codec_of, items_of
from callgate.gate.outputs import files_of
from callgate.gate.states import SUSPENDED, Door, State, Status
from callgate.gate.views import Call, call_view, in_order, usage_of
from callgate.ledger import Transaction, integrity, reports, turns
from callgate.ledger.chain import ChainKeys
from callgate.ledger.rows import CallRow, EventRow, MessageRow, RunRow, SaidRow
from callgate.ledger.run_search import LATEST_CALLS, outcome_of
from callgate.models import Usage, attachments
from callgate.models.wire import Item
from callgate.origin_words import origins_after_edits
from callgate.service.console import call_history, wording
from callgate.service.console.run_access import Access
from callgate.service.visibility import for_customer

Scrub = Callable[[str], str]
_MOST_EVENTS = 10 * LATEST_CALLS
_ENDS = (Status.DONE, Status.STOPPED, Status.FAILED)
_STILL_OPEN = {
    State.WAITING: "It waits for a person's answer.",
    State.DEFERRED: "A call was handed over, and its outcome has yet to come.",
    State.UNKNOWN: "A person has to find out what became of a call.",
    State.APPROVED: "A call is approved, and has yet to run.",
    State.RUNNING: "A call is running.",
}


class ShownFile(NamedTuple):
    """What a page says of a file. Its content is never shown."""

    name: str | None
    media_type: str
    size: int

    @classmethod
    def of(cls, reference: Item) -> "ShownFile":
        return cls(reference["name"], reference["media_type"], int(reference["bytes"]))

    def masked(self, scrub: Scrub) -> "ShownFile":
        return self._replace(name=self.name and scrub(self.name))


@dataclass(frozen=True, slots=True)
class ShownCall:
    """A call, with only what the viewer may see, and with its conversation's secrets masked."""

    call: Call
    origins: dict[str, str]
    output: str | None
    files: list[ShownFile]
    history: list[call_history.Entry]
    differences: list[str]
    reference: str | None
    has_page: bool
    """Whether the viewer may open the call's own page."""


@dataclass(slots=True)
class Entry:
    """A message, a step with its calls, or an event of the run itself."""

    kind: Literal["user", "note", "assistant", "event"]
    title: str
    time: float | None
    """None where the ledger has no time for it."""
    text: str | None = ""
    """None once purged."""
    tone: str = ""
    remark: str = ""
    seconds: float | None = None
    usage: Usage | None = None
    model: str | None = None
    files: list[ShownFile] = field(default_factory=list)
    calls: list[ShownCall] = field(default_factory=list)

    def mask(self, scrub: Scrub) -> None:
        self.text, self.files = self.text and scrub(self.text), [file.masked(scrub) for file in self.files]


@dataclass(frozen=True, slots=True)
class Timeline:
    outcome: str
    entries: list[Entry]
    ended_at: float | None
    """None while it goes on, or where no event recorded its end."""
    differences: list[str]
    lacks_events: bool
    """Whether it has more events than a page reads."""


def read(tx: Transaction, keys: ChainKeys, run: RunRow, access: Access) -> Timeline:
    """Return a run's timeline, with the calls that `access` holds."""
    scrub, outcome = conversation_scrubber(tx, run.tenant, run.conversation), outcome_of(tx, run)
    events = reports.last_events(tx, run.id, _MOST_EVENTS)
    events_of = defaultdict(list)
    for event in events:
        events_of[event.call_id].append(event)

    # A note may give the outcome of a call that was put to others.
    messages = [message for message in turns.messages_of(tx, run) if access.is_auditor or message.role != "note"]
    entries = [of_message(message) for message in messages]
    if run.door != Door.AGENT:
        said = turns.said_for(tx, [run])[run.id]
        # The turns before the last may be a framework's whole history, which is for auditors.
        first = 0 if access.is_auditor else max(0, sum(each.created_at <= run.created_at for each in said) - 1)
        entries += map(of_said, said[first:])
    steps = {message.step: entry for message, entry in zip(messages, entries, strict=False) if message.step}
    for row in in_order(access.calls):
        # Where the caller has its own loop, the model's turns aren't stored.
        if not row.step or row.step not in steps:
            steps[row.step] = Entry("assistant", f"Step {row.step}" if row.step else "Direct call", row.created_at)
            entries.append(steps[row.step])
        steps[row.step].calls.append(
            _shown(row, events_of[row.id], access, scrub, integrity.differences(tx, keys, row))
        )
    entries += of_run_events(run, events_of[None], with_reasons=not access.only_confirms)
    # The sort keeps the order of the above within one transaction.
    entries.sort(key=lambda entry: entry.time or 0.0)
    purge = [entries.pop()] if entries and turns.is_purged(run) else []
    entries += [*_ending(run, outcome, access.calls), *purge]
    for entry in entries:
        entry.mask(scrub)
    differences = integrity.message_differences(tx, keys, run)
    return Timeline(outcome, entries, _ended_at(run, events), differences, lacks_events=run.events > _MOST_EVENTS)


def of_message(message: MessageRow) -> Entry:
    """Return the entry for a message of an agent's run. Its text is not yet masked."""
    try:
        text, files = _text_and_files(message) if message.items else (None, [])
    except (ValueError, TypeError, LookupError, AttributeError):
        text, files = "(This message is damaged, and can't be read.)", []
    if message.role == "user":
        return Entry("user", "Message", message.created_at, text, files=files)
    if message.role == "note":
        return Entry("note", "Note to the model", message.created_at, text, files=files)
    usage = usage_of(message.usage) if message.usage else None
    entry = Entry("assistant", f"Step {message.step}", message.created_at, text, usage=usage)
    entry.seconds, entry.model = message.seconds, message.model
    return entry


def _text_and_files(message: MessageRow) -> tuple[str, list[ShownFile]]:
    """Take the files out of a message's text, so that no typed text can pass for one."""
    items, files = items_of(message), list[ShownFile]()
    for item in items if message.role != "assistant" else ():
        if isinstance(parts := item.get("content"), list):
            files += map(ShownFile.of, filter(attachments.is_reference, parts))
            item["content"] = [part for part in parts if not attachments.is_reference(part)]
    return codec_of(message).text(items), files


def of_said(message: SaidRow) -> Entry:
    """Return the entry for a message that came by `user_said` or from a framework. Its text is not yet masked."""
    remark = "holds text from outside" if message.untrusted else ""
    return Entry("user", "Message", message.created_at, message.text, remark=remark)


def of_run_events(run: RunRow, events: list[EventRow], *, with_reasons: bool = True) -> list[Entry]:
    """Word the events that are about no call. Their texts are not yet masked."""
    entries, status = [], None
    last = next((event for event in reversed(events) if event.kind == "run"), None)
    for event in events:
        if event.kind == "run":
            # The calls' own histories tell of waiting, and of going on after it.
            if event.outcome in _ENDS or (event.outcome == "resumed" and status not in SUSPENDED):
                # In ledger format 1 only the run has a reason, and a purge has overwritten that of a failure.
                is_kept = event is last and not run.purged_at and event.outcome == run.status
                reason = event.reason or (run.reason if is_kept else None)
                text, tone = (reason or "") if with_reasons else "", wording.tone(event.outcome)
                entries.append(Entry("event", event.outcome.capitalize(), event.time, text, tone))
            status = event.outcome
        elif entry := _of_record(event):
            entries.append(entry)
    return entries


def _of_record(event: EventRow) -> Entry | None:
    if event.kind == "purge":
        text = "Its messages, arguments, results and reasons were erased. What was decided stays on record."
        return Entry("event", "Purged", event.time, text, "not-run")
    if event.kind == "pause":
        scope = " for all tenants" if event.rule == "all tenants" else ""
        text = f"{event.approver} {event.outcome} {event.tool}{scope}. {event.reason or ''}".rstrip()
        return Entry("event", event.outcome.capitalize(), event.time, text, "refused")
    if (event.kind, event.outcome) == ("untrusted", "cleared"):
        text = f"{event.approver} cleared this conversation's untrusted mark. {event.reason or ''}".rstrip()
        return Entry("event", "Started afresh", event.time, text, "not-run")
    if event.kind == "untrusted":
        source = f" Its source: {event.reason}" if event.reason else ""
        text = f"The application marked this conversation as holding untrusted text.{source}"
        return Entry("event", "Marked as untrusted", event.time, text, "refused")
    return None


def _ending(run: RunRow, outcome: str, calls: list[CallRow]) -> list[Entry]:
    """Return what no event records: the answer of an application's own loop, and what the run still waits for."""
    entries = (
        [Entry("assistant", "Answer", None, run.text, model=run.model)] if run.door == Door.LOOP and run.text else []
    )
    states = Counter(call.state for call in calls)
    if run.status in (Status.RUNNING, *SUSPENDED):
        idle = "It goes on when it is resumed." if run.status in SUSPENDED else ""
        if run.door == Door.LOOP:
            idle = "The application has not handed in the model's answer."
        # The call that it waits for may be one that the viewer can't see.
        text = next((text for state, text in _STILL_OPEN.items() if states[state]), idle * (len(calls) == run.calls))
        entries.append(Entry("event", run.status.capitalize(), None, text, wording.tone(run.status)))
    elif states[State.DEFERRED]:
        text = "Work that was handed over goes on in the outside system, and its outcome is still recorded."
        entries.append(Entry("event", "Still under way", None, text, wording.tone(State.DEFERRED)))
    elif run.door == Door.CALL and run.status == Status.DONE and len(calls) > 1:
        counts = ", ".join(f"{count:,} {state.replace('_', ' ')}" for state, count in states.most_common())
        entries.append(Entry("event", "Its calls", None, f"{counts}.", wording.tone(outcome)))
    return entries


def _ended_at(run: RunRow, events: list[EventRow]) -> float | None:
    if run.status not in _ENDS:
        return None
    ends = [event.time for event in events if event.kind == "run"]
    if not ends and run.door == Door.CALL:
        ends = [event.time for event in events if event.kind == "call"]
    return ends[-1] if ends else None


def _shown(row: CallRow, events: list[EventRow], access: Access, scrub: Scrub, differences: list[str]) -> ShownCall:
    call, is_in_full = call_view(row), row.id in access.in_full
    # Another call's facts may be a stranger's record, and its summary may quote those.
    if not is_in_full:
        call, events = for_customer(call), [event for event in events if event.kind != "observed"]
    if access.is_customer:
        events = [event for event in events if event.kind != "note"]
    history = call_history.history(row, events, for_approvers=is_in_full or not access.is_customer)
    # The model hears only of a replaced call's successor, and what it heard of a purged call is gone.
    was_told = row.state != State.REPLACED and (row.given or row.arguments or row.reason)
    return ShownCall(
        call=(shown := scrubbed_call(call, scrub)),
        reference=None if access.is_customer and not is_in_full else shown.reference,
        origins=origins_after_edits(call.origins, row.edits),
        output=scrub(wording.laid_out(call.output)) if was_told and not access.only_confirms else None,
        files=[] if access.only_confirms else [ShownFile.of(each).masked(scrub) for each in files_of(row)],
        history=[replace(entry, detail=entry.detail and scrub(entry.detail)) for entry in history],
        differences=differences,
        has_page=is_in_full or (access.is_customer and any(ask.confirm for ask in call.asks)),
    )
