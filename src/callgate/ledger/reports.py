"""The console's queries. Each is for one tenant, and reads a bounded stretch of an index however large the ledger is.

Calls and events have no index for searching, since each one would slow every call. A search walks back from the
newest row a stretch at a time instead, and says where it stopped.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from callgate.ledger import queries
from callgate.ledger.queries import OPEN, where
from callgate.ledger.rows import CallRow, EventRow, RunRow
from callgate.ledger.sql import Transaction

R = TypeVar("R")
STRETCH = 50_000
"""How many rows one transaction of a search looks at."""
_CONVERSATION_STRETCH = 2000
_SKEW = 60.0
"""Events are numbered in the order of their times, give or take a transaction's wait for a lock."""
_SEARCHED = ("request_id", "conversation", "user_id", "run_id", "call_id", "tool", "rule", "approver", "ip")
_TEXT = " || ' ' || ".join(f"coalesce({column}, '')" for column in (*_SEARCHED, "arguments", "reason"))


class Pending(NamedTuple):
    """Enough of a waiting or unknown call to tell whose it is to answer."""

    id: str
    state: str
    user_id: str
    asks: str | None
    expires_at: float | None


class Move(NamedTuple):
    """A call's change of state."""

    call_id: str
    tool: str
    state: str
    time: float
    seconds: float | None


class Observed(NamedTuple):
    """How many calls a rule or a limit with `observe` would have denied, or asked about."""

    rule: str
    action: str
    calls: int


@dataclass(frozen=True, slots=True)
class Stretch(Generic[R]):
    """What one transaction of a search found, newest first."""

    rows: list[R]
    cursor: float | None = None
    """Where to go on. None at the end."""
    reached: float | None = None
    """The time that the search has gone back to."""


def pending(tx: Transaction, tenant: str) -> list[Pending]:
    """Return a tenant's waiting and unknown calls, oldest first."""
    # Sorted here: an ORDER BY would tempt the planner away from the index of open calls.
    sql = f"SELECT created_at, position, {', '.join(Pending._fields)} FROM callgate_calls WHERE {OPEN} AND tenant = ?"
    found = (Pending(*row[2:]) for row in sorted(tx.tuples(sql, tenant), key=lambda row: row[:3]))
    return [call for call in found if call.state in ("waiting", "unknown")]


def untrusted_before(tx: Transaction, call: CallRow, limit: int) -> tuple[list[CallRow], int]:
    """Return the first and the latest untrusted results before `call`, and how many others there are."""
    if call.untrusted is None:
        return [], 0
    select = "SELECT created_at, position, id, taints FROM callgate_calls WHERE"
    here = call.tenant, call.conversation
    found = tx.tuples(f"{select} tenant = ? AND conversation = ? LIMIT ?", *here, _CONVERSATION_STRETCH)
    # A standing conversation may be longer than that. Its first such result and this run's matter most.
    conversation = queries.conversation(tx, *here)
    found += tx.tuples(f"{select} id = ?", conversation.untrusted_call if conversation else None)
    found += tx.tuples(f"{select} run_id = ? ORDER BY position DESC LIMIT ?", call.run_id, _CONVERSATION_STRETCH)
    ids = [row[2] for row in sorted(set(found)) if row[3] and row[0] <= call.created_at and row[2] != call.id]
    earlier = [queries.call(tx, call_id) for call_id in ids[:1] + ids[1:][1 - limit :]]
    # The results of its own reply came after the model had proposed it.
    read = [row for row in earlier if not (call.step and (row.run_id, row.step) == (call.run_id, call.step))]
    return read, len(ids) - len(earlier)


def last_calls(tx: Transaction, run_id: str, limit: int) -> list[CallRow]:
    return tx.rows(CallRow, "WHERE run_id = ? ORDER BY position DESC LIMIT ?", run_id, limit)[::-1]


def last_events(tx: Transaction, run_id: str, limit: int) -> list[EventRow]:
    return tx.rows(EventRow, "WHERE run_id = ? ORDER BY position DESC LIMIT ?", run_id, limit)[::-1]


def tools_of(tx: Transaction, run_id: str, limit: int) -> list[tuple[str, str]]:
    """Return the tool and state of a run's first calls."""
    return tx.tuples("SELECT tool, state FROM callgate_calls WHERE run_id = ? ORDER BY position LIMIT ?", run_id, limit)


@dataclass(frozen=True, slots=True)
class RunSearch:
    tenant: str
    user: str | None = None
    status: str | None = None

    def stretch(self, tx: Transaction, before: float | None, limit: int) -> Stretch[RunRow]:
        """Search back from the time `before`. Runs that share a time stay on one page, even past `limit`."""
        sql, values = where({"created_at < ?": before})
        sql = f"SELECT created_at FROM callgate_runs {sql} ORDER BY created_at DESC LIMIT 1 OFFSET ?"
        floor = tx.value(sql, *values, STRETCH)
        filters = {"tenant = ?": self.tenant, "user_id = ?": self.user, "status = ?": self.status}
        sql, values = where({**filters, "created_at < ?": before, "created_at >= ?": floor})
        runs = tx.rows(RunRow, f"{sql} ORDER BY created_at DESC LIMIT ?", *values, limit + 1)
        if len(runs) > limit:
            floor = runs[limit - 1].created_at
            runs = tx.rows(RunRow, f"{sql} AND created_at >= ? ORDER BY created_at DESC", *values, floor)
        return Stretch(runs, floor, floor)


