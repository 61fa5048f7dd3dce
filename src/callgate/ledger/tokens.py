"""Summing the tokens that requests to models have used, for quotas and for reports."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from callgate.ledger.queries import where
from callgate.ledger.sql import Statement, Transaction

_SETTLE_SECONDS = 30.0
"""A row has the time at which its transaction began. No transaction lasts this long, so no older row is yet to come."""
_RECOUNT_SECONDS = 3600.0
"""A kept sum is this old at most, which also mends it after a clock was set back or rows were deleted by hand."""
_MAX_SUMS = 10_000
_TOTAL = "SELECT coalesce(sum(input_tokens + output_tokens), 0) FROM callgate_tokens"


class Scope(NamedTuple):
    """Whose tokens to sum, and for how many seconds back. None stands for all."""

    tenant: str | None
    user_id: str | None
    window: float | None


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
        moves = [self._move(scope, tx.now) for scope in scopes]
        results = tx.send(*(query for _, queries in moves for query in queries))
        sums, used = (int(result.rows[0][0]) for result in results), []
        for scope, (settled, _) in zip(scopes, moves, strict=True):
            entered, left, unsettled = next(sums), next(sums), next(sums)
            self._keep(scope, settled._replace(tokens=settled.tokens + entered - left))
            used.append(settled.tokens + entered - left + unsettled)
        return used

    def _move(self, scope: Scope, now: float) -> tuple[_Settled, list[Statement]]:
        """Return the settled part's new bounds with its old sum, and the queries that bring the sum up to date."""
        start = now - scope.window if scope.window else 0.0
        old = self._kept.get(scope)
        if old and start <= old.end < now < old.counted_at + _RECOUNT_SECONDS:
            start, is_new = max(start, old.start), False  # Another thread may have read the clock after this one.
        else:
            old, is_new = _Settled(start, start, 0, now), True
        end = max(old.end, now - _SETTLE_SECONDS)
        entered = _sum(scope, old.end, end, is_short=not is_new)
        return old._replace(start=start, end=end), [entered, _sum(scope, old.start, start), _sum(scope, end, None)]

    def _keep(self, scope: Scope, settled: _Settled) -> None:
        self._kept.pop(scope, None)
        self._kept[scope] = settled
        if len(self._kept) > _MAX_SUMS:
            self._kept.popitem(last=False)


def _sum(scope: Scope, start: float, end: float | None, *, is_short: bool = True) -> Statement:
    # For a short period, `|| ''` keeps the planner off the primary key, where it would read all of a tenant's rows.
    tenant = "tenant || '' = ?" if is_short and scope.user_id is None else "tenant = ?"
    filters = {tenant: scope.tenant, "user_id = ?": scope.user_id, "created_at > ?": start, "created_at <= ?": end}
    sql, values = where(filters)
    return Statement(f"{_TOTAL} {sql}", values)
