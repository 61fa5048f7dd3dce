"""Reading the audit log: search, export, seal and verify. Each goes page by page, in flat memory."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

from callgate.errors import ConfigError
from callgate.ledger import chain
from callgate.ledger.ledger import Ledger
from callgate.ledger.queries import where
from callgate.ledger.rows import EventRow, RunRow
from callgate.ledger.transaction import Transaction

_PAGE = 1000
_MAX_PROBLEMS = 100
SEAL = re.compile(r"\d{1,18}:[0-9a-f]{64}")
COLUMNS = (
    *("id", "time", "kind", "outcome", "request_id", "tenant", "user", "ip", "conversation", "run_id"),
    *("call_id", "tool", "arguments", "rule", "reason", "approver", "duration_ms", "hash"),
)


@dataclass(frozen=True, slots=True)
class Filter:
    tenant: str | None = None
    user: str | None = None
    tool: str | None = None
    state: str | None = None
    kind: str | None = None
    run_id: str | None = None
    since: float | None = None
    until: float | None = None

    def page(self, tx: Transaction, limit: int, *, after: int | None = None, newest: bool = False) -> list[EventRow]:
        """The events next to the one with id `after`: oldest first, or `newest` first."""
        names = (
            "tenant = ?",
            "user_id = ?",
            "tool = ?",
            "outcome = ?",
            "kind = ?",
            "run_id = ?",
            "time >= ?",
            "time < ?",
        )
        filters = {sql: getattr(self, name) for sql, name in zip(names, self.__slots__, strict=True)}
        sql, values = where({**filters, "id < ?" if newest else "id > ?": after})
        if self.kind == "alert":
            sql += " AND kind = 'alert'"  # A partial index serves a literal, not a parameter.
        return tx.rows(EventRow, f"{sql} ORDER BY id {'DESC' if newest else ''} LIMIT ?", *values, limit)


def events(ledger: Ledger, matching: Filter = Filter()) -> Iterator[EventRow]:
    after = None
    while page := ledger.read_blocking(partial(matching.page, limit=_PAGE, after=after)):
        yield from page
        after = page[-1].id


def as_dict(event: EventRow) -> dict[str, Any]:
    """An event as it is exported, and as callbacks get it."""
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
    yield _csv(COLUMNS)
    for event in found:
        yield _csv(map(_cell, as_dict(event).values()))


def _json(value: Any) -> str:
    # Some readers split lines at these, and a terminal obeys the C1 controls among them.
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return _json(value)
    if not isinstance(value, str):
        return value
    text = re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", value)
    # A spreadsheet would run it as a formula.
    return f"'{text}" if re.match(r"\t|\s*[-=+@＝＋－＠]", text) else text


def _csv(cells: Iterable[Any]) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue()


def seal(ledger: Ledger) -> str:
    """A digest of the log so far. Kept elsewhere, it shows later that none of these events is gone."""
    return _seal_up_to(ledger, ledger.write_blocking(_last_id, durable=True))


def _last_id(tx: Transaction) -> int:
    if tx.dialect.settle_events:
        tx.execute(tx.dialect.settle_events)  # Wait for writers that have drawn a lower id.
    return tx.value("SELECT max(id) FROM callgate_events") or 0


def _seal_up_to(ledger: Ledger, last: int) -> str:
    running = hashlib.sha256()
    for event in events(ledger):
        if (event.id or 0) > last:
            break
        running.update(f"{event.id} {event.hash}\n".encode())
    return f"{last}:{running.hexdigest()}"


@dataclass(slots=True)
class Report:
    events: int = 0
    runs: int = 0
    problems: list[str] = field(default_factory=list)


def verify(ledger: Ledger, sealed: str | None = None) -> Report:
    """Check each run's chain and, given a seal, that all it covered is still there."""
    report, covered = Report(), 0
    if sealed is not None:
        sealed = sealed.strip().lower()
        if not SEAL.fullmatch(sealed):
            raise ConfigError("That is not a seal. Give the whole line that `callgate audit seal` printed.")
        covered = int(sealed.partition(":")[0])
        if _seal_up_to(ledger, covered) != sealed:
            report.problems.append("The log doesn't match the seal: sealed events were removed, changed or reordered.")
    after: str | None = ""
    while after is not None and len(report.problems) < _MAX_PROBLEMS:
        page, after = ledger.read_blocking(partial(_verify_page, keys=ledger.keys, after=after, covered=covered))
        report.events += page.events
        report.runs += page.runs
        report.problems += page.problems
    orphans = (
        "SELECT DISTINCT run_id FROM callgate_events e "
        "WHERE NOT EXISTS (SELECT 1 FROM callgate_runs r WHERE r.id = e.run_id) LIMIT ?"
    )
    for (run_id,) in ledger.read_blocking(lambda tx: tx.tuples(orphans, _MAX_PROBLEMS)):
        report.problems.append(f"Run {run_id}: it has events, but the run was removed.")
    return report


def _verify_page(tx: Transaction, keys: chain.Keys, after: str, covered: int) -> tuple[Report, str | None]:
    runs = tx.rows(RunRow, "WHERE id > ? ORDER BY id LIMIT ?", after, _PAGE // 4)
    report = Report(runs=len(runs))
    for run in runs:
        report.events += run.events
        if problem := _verify_run(tx, keys, run, covered):
            report.problems.append(f"Run {run.id}: {problem}.")
    return report, runs[-1].id if runs else None


def _chain_of(tx: Transaction, run: RunRow) -> Iterator[EventRow]:
    after = -(2**31)
    while True:
        page = tx.view(EventRow, "WHERE run_id = ? AND position > ? ORDER BY position LIMIT ?", run.id, after, _PAGE)
        yield from page
        if len(page) < _PAGE:
            return
        after = page[-1].position


def _verify_run(tx: Transaction, keys: chain.Keys, run: RunRow, covered: int) -> str | None:
    previous, last_id, count = "", 0, 0
    erased: int | None = None
    for event in _chain_of(tx, run):
        if event.position != count or (event.id or 0) <= last_id:
            return f"an event before event {event.id} was removed or reordered"
        key = chain.key_id(event.hash)
        if key and key not in keys.by_id:
            return f"event {event.id} is signed with a key that is not in CALLGATE_AUDIT_KEY"
        if not isinstance(event.time, float) or not isinstance(event.seconds, float | None):
            return f"event {event.id} was edited"
        if event.hash != keys.link(event, previous, key):
            return f"event {event.id} was edited, or is out of place"
        if (event.salt, event.ip, event.arguments, event.reason) != (None,) * 4:
            if event.digest != chain.content_digest(event):
                return f"event {event.id} was edited"
        elif event.digest:
            erased = event.id
        if event.kind == "purge":
            erased = None
        previous, last_id, count = event.hash, event.id or 0, count + 1
    if erased:
        return f"the content of event {erased} was erased, but by no purge"
    if (count, previous) != (run.events, run.head):
        return "its last events were removed or replaced"
    if keys.current and not chain.key_id(previous) and last_id > covered:
        # Anyone can compute a plain hash, so only a seal can vouch for events from before the key.
        return "its events are not signed with CALLGATE_AUDIT_KEY, and no seal covers them"
    return None
