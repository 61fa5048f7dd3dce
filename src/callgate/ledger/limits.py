"""Loading how much of each limit is used. The ledger's calls are the count, so a new limit sees the past too."""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from callgate.jsontext import dumps, loads
from callgate.ledger.queries import COUNTED, HERE, OPEN
from callgate.ledger.sql import Statement, Transaction
from callgate.ledger.state import ConversationKey, LedgerState, LimitKey, Needs

_PAGE = 5000
_ACTOR = "(SELECT actor FROM callgate_runs WHERE callgate_runs.id = run_id)"
_AMOUNTS = "coalesce(amounts, CASE WHEN arguments IS NOT NULL THEN '{}' END)"
_LACKS_AMOUNT = "(amounts IS NULL OR replace(amounts, ?, '') = amounts) AND arguments IS NOT NULL"


def shared_locks(key: ConversationKey, needs: Needs) -> set[str]:
    """Name the locks of the limits that other users count against too."""
    scopes = {"tenant": key.tenant, "all": ""}
    return {f"limit\n{limit.tool}\n{scopes[limit.per]}" for limit in needs.limits if limit.per in scopes}


def queries(tx: Transaction, key: ConversationKey, needs: Needs) -> Iterator[tuple[Any, Statement]]:
    """Yield each query, under the name by which `add_use` takes its rows."""
    for limit in needs.limits:
        counted, values = _counted(tx, key, limit)
        run_id, groups = ("run_id", "GROUP BY run_id") if limit.per == "run" else ("NULL", "")
        # One text with all amounts costs far less to read than a row for each.
        use = f"{tx.dialect.join_texts}({_AMOUNTS}, ',')" if limit.sum else "count(*)"
        yield limit, Statement(f"SELECT {run_id}, {use} {counted} {groups}", values)


def add_use(
    tx: Transaction,
    key: ConversationKey,
    needs: Needs,
    state: LedgerState,
    found: dict[Any, list[Any]],
    *,
    in_pages: bool,
) -> None:
    """Fill in `state.used`. Calls that ran before a `sum` limit was written take one more round trip, once."""
    for limit, measure in needs.limits.items():
        approved_runs = (call.run_id for call in state.calls_in("approved"))
        used = defaultdict[str | None, Decimal](Decimal)
        has_unmeasured = False
        for run_id, use in found[limit]:
            amounts = [each.get(limit.sum) for each in loads(f"[{use or ''}]")] if limit.sum else [use]
            used[run_id] += sum(map(Decimal, filter(None, amounts)))
            has_unmeasured |= None in amounts
        rows = _unmeasured(tx, key, limit, in_pages=in_pages) if has_unmeasured else []
        state.has_more_to_measure |= in_pages and len(rows) == _PAGE
        for run_id, call_id, amounts, arguments, actor in rows:
            used[run_id if limit.per == "run" else None] += (amount := measure(arguments, actor))
            state.measured.setdefault(call_id, loads(amounts or "{}"))[limit.sum or ""] = str(amount)
        for run_id in [limit.run_id, *approved_runs] if limit.per == "run" else [None]:
            state.used[limit._replace(run_id=run_id)] = used[run_id]


def store_measured(state: LedgerState) -> Iterator[Statement]:
    """Yield the statements that keep what was measured, so that no later call measures it again."""
    for call_id in sorted(state.measured):
        yield Statement("UPDATE callgate_calls SET amounts = ? WHERE id = ?", [dumps(state.measured[call_id]), call_id])


def _unmeasured(tx: Transaction, key: ConversationKey, limit: LimitKey, *, in_pages: bool) -> list[Any]:
    counted, values = _counted(tx, key, limit)
    sql = f"SELECT run_id, id, amounts, arguments, {_ACTOR} {counted} AND {_LACKS_AMOUNT}"
    return tx.tuples(sql + f" LIMIT {_PAGE}" * in_pages, *values, _name_in_json(limit))


def _name_in_json(limit: LimitKey) -> str:
    return f"{dumps(limit.sum)}:"


def _counted(tx: Transaction, key: ConversationKey, limit: LimitKey) -> Statement:
    """Return the FROM and WHERE clauses for the calls that count against a limit."""
    here = key.tenant, key.conversation
    # An approved call that runs in a new call's place counts in its own run.
    approved = f"SELECT run_id FROM callgate_calls WHERE {HERE} AND {OPEN} AND state = 'approved'"
    # For a run or a conversation, `|| ''` keeps the planner off the index that spans all of a tool's calls.
    scopes: dict[str, tuple[str, list[Any]]] = {
        "run": (f"run_id IN (SELECT ? UNION ALL {approved}) AND tool || '' = ?", [limit.run_id, *here]),
        "conversation": (f"{HERE} AND tool || '' = ?", [*here]),
        "user": ("tenant = ? AND user_id = ? AND tool = ?", [key.tenant, key.user_id]),
        "tenant": ("tenant = ? AND tool = ?", [key.tenant]),
        "all": ("tool = ?", []),
    }
    scope, values = scopes[limit.per]
    values = [*values, limit.tool]
    if limit.window is not None:
        scope, values = f"{scope} AND started_at > {tx.clock} - ?", [*values, limit.window]
    return Statement(f"FROM callgate_calls WHERE {scope} AND {COUNTED}", values)
