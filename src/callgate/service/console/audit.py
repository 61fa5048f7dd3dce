"""Searching and exporting the audit log."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from starlette.responses import Response, StreamingResponse

from callgate.errors import ConfigError
from callgate.gate.conversation_secrets import scrubbed_events
from callgate.ledger import Ledger, exports
from callgate.ledger.reports import EventSearch
from callgate.ledger.rows import EventRow
from callgate.service.console import event_wording
from callgate.service.console.search import page_of, tenant_of
from callgate.service.console.site import Route, Visit
from callgate.spelling import has_words

_FIELDS = ("q", "user", "tool", "state", "kind", "run", "rule", "since", "until", "zone")
_FORMATS = {"csv": (exports.csv_lines, "text/csv"), "jsonl": (exports.json_lines, "application/x-ndjson")}
_BATCH = 500


async def show(visit: Visit) -> Response:
    search = _search(visit)
    found = await page_of(visit, search.stretch)
    fields = (*_FIELDS, "tenant") if visit.viewer.sees_all_tenants else _FIELDS
    return await visit.render(
        "audit.html",
        found=found,
        search=search,
        filters={name: visit.query(name) for name in fields},
        paged=visit.query("before") is not None,
        outcomes=event_wording.OUTCOMES,
        kinds=event_wording.KINDS,
        wording_of=event_wording.describe,
    )


async def export(visit: Visit) -> Response:
    ending, search, ledger = visit.query("format") or "csv", _search(visit), visit.service.ledger
    if ending not in _FORMATS:
        raise ConfigError("format must be csv or jsonl.")
    write, media_type = _FORMATS[ending]
    lines = write(_events(ledger, search, *await ledger.read(search.bounds)))
    headers = {"Content-Disposition": f'attachment; filename="callgate-audit.{ending}"'}
    return StreamingResponse(_in_batches(lines), media_type=media_type, headers=headers)


def _events(ledger: Ledger, search: EventSearch, first: int, last: int) -> Iterator[EventRow]:
    while first <= last:
        events, first = ledger.read_blocking(partial(search.onward, first=first, last=last, limit=_BATCH))
        yield from events


def _in_batches(lines: Iterator[str]) -> Iterator[str]:
    # Each piece costs a hop to a thread.
    while batch := "".join(islice(lines, _BATCH)):
        yield batch


def _search(visit: Visit) -> EventSearch:
    text, user, tool, state, kind, run, rule = map(visit.query, _FIELDS[:7])
    since, until = visit.time("since"), visit.time("until", is_end=True)

    def has_text(event: EventRow) -> bool:
        return has_words(event_wording.searched_text(event), text or "")

    filters = user, tool, state, kind, run, since, until, rule
    return EventSearch(tenant_of(visit), has_text if text else None, *filters, as_shown=scrubbed_events)


ROUTES = (
    Route("GET", "/audit", "audit", show),
    Route("GET", "/audit/export", "audit", export),
)
