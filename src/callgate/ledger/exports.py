"""Audit events as JSON values, JSON Lines and CSV. Users' text stays text in each."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from callgate.invisible import visible
from callgate.ledger.rows import EventRow

COLUMNS = (
    *("id", "time", "kind", "outcome", "request_id", "tenant", "user", "ip", "conversation", "run_id"),
    *("call_id", "tool", "arguments", "rule", "reason", "approver", "duration_ms", "hash"),
)


def as_dict(event: EventRow) -> dict[str, Any]:
    """Return an event as it is exported, and as `on_alert` and the webhook get it."""
    spelt = {
        "time": datetime.fromtimestamp(event.time, UTC).isoformat(timespec="milliseconds"),
        "tenant": event.tenant or None,
        "user": event.user_id,
        "arguments": json.loads(event.arguments or "null"),
        "duration_ms": None if event.seconds is None else round(event.seconds * 1000, 3),
    }
    return {name: spelt[name] if name in spelt else getattr(event, name) for name in COLUMNS}


def json_lines(found: Iterable[EventRow]) -> Iterator[str]:
    for event in found:
        yield _json(as_dict(event)) + "\n"


def csv_lines(found: Iterable[EventRow]) -> Iterator[str]:
    # Without the byte order mark, a spreadsheet reads the file in its system's own encoding.
    yield "\ufeff" + ",".join(COLUMNS) + "\r\n"
    for event in found:
        yield _csv(map(_cell, as_dict(event).values()))


def _json(value: Any) -> str:
    return visible(json.dumps(value, ensure_ascii=False))


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return _json(value)
    if not isinstance(value, str):
        return value
    text = re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", value)
    text = visible(text, keep="\n\t")
    # A spreadsheet would run it as a formula.
    return f"'{text}" if re.match(r"\t|\s*[-=+@＝＋－＠]", text) else text


def _csv(cells: Iterable[Any]) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue()