@dataclass(frozen=True, slots=True)
class EventSearch:
    tenant: str
    text: str | None = None
    user: str | None = None
    tool: str | None = None
    state: str | None = None
    kind: str | None = None
    run: str | None = None
    since: float | None = None
    until: float | None = None
    rule: str | None = None

    def stretch(self, tx: Transaction, before: float | None, limit: int) -> Stretch[EventRow]:
        """Search back from the event with the id `before`."""
        first, last = self.bounds(tx)
        last = last if before is None else min(last, int(before) - 1)
        floor = first if self.run else max(first, last - STRETCH + 1)
        events = self._between(tx, floor, last, "DESC", limit + 1)
        if len(events) > limit:
            return Stretch(events[:limit], events[limit - 1].id, events[limit - 1].time)
        return Stretch(events, floor, _time_at(tx, floor)) if floor > first else Stretch(events)

    def onward(self, tx: Transaction, first: int, last: int, limit: int) -> tuple[list[EventRow], int]:
        """Return, for an export, the events from the id `first`, oldest first, and the id to go on from."""
        ceiling = last if self.run else min(last, first + STRETCH - 1)
        events = self._between(tx, first, ceiling, "", limit)
        return events, (events[-1].id or 0) + 1 if len(events) == limit else ceiling + 1

    def bounds(self, tx: Transaction) -> tuple[int, int]:
        """Return the lowest and highest id that a match can have."""
        last = _last_id(tx)
        return (
            1 if self.since is None else _first_id_after(tx, self.since - _SKEW, last),
            last if self.until is None else _first_id_after(tx, self.until + _SKEW, last) - 1,
        )

    def _between(self, tx: Transaction, first: int, last: int, order: str, limit: int) -> list[EventRow]:
        filters: dict[str, Any] = {
            "id >= ?": first,
            "id <= ?": last,
            "tenant = ?": self.tenant,
            "user_id = ?": self.user,
            "tool = ?": self.tool,
            "outcome = ?": self.state,
            "kind = ?": self.kind,
            "rule = ?": self.rule,
            "run_id = ?": self.run,
            "time >= ?": self.since,
            "time < ?": self.until,
            f"lower({_TEXT}) LIKE lower(?) ESCAPE '!'": self.text and "%" + re.sub("[!%_]", r"!\g<0>", self.text) + "%",
        }
        sql, values = where(filters)
        column = "position" if self.run else "id"
        return tx.rows(EventRow, f"{sql} ORDER BY {column} {order} LIMIT ?", *values, limit)


def moves_since(tx: Transaction, tenant: str, since: float) -> tuple[list[Move], float]:
    """Return each call's latest move, and the time from which none is missing: `since`, or later if very many."""
    first, since = _start_of_period(tx, since)
    found = tx.tuples(
        "SELECT call_id, tool, outcome, time, seconds FROM callgate_events "
        "WHERE id >= ? AND tenant = ? AND kind = 'call' AND time >= ? ORDER BY id DESC LIMIT ?",
        *(first, tenant, since, STRETCH),
    )
    latest = {row[0]: row for row in reversed(found)}
    return [Move(*row) for row in latest.values()], found[-1][3] if len(found) == STRETCH else since


def observed_since(tx: Transaction, tenant: str, since: float) -> list[Observed]:
    """Count the calls that each observing rule or limit would have stopped, the highest count first."""
    first, since = _start_of_period(tx, since)
    found = tx.tuples(
        "SELECT rule, outcome, count(DISTINCT call_id) FROM callgate_events "
        "WHERE id >= ? AND tenant = ? AND kind = 'observed' AND time >= ? GROUP BY rule, outcome",
        *(first, tenant, since),
    )
    return sorted((Observed(*row) for row in found), key=lambda each: (-each.calls, each))


def _start_of_period(tx: Transaction, since: float) -> tuple[int, float]:
    """Return the id and the time from which to read. Both are later than `since` where very many events follow it."""
    last = _last_id(tx)
    first = _first_id_after(tx, since - _SKEW, last)
    if last - first > 5 * STRETCH:
        first = last - 5 * STRETCH
        since = max(since, _time_at(tx, first) or since)
    return first, since


def _last_id(tx: Transaction) -> int:
    return tx.value("SELECT max(id) FROM callgate_events") or 0


def _time_at(tx: Transaction, event_id: int) -> float | None:
    time: float | None = tx.value("SELECT time FROM callgate_events WHERE id >= ? ORDER BY id LIMIT 1", event_id)
    return time


def _first_id_after(tx: Transaction, time: float, last: int) -> int:
    """Find the first event after a time. A binary search of the primary key saves an index on the time."""
    return 1 + bisect_left(range(1, last + 1), time, key=lambda event_id: _time_at(tx, event_id) or time)
