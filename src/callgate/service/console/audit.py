"""Searching and exporting the audit log."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import islice

from starlette.responses import Response, StreamingResponse

from callgate.errors import ConfigError
from callgate.gate.states import State
from callgate.ledger import Ledger, exports
from callgate.ledger.reports import EventSearch
from callgate.ledger.rows import EVENT_KINDS, EventRow
from callgate.service.console.search import page_of
from callgate.service.console.site import Route, Visit

_FIELDS = ("q", "user", "tool", "state", "kind", "run", "rule", "since", "until")
_FORMATS = {"csv": (exports.csv_lines, "text/csv"), "jsonl": (exports.json_lines, "application/x-ndjson")}
_BATCH = 500
_STATES = [str(state) for state in State if state != State.PROPOSED]


async def show(visit: Visit) -> Response:
    found = await page_of(visit, _search(visit).stretch)
    filters, paged = {name: visit.query(name) for name in _FIELDS}, visit.query("before") is not None
    return await visit.render(
        "audit.html", found=found, filters=filters, paged=paged, states=_STATES, kinds=EVENT_KINDS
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
    since, until = _time(visit, "since"), _time(visit, "until")
    return EventSearch(visit.viewer.tenant, text, user, tool, state, kind, run, since, until, rule)


def _time(visit: Visit, name: str) -> float | None:
    if (text := visit.query(name)) is None:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise ConfigError(f"{name} must be a time such as 2026-01-31T09:00, which is read as UTC.") from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


ROUTES = (
    Route("GET", "/audit", "audit", show),
    Route("GET", "/audit/export", "audit", export),
)
