"""Summing the tokens that requests to models have used, for quotas and for reports."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from callgate.ledger.queries import where
from callgate.ledger.sql import Statement, Transaction

_SETTLE_SECONDS = 30.0
"""A row has the time at which its transaction began. No transaction lasts this long, so no older row is yet to come."""
_RECOUNT_SECONDS = 3600.0
"""How often a sum is counted anew, which mends it after a clock was set back or rows were deleted by hand."""
_MAX_SUMS = 10_000
_TOTAL = "SELECT coalesce(sum(input_tokens + output_tokens), 0) FROM callgate_tokens"


class Scope(NamedTuple):
    """Whose tokens to sum, and for how many seconds back. None stands for all."""

    tenant: str | None
    user_id: str | None
    window: float | None

    def start(self, now: float) -> float:
        return now - self.window if self.window else 0.0


class _Settled(NamedTuple):
    """The sum of a scope's rows with `start < created_at <= end`."""

    start: float
    end: float
    tokens: int
    counted_at: float
    """When it was last summed from nothing."""


class RunningTotals:
    """Keeps the sum of each window's settled part, and so reads only the rows that have entered or left it since.

    A kept sum is a fact about the ledger that is replaced whole, so threads need no lock to share them.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[Scope, _Settled] = OrderedDict()

    def used(self, tx: Transaction, scopes: Sequence[Scope]) -> list[int]:
        """Return the input and output tokens that each scope has used in its window."""
        kept = [self._usable(scope, tx.now) for scope in scopes]
        moves = [_move(scope, old, tx.now) for scope, old in zip(scopes, kept, strict=True)]
        results = tx.send(*(query for _, queries in moves for query in queries))
        sums, used = (int(result.rows[0][0]) for result in results), []
        for scope, old, (settled, _) in zip(scopes, kept, moves, strict=True):
            entered, left, unsettled = next(sums), next(sums), next(sums)
            if old is None or self._kept.get(scope) is old:  # Otherwise this could replace a new count.
                self._keep(scope, settled._replace(tokens=settled.tokens + entered - left))
            used.append(settled.tokens + entered - left + unsettled)
        return used

    def _usable(self, scope: Scope, now: float) -> _Settled | None:
        """Return the kept sum, or None if this check has to count the whole window."""
        old = self._kept.get(scope)
        if old is None or not scope.start(now) <= old.end < now:
            return None
        if now < old.counted_at + _RECOUNT_SECONDS:
            return old
        self._keep(scope, old._replace(counted_at=now))  # Other checks go on with the old sum meanwhile.
        return None

    def _keep(self, scope: Scope, settled: _Settled) -> None:
        self._kept.pop(scope, None)
        self._kept[scope] = settled
        if len(self._kept) > _MAX_SUMS:
            self._kept.popitem(last=False)


def _tenant_is(*, by_time: bool) -> str:
    """Return the condition on the tenant. `|| ''` keeps the planner from reading all of that tenant's rows."""
    return "tenant || '' = ?" if by_time else "tenant = ?"


def _move(scope: Scope, kept: _Settled | None, now: float) -> tuple[_Settled, list[Statement]]:
    """Return the settled part's new bounds with its old sum, and the queries that bring the sum up to date."""
    old = kept or _Settled(scope.start(now), scope.start(now), 0, now)
    # Another thread may have read the clock after this one.
    start, end = max(old.start, scope.start(now)), max(old.end, now - _SETTLE_SECONDS)
    entered = _sum(scope, old.end, end, is_short=kept is not None)
    return old._replace(start=start, end=end), [entered, _sum(scope, old.start, start), _sum(scope, end, None)]


def _sum(scope: Scope, start: float, end: float | None, *, is_short: bool = True) -> Statement:
    tenant = _tenant_is(by_time=is_short and scope.user_id is None)
    filters = {tenant: scope.tenant, "user_id = ?": scope.user_id, "created_at > ?": start, "created_at <= ?": end}
    sql, values = where(filters)
    return Statement(f"{_TOTAL} {sql}", values)


class Used(NamedTuple):
    """What one tenant's requests to one model have used. The input includes the cached tokens."""

    tenant: str
    model: str
    requests: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


def by_tenant_and_model(
    tx: Transaction, *, tenant: str | None, user_id: str | None = None, since: float | None, until: float | None = None
) -> list[Used]:
    """Return a period's tokens, the highest total first. A filter that is None lets all rows pass."""
    filters = {"user_id = ?": user_id, "created_at >= ?": since, "created_at < ?": until}
    sql, values = where({_tenant_is(by_time=since is not None and user_id is None): tenant, **filters})
    sums = "count(*), sum(input_tokens), sum(cached_tokens), sum(output_tokens)"
    # The empty text keeps the planner from reading the whole table for the sake of its order.
    found = tx.tuples(f"SELECT tenant || '', model, {sums} FROM callgate_tokens {sql} GROUP BY 1, 2", *values)
    used = (Used(tenant, model, *map(int, numbers)) for tenant, model, *numbers in found)
    return sorted(used, key=lambda each: (-each.total_tokens, each))


def total_of(used: Sequence[Used]) -> Used:
    return Used("", "", *(sum(getattr(each, name) for each in used) for name in Used._fields[2:]))


def start_of_latest(tx: Transaction, since: float, requests: int) -> float:
    """Return `since`, or a later time if more than this many requests have come since then."""
    sql = "SELECT created_at FROM callgate_tokens WHERE created_at >= ? ORDER BY created_at DESC LIMIT 1 OFFSET ?"
    return tx.value(sql, since, requests) or since
