"""The audit log: each run's hash chain, and how to search, seal and verify it. Reads go page by page."""

import hashlib
import hmac
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from pydantic_core import to_json

from callgate.characters import describe_lookalike
from callgate.errors import ConfigError, LedgerError
from callgate.jsontext import storable
from callgate.ledger.queries import where
from callgate.ledger.rows import EventRow, RunRow
from callgate.ledger.sql import Transaction

if TYPE_CHECKING:
    from callgate.ledger.ledger import Ledger

_PAGE = 1000
_MAX_PROBLEMS = 100
SEAL = re.compile(r"[0-9]{1,18}:[0-9a-f]{64}", re.IGNORECASE | re.ASCII)
_MAX_SEAL_TEXT = 1000


def key_id(link: str) -> str:
    """Name the key that a hash was made with. The name is empty for none."""
    return link.rpartition(":")[0]


@dataclass(slots=True, eq=False, repr=False)
class ChainKeys:
    """Hashes audit events. How it does so is part of the ledger's format: a change breaks every old chain."""

    current: str
    by_id: dict[str, bytes]

    @classmethod
    def from_environment(cls) -> "ChainKeys":
        current = os.environ.get("CALLGATE_AUDIT_KEY", "")
        keys = [os.fsencode(key) for key in [*os.environ.get("CALLGATE_OLD_AUDIT_KEYS", "").split(), current] if key]
        ids = [hmac.digest(key, b"callgate key id", "sha256")[:4].hex() for key in keys]
        return cls(ids[-1] if current else "", dict(zip(ids, keys, strict=True)))

    def sign(self, event: EventRow, previous: str) -> None:
        """Give `event` its digest and its place after the hash `previous`."""
        if (used := key_id(previous)) and not (self.current and used in self.by_id):
            # Going on without the key would leave a chain that never verifies again.
            raise LedgerError(
                f"The audit log of run {event.run_id} is signed with a key that this process lacks. "
                "Set CALLGATE_AUDIT_KEY to it, or after a rotation add it to CALLGATE_OLD_AUDIT_KEYS."
            )
        if (event.ip, event.arguments, event.reason) != (None, None, None):
            event.salt = os.urandom(16).hex()
            event.digest = content_digest(event)
        event.hash = self.link(event, previous, self.current)

    def link(self, event: EventRow, previous: str, key: str) -> str:
        where = [previous, event.run_id, event.position, event.tenant, event.conversation, event.request_id]
        what = [
            event.kind,
            event.outcome,
            event.user_id,
            event.call_id,
            event.tool,
            event.rule,
            event.approver,
        ]
        # Whole microseconds, so that no database's spelling of a float matters.
        when = [round(event.time * 1e6), None if event.seconds is None else round(event.seconds * 1e6)]
        data = to_json([*where, *what, *when, event.digest, *([event.cause] if event.cause else [])])
        if key:
            return f"{key}:{hmac.digest(self.by_id[key], data, 'sha256').hex()}"
        return hashlib.sha256(data).hexdigest()


def content_digest(event: EventRow) -> str:
    """Digest what a purge erases. The salt is erased too, so that guessing the content afterwards proves nothing."""
    return hashlib.sha256(to_json([event.salt, event.ip, event.arguments, event.reason])).hexdigest()


class Filter(NamedTuple):
    tenant: str | None = None
    user: str | None = None
    tool: str | None = None
    state: str | None = None
    kind: str | None = None
    run_id: str | None = None
    since: float | None = None
    until: float | None = None

    def page(self, tx: Transaction, limit: int, *, after: int | None = None, newest: bool = False) -> list[EventRow]:
        """Return the matching events next to the one with the id `after`: oldest first, or `newest` first."""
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
        filters = dict(zip(names, self, strict=True))
        sql, values = where({**filters, "id < ?" if newest else "id > ?": after})
        if self.kind == "alert":
            sql += " AND kind = 'alert'"  # A partial index serves a literal, not a parameter.
        return tx.rows(EventRow, f"{sql} ORDER BY id {'DESC' if newest else ''} LIMIT ?", *values, limit)


