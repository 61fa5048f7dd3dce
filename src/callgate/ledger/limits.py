"""Loading how much of each limit is used. The ledger's calls are the count, so a new limit sees the past too."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from callgate.jsontext import dumps, loads
from callgate.ledger.queries import COUNTED, OPEN
from callgate.ledger.sql import Statement, Transaction
from callgate.ledger.state import ConversationKey, LedgerState, LimitKey, Needs, amount_of

_HERE = "tenant = ? AND conversation = ?"
_ACTOR = "(SELECT actor FROM callgate_runs WHERE callgate_runs.id = run_id)"
_LACKS_AMOUNT = "(amounts IS NULL OR replace(amounts, ?, '') = amounts) AND arguments IS NOT NULL"


def shared_locks(key: ConversationKey, needs: Needs) -> set[str]:
    """Name the locks of the limits that other users count against too."""
    scopes = {"tenant": key.tenant, "all": ""}
    return {f"limit\n{limit.tool}\n{scopes[limit.per]}" for limit in needs.limits if limit.per in scopes}


def queries(tx: Transaction, key: ConversationKey, needs: Needs) -> Iterator[tuple[Any, Statement]]:
    """Yield each query, under the name by which `add_use` takes its rows."""
    for limit in needs.limits:
        counted, values = _counted(tx, key, limit)
        run_id, amounts = "run_id" if limit.per == "run" else "NULL", "amounts" if limit.sum else "NULL"
        columns = ", ".join(column for column in (run_id, amounts) if column != "NULL")
        groups = f"GROUP BY {columns}" if columns else ""
        yield limit, Statement(f"SELECT {run_id}, {amounts}, count(*) {counted} {groups}", values)
        if limit.sum:
            sql = f"SELECT {run_id}, id, amounts, arguments, {_ACTOR} {counted} AND {_LACKS_AMOUNT}"
            yield ("unmeasured", limit), Statement(sql, [*values, f"{dumps(limit.sum)}:"])


def add_use(state: LedgerState, needs: Needs, found: dict[Any, list[Any]]) -> None:
    """Fill in `state.used`, and measure the calls that ran before a `sum` limit was written."""
    for limit, measure in needs.limits.items():
        approved_runs = (call.run_id for call in state.calls_in("approved"))
        used = dict.fromkeys([limit.run_id, *approved_runs] if limit.per == "run" else [None], Decimal(0))
        for run_id, amounts, count in found[limit]:
            if run_id in used:
                used[run_id] += count * amount_of(limit, amounts)
        for run_id, call_id, amounts, arguments, actor in found.get(("unmeasured", limit), ()):
            if run_id in used and limit.sum:
                used[run_id] += (amount := measure(arguments, actor))
                state.measured.setdefault(call_id, loads(amounts or "{}"))[limit.sum] = str(amount)
        state.used |= {limit._replace(run_id=run_id): total for run_id, total in used.items()}


def store_measured(state: LedgerState) -> Iterator[Statement]:
    """Yield the statements that keep what was measured, so that no later call measures it again."""
    for call_id in sorted(state.measured):
        yield Statement("UPDATE callgate_calls SET amounts = ? WHERE id = ?", [dumps(state.measured[call_id]), call_id])


def _counted(tx: Transaction, key: ConversationKey, limit: LimitKey) -> Statement:
    """Return the FROM and WHERE clauses for the calls that count against a limit."""
    here = key.tenant, key.conversation
    # An approved call that runs in a new call's place counts in its own run.
    approved = f"SELECT run_id FROM callgate_calls WHERE {_HERE} AND {OPEN} AND state = 'approved'"
    # For a run or a conversation, `|| ''` keeps the planner off the index that spans all of a tool's calls.
    scopes: dict[str, tuple[str, list[Any]]] = {
        "run": (f"run_id IN (SELECT ? UNION ALL {approved}) AND tool || '' = ?", [limit.run_id, *here]),
        "conversation": (f"{_HERE} AND tool || '' = ?", [*here]),
        "user": ("tenant = ? AND user_id = ? AND tool = ?", [key.tenant, key.user_id]),
        "tenant": ("tenant = ? AND tool = ?", [key.tenant]),
        "all": ("tool = ?", []),
    }
    scope, values = scopes[limit.per]
    values = [*values, limit.tool]
    if limit.window is not None:
        scope, values = f"{scope} AND started_at > {tx.clock} - ?", [*values, limit.window]
    return Statement(f"FROM callgate_calls WHERE {scope} AND {COUNTED}", values)
