"""The list of runs, and each run's timeline."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from starlette.responses import Response

from callgate.errors import NotFound
from callgate.gate.states import cause_of
from callgate.gate.views import Call, call_view, message_view, usage_of
from callgate.ledger import Transaction, queries, reports
from callgate.ledger.rows import CallRow, EventRow, MessageRow, RunRow
from callgate.models import Usage
from callgate.service.console.identity import Viewer
from callgate.service.console.scrub import scrubber
from callgate.service.console.search import page_of
from callgate.service.console.site import Route, Visit
from callgate.service.visibility import has_asked, is_put_to

_STATUSES = ("running", "waiting", "done", "stopped", "failed")
_STAGES = ("validate", "decide", "approve", "claim", "execute", "verify", "record")
_MAX_CALLS = 500
_TOOLS_IN_LIST = 3


@dataclass(frozen=True, slots=True)
class Tracked:
    call: Call
    output: str
    events: list[EventRow]

    @property
    def stages(self) -> list[tuple[str, str]]:
        """Each stage, and whether the call has `passed` it, had it `spared`, is `at` it or has it `ahead`."""
        at, marks = _STAGES.index(self.call.stage), []
        for index, stage in enumerate(_STAGES):
            if index >= at:
                marks.append((stage, "at" if index == at else "ahead"))
            else:
                marks.append((stage, "spared" if stage == "approve" and not self.call.expires_at else "passed"))
        return marks


@dataclass(slots=True)
class Entry:
    """A user's message, a note to the model, or one step with its calls."""

    role: str
    time: float
    text: str | None = ""
    """None once purged."""
    step: int | None = None
    seconds: float | None = None
    usage: Usage | None = None
    calls: list[Tracked] = field(default_factory=list)


async def show_all(visit: Visit) -> Response:
    filters = {"user": visit.query("user"), "status": visit.query("status")}
    found = await page_of(visit, reports.RunSearch(visit.viewer.tenant, **filters).stretch)
    rows = await visit.service.ledger.read(
        lambda tx: [(run, usage_of(run.usage), reports.tools_of(tx, run.id, _TOOLS_IN_LIST)) for run in found.rows]
    )
    paged = visit.query("before") is not None
    return await visit.render("runs.html", found=found, rows=rows, filters=filters, statuses=_STATUSES, paged=paged)


async def show(visit: Visit) -> Response:
    run_id, viewer = visit.request.path_params["run_id"], visit.viewer

    def load(tx: Transaction) -> dict[str, Any] | None:
        run = queries.run(tx, run_id)
        calls = reports.last_calls(tx, run.id, _MAX_CALLS)
        if (shown := _shown_to(viewer, run, calls)) is None:
            raise NotFound(f"There is no run {run_id!r:.80}.")
        version = f"{run.status}-{run.steps}-{run.events}"
        if visit.is_current(version):
            return None
        messages = queries.messages(tx, run.tenant, run.conversation, run.id) if run.door == "agent" else []
        if "audit" not in viewer.scopes:  # A note may give the outcome of a call that was put to others.
            messages = [message for message in messages if message.role != "note"]
        events = reports.last_events(tx, run.id, 6 * _MAX_CALLS)
        entries = _timeline(viewer, run, messages, shown, events, scrubber(calls))
        live = run.status in ("running", "waiting", "failed") or any(call.state == "unknown" for call in calls)
        counts = {"left_out": run.calls - len(calls), "of_others": len(calls) - len(shown)}
        return {"run": run, "entries": entries, "version": version, "live": live, **counts}

    if (found := await visit.service.ledger.read(load)) is None:
        return Response(status_code=204)
    run = found["run"]
    return await visit.render(
        "run.html", **found, usage=usage_of(run.usage), actor=json.loads(run.actor), cause_of=cause_of
    )


def _shown_to(viewer: Viewer, run: RunRow, calls: list[CallRow]) -> list[CallRow] | None:
    """Return the calls that the viewer may see, or None if they may not see the run.

    An approver sees a run that asks or once asked something of them, less the calls that were put to others.
    """
    if run.tenant != viewer.tenant:
        return None
    if "audit" in viewer.scopes:
        return calls
    theirs = {call.id for call in calls if is_put_to(call, viewer.user)}
    hidden = {call.id for call in calls if has_asked(call)} - theirs
    return [call for call in calls if not {call.id, call.repeats} & hidden] if theirs else None


def _timeline(
    viewer: Viewer,
    run: RunRow,
    messages: list[MessageRow],
    calls: list[CallRow],
    events: list[EventRow],
    scrub: Callable[[str], str],
) -> list[Entry]:
    entries = [_entry(message) for message in messages if message.role in ("user", "assistant", "note")]
    steps = {entry.step: entry for entry in entries if entry.role == "assistant"}
    events_of = defaultdict(list)
    for event in events:
        events_of[event.call_id].append(event)
    for row in calls:
        if row.step not in steps:  # The caller has its own loop, so the model's turns aren't stored.
            steps[row.step] = Entry("calls", row.created_at, step=row.step)
            entries.append(steps[row.step])
        steps[row.step].calls.append(_tracked(viewer, row, events_of[row.id], scrub))
    if run.text and not messages:
        entries.append(Entry("assistant", run.updated_at, run.text, run.steps))
    for entry in entries:
        entry.text = entry.text and scrub(entry.text)
    return entries


def _tracked(viewer: Viewer, row: CallRow, events: list[EventRow], scrub: Callable[[str], str]) -> Tracked:
    call = call_view(row)
    # The viewer may be a customer who confirms their own call, and another call's facts may be a stranger's record.
    if "audit" not in viewer.scopes and not is_put_to(row, viewer.user):
        call, events = replace(call, facts={}, origins={}), [event for event in events if event.kind != "observed"]
    return Tracked(call, scrub(call.output), events)


def _entry(message: MessageRow) -> Entry:
    text = message_view(message)["text"] if message.items else None
    usage = usage_of(message.usage) if message.usage else None
    return Entry(message.role, message.created_at, text, message.step, message.seconds, usage)


ROUTES = (
    Route("GET", "/runs", "audit", show_all),
    Route("GET", "/runs/{run_id:path}", "any", show),
)