_EVERY_EVENT = Filter()


def events(ledger: "Ledger", matching: Filter = _EVERY_EVENT) -> Iterator[EventRow]:
    after = None
    while page := ledger.read_blocking(partial(matching.page, limit=_PAGE, after=after)):
        yield from page
        after = page[-1].id


def seal(ledger: "Ledger") -> str:
    """Digest the log so far. Kept elsewhere, the digest shows later that none of these events is gone."""
    return _seal_up_to(ledger, ledger.write_blocking(_last_id, durable=True))


def _last_id(tx: Transaction) -> int:
    if tx.dialect.wait_for_event_writers:
        tx.execute(tx.dialect.wait_for_event_writers)  # Wait for writers that have drawn a lower id.
    return tx.value("SELECT max(id) FROM callgate_events") or 0


def _seal_up_to(ledger: "Ledger", last: int) -> str:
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


def verify(ledger: "Ledger", sealed: str | None = None) -> Report:
    """Check each run's chain and, given a seal, that all it covered is still there."""
    report, covered = Report(), 0
    if sealed is not None:
        covered, digest = _read_seal(sealed)
        if _seal_up_to(ledger, covered) != f"{covered}:{digest}":
            report.problems.append("The log doesn't match the seal: sealed events were removed, changed or reordered.")
    after: str | None = ""
    while after is not None and len(report.problems) < _MAX_PROBLEMS:
        page, after = ledger.read_blocking(partial(_verify_page, keys=ledger.chain_keys, after=after, covered=covered))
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


def _read_seal(text: str) -> tuple[int, str]:
    """Return the id of a seal's last event, and its digest."""
    line = text.removeprefix("\ufeff").strip()
    if SEAL.fullmatch(line):
        last, _, digest = line.partition(":")
        return int(last), digest.lower()
    if not line:
        cause = "It is empty."
    elif len(line) > _MAX_SEAL_TEXT:
        cause = f"It is longer than {_MAX_SEAL_TEXT:,} characters."
    elif storable(line) != line:
        cause = "It is not UTF-8 text. Save its file as UTF-8."
    elif os.path.isfile(line):
        cause = 'It is a file. Give what the file holds: --seal "$(cat FILE)".'
    elif lookalike := describe_lookalike(line):
        cause = lookalike.strip()
    elif len(line.splitlines()) > 1:
        cause = "It has several lines."
    else:
        cause = "A seal is a number, a colon and 64 hexadecimal digits, with nothing around them."
    raise ConfigError(f"That is not a seal. {cause} Give the one line that `callgate audit seal` printed.")


def _verify_page(tx: Transaction, keys: ChainKeys, after: str, covered: int) -> tuple[Report, str | None]:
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
        page = tx.rows(EventRow, "WHERE run_id = ? AND position > ? ORDER BY position LIMIT ?", run.id, after, _PAGE)
        yield from page
        if len(page) < _PAGE:
            return
        after = page[-1].position


def _verify_run(tx: Transaction, keys: ChainKeys, run: RunRow, covered: int) -> str | None:
    previous, last_id, count = "", 0, 0
    erased: int | None = None
    for event in _chain_of(tx, run):
        if event.position != count or (event.id or 0) <= last_id:
            return f"an event before event {event.id} was removed or reordered"
        key = key_id(event.hash)
        if key and key not in keys.by_id:
            return f"event {event.id} is signed with a key that is not in CALLGATE_AUDIT_KEY"
        if not isinstance(event.time, float) or not isinstance(event.seconds, float | None):
            return f"event {event.id} was edited"
        if event.hash != keys.link(event, previous, key):
            return f"event {event.id} was edited, or is out of place"
        if (event.salt, event.ip, event.arguments, event.reason) != (None,) * 4:
            if event.digest != content_digest(event):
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
    if keys.current and not key_id(previous) and last_id > covered:
        # Anyone can compute a plain hash, so only a seal can vouch for events from before the key.
        return "its events are not signed with CALLGATE_AUDIT_KEY, and no seal covers them"
    return None
