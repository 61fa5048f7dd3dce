"""The outbox: notices are written with their events, claimed under a lease, and deleted once they are delivered.

A row only points at its event, so the outbox holds nothing that a user wrote.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from callgate.ledger import notices, queries
from callgate.ledger.rows import CallRow, EventRow
from callgate.ledger.sql import Statement, Transaction
from callgate.ledger.state import LedgerState

_ONE = "WHERE run_id = ? AND position = ? AND receiver_id = ?"


class Notice(NamedTuple):
    """A claimed notice, with all that is needed to send it."""

    receiver_id: str
    event: EventRow
    call: CallRow | None
    """The event's call as it is now. An alert has none."""
    is_unknown_again: bool
    """Whether the event says for a further time that the call is unknown, as after a retry."""
    failures: int
    claimed_at: float

    @property
    def key(self) -> tuple[str, int, str]:
        return self.event.run_id, self.event.position, self.receiver_id


def type_of(event: EventRow) -> str | None:
    """Return the type of the notice that an audit event causes, if it causes one."""
    if event.kind == "call" and event.outcome in ("waiting", "unknown"):
        return f"call.{event.outcome}"
    return "alert.raised" if event.kind == "alert" else None


def write(tx: Transaction, state: LedgerState) -> None:
    """Queue the notices of a transaction's events, to be sent to the database with its COMMIT."""
    for event in state.events:
        kind = type_of(event)
        if kind == "call.waiting" and state.calls[event.call_id or ""].state != "waiting":
            continue  # An approval with changes only passes through that state.
        if kind:
            tx.queue(notices.add_for_all(event.run_id, event.position, event.time))
        elif event.kind == "purge":
            tx.queue(Statement("DELETE FROM callgate_notices WHERE run_id = ?", [event.run_id]))


def seconds_until_due(tx: Transaction, receiver_id: str) -> float:
    first = "SELECT min(due_at) FROM callgate_notices WHERE receiver_id = r.id"
    sql = f"SELECT {tx.clock}, resume_at, ({first}) FROM callgate_receivers r WHERE id = ? AND disabled = 0"
    for now, resume_at, due_at in tx.tuples(sql, receiver_id):
        if due_at is not None:
            return float(max(due_at, resume_at) - now)
    return math.inf


def claim(tx: Transaction, receiver_id: str, owner: str, seconds: float, count: int, due_by: float) -> list[Notice]:
    """Lease up to `count` notices that were due by that time, unless their receiver is disabled or needs a rest."""
    due = tx.tuples(
        "SELECT run_id, position, failures FROM callgate_notices WHERE receiver_id = ? AND due_at <= ? "
        "AND EXISTS (SELECT 1 FROM callgate_receivers WHERE id = ? AND disabled = 0 AND resume_at <= ?) "
        "ORDER BY due_at LIMIT ?",
        *(receiver_id, due_by, receiver_id, tx.now, count),
    )
    claimed = []
    for run_id, position, failures in due:
        key = run_id, position, receiver_id
        if event := tx.row(EventRow, "WHERE run_id = ? AND position = ?", run_id, position):
            tx.queue(
                Statement(f"UPDATE callgate_notices SET owner = ?, due_at = ? {_ONE}", [owner, tx.now + seconds, *key])
            )
            call = queries.call(tx, event.call_id) if event.kind == "call" and event.call_id else None
            claimed.append(Notice(receiver_id, event, call, _is_unknown_again(tx, event), failures, tx.now))
        else:  # The audit log has been tampered with, which `audit verify` reports.
            tx.queue(Statement(f"DELETE FROM callgate_notices {_ONE}", key))
    return claimed


def renew(tx: Transaction, held: Iterable[Notice], owner: str, seconds: float) -> None:
    sql = f"UPDATE callgate_notices SET due_at = {tx.clock} + ? {_ONE} AND owner = ?"
    tx.queue(*(Statement(sql, [seconds, *notice.key, owner]) for notice in held))


def put_back(tx: Transaction, notice: Notice, owner: str, wait: float = 0, *, has_failed: bool = False) -> None:
    """End a lease, and have the notice tried again after `wait` seconds."""
    sql = f"UPDATE callgate_notices SET owner = NULL, due_at = ?, failures = failures + ? {_ONE} AND owner = ?"
    tx.queue(Statement(sql, [tx.now + wait, int(has_failed), *notice.key, owner]))


def drop(tx: Transaction, notice: Notice) -> None:
    tx.queue(Statement(f"DELETE FROM callgate_notices {_ONE}", notice.key))


def record_delivery(tx: Transaction, notice: Notice) -> None:
    drop(tx, notice)
    tx.queue(Statement("UPDATE callgate_receivers SET failing = 0 WHERE id = ? AND failing = 1", [notice.receiver_id]))


def record_failure(tx: Transaction, notice: Notice, error: str, *, rest: float, disables: bool, gives_up: bool) -> None:
    """Note a failure against the notice's receiver, which is then sent nothing for `rest` seconds."""
    sql = (
        "UPDATE callgate_receivers SET failing = 1, failed_at = ?, last_error = ?, given_up = given_up + ?, "
        "resume_at = CASE WHEN resume_at > ? THEN resume_at ELSE ? END, disabled = ? WHERE id = ? AND disabled = 0"
    )
    resume_at = tx.now + rest if rest else 0.0
    tx.queue(Statement(sql, [tx.now, error, int(gives_up), resume_at, resume_at, int(disables), notice.receiver_id]))


def _is_unknown_again(tx: Transaction, event: EventRow) -> bool:
    same = "run_id = ? AND position < ? AND call_id = ? AND kind = 'call' AND outcome = 'unknown'"
    earlier = f"SELECT 1 FROM callgate_events WHERE {same} LIMIT 1"
    return event.outcome == "unknown" and bool(tx.value(earlier, event.run_id, event.position, event.call_id))
