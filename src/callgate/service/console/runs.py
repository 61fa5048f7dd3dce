"""The list of runs with its search, and the page of one run."""

import json
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from starlette.responses import Response

from callgate.errors import NotFound
from callgate.gate.conversation_secrets import conversation_scrubber
from callgate.gate.states import OPEN, SUSPENDED, Status
from callgate.gate.views import usage_of
from callgate.jsontext import digest
from callgate.ledger import Transaction, queries, reports, turns
from callgate.ledger.reports import Stretch
from callgate.ledger.rows import EventRow, RunRow
from callgate.ledger.run_search import LATEST_CALLS, NO_WORK, Listed, RunFilter
from callgate.models import Usage
from callgate.service.console import conversations, timeline
from callgate.service.console.run_access import access_to
from callgate.service.console.search import page_of
from callgate.service.console.site import Route, Visit
from callgate.spelling import has_words

_FILTERS = ("q", "user", "tenant", "status", "tool", "call")
_FAILED = ("failed", "no_effect", "unknown")
_REFUSED = ("invalid", "denied", "rejected", "expired")
_GROUPS = {"failed": _FAILED, "refused": _REFUSED, "not run": ("skipped", "repeat")}
"""The choices of a filter that stand for several states."""
_STATUSES = ("running", "waiting", "deferred", "done", "failed", "unknown", "refused", "not run", "stopped")
_CALL_STATES = (
    *("waiting", "approved", "running", "deferred", "done", "failed", "unknown"),
    *("refused", "denied", "rejected", "expired"),
)
_RUNS_AT_ONCE = 500
"""How many runs' messages a search by text holds in memory."""
_CALLS_IN_ROW = 3
_EXCERPT = 160


class Row(NamedTuple):
    """One run in the list."""

    run: RunRow
    outcome: str
    message: str
    calls: list[tuple[str, str]]
    """The tool and the state of its first calls, or of those that went wrong."""
    records: list[EventRow]
    """The pauses or marks of a run that did no work."""
    usage: Usage

    @property
    def is_purged(self) -> bool:
        return turns.is_purged(self.run)


@dataclass(frozen=True, slots=True)
class _TextSearch:
    runs: RunFilter
    words: str

    def stretch(self, tx: Transaction, before: float | None, limit: int) -> Stretch[Listed]:
        found = self.runs.stretch(tx, before, _RUNS_AT_ONCE)
        said = turns.said_for(tx, [each.run for each in found.rows])
        scrubber_of = cache(partial(conversation_scrubber, tx))
        matches: list[Listed] = []
        for each in found.rows:
            run = each.run
            if len(matches) >= limit and run.created_at < (reached := matches[-1].run.created_at):
                return Stretch(matches, reached, reached)
            text = "\n".join(message.text for message in said[run.id])
            # A match on a secret would let someone guess it. The first test saves masking most texts.
            if has_words(text, self.words) and has_words(scrubber_of(run.tenant, run.conversation)(text), self.words):
                matches.append(each)
        return Stretch(matches, found.cursor, found.reached)


async def show_all(visit: Visit) -> Response:
    filters, viewer = {name: visit.query(name) for name in _FILTERS}, visit.viewer
    if viewer.only_tenant is not None:
        filters["tenant"] = None
    words = filters["q"]
    runs = RunFilter(
        tenant=filters["tenant"] or viewer.only_tenant,
        user=filters["user"],
        outcomes=_states(filters["status"]),
        tool=filters["tool"],
        call_states=_states(filters["call"]),
        needs_message=words is not None,
    )
    found = await page_of(visit, _TextSearch(runs, words).stretch if words else runs.stretch)
    return await visit.render(
        "runs.html",
        found=found,
        rows=await visit.service.ledger.read(lambda tx: _rows(tx, found.rows, words)),
        filters=filters,
        statuses=_STATUSES,
        call_states=_CALL_STATES,
        paged=visit.query("before") is not None,
    )


def _states(choice: str | None) -> tuple[str, ...]:
    return _GROUPS.get(choice, (choice,)) if choice else ()


def _rows(tx: Transaction, found: list[Listed], words: str | None) -> list[Row]:
    said = turns.said_for(tx, [each.run for each in found])
    scrubber_of = cache(partial(conversation_scrubber, tx))
    rows = []
    for run, outcome in found:
        texts = [scrubber_of(run.tenant, run.conversation)(message.text) for message in reversed(said[run.id])]
        calls = turns.tools_of(tx, run)
        # What went wrong must not hide behind "+2".
        notable = sorted(range(len(calls)), key=lambda index: calls[index][1] == "done")[:_CALLS_IN_ROW]
        events = reports.last_events(tx, run.id, _CALLS_IN_ROW) if outcome == NO_WORK else []
        records = [event for event in events if event.kind != "purge"]
        shown = [calls[index] for index in sorted(notable)]
        rows.append(Row(run, outcome, _excerpt(texts, words), shown, records, usage_of(run.usage)))
    return rows


def _excerpt(texts: list[str], words: str | None) -> str:
    """Return the first passage that holds the search's first word, or else the start of the first text."""
    word, half = "".join((words or "").split()[:1]), _EXCERPT // 2
    places = ((text, at) for text in texts for at in range(0, len(text), half // 2))
    matches = ((text, at) for text, at in places if has_words(text[at : at + half], word))
    text, start = next(matches, (texts[0] if texts else "", 0))
    start = 0 if start <= half else start
    return "…" * (start > 0) + " ".join(text[start : start + _EXCERPT].split()) + "…" * (start + _EXCERPT < len(text))


async def show(visit: Visit) -> Response:
    run_id, service = visit.request.path_params["run_id"], visit.service

    def load(tx: Transaction) -> dict[str, Any] | None:
        run = queries.run(tx, run_id)
        calls = reports.last_calls(tx, run.id, LATEST_CALLS)
        if (access := access_to(tx, visit.viewer, run, calls, service.apps.policy_of(run))) is None:
            raise NotFound(f"There is no run {run_id!r:.80}.")
        progress = digest([call.progress for call in access.calls])[:8]  # A report adds no event.
        version = f"{run.status}-{run.steps}-{run.calls}-{run.events}-{progress}"
        if visit.is_current(version):
            return None
        may_go_on = run.status in (Status.RUNNING, *SUSPENDED) or (run.status == Status.FAILED and not run.purged_at)
        return {
            "run": run,
            "timeline": timeline.read(tx, service.ledger.chain_keys, run, access),
            "has_several_agents": len(service.apps.agents) > 1,
            "version": version,
            "live": may_go_on or any(call.state in OPEN for call in calls),
            "left_out": run.calls - len(calls),
            "of_others": len(calls) - len(access.calls),
        }

    if (found := await service.ledger.read(load)) is None:
        return Response(status_code=204)
    run = found["run"]
    conversation_url = conversations.url_of(visit, run.tenant, run.conversation, run=run.id)
    return await visit.render(
        "run.html", **found, usage=usage_of(run.usage), actor=json.loads(run.actor), conversation_url=conversation_url
    )


ROUTES = (
    Route("GET", "/runs", "audit", show_all),
    Route("GET", "/runs/{run_id:path}", "any", show),
    Route("GET", "/conversations/{conversation:path}", "audit", conversations.show),
)
