"""Loading how much of each limit is used. The ledger's calls are the count, so a new limit sees the past too."""

import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from callgate.jsontext import dumps, loads
from callgate.ledger.queries import COUNTED, HERE, OPEN_UNDEFERRED
from callgate.ledger.sql import Statement, Transaction, placeholders
from callgate.ledger.state import ConversationKey, LedgerState, LimitKey, Needs, OldCall

_PAGE = 5000
_OLD_CALL = "tool, arguments, (SELECT actor FROM callgate_runs WHERE callgate_runs.id = run_id), facts, started_at"
_AMOUNTS = "coalesce(amounts, CASE WHEN arguments IS NOT NULL THEN '{}' END)"
# The tools that a glob covers may be gone from the gate. This finds their names by skipping through an index.
_TOOLS_LIKE = (
    "WITH RECURSIVE names(name) AS (SELECT min(tool) FROM callgate_calls UNION ALL "
    "SELECT (SELECT min(tool) FROM callgate_calls WHERE tool > name) FROM names WHERE name IS NOT NULL) "
    "SELECT name FROM names WHERE "
)


def shared_locks(key: ConversationKey, needs: Needs) -> set[str]:
    """Name the locks of the limits that other users count against too."""
    scopes = {"tenant": key.tenant, "all": ""}
    shared = (limit for limit in needs.limits if limit.per in scopes)
    return {"\n".join(["limit", *limit.tools, *limit.globs, scopes[limit.per]]) for limit in shared}


def queries(tx: Transaction, key: ConversationKey, needs: Needs) -> Iterator[tuple[Any, Statement]]:
    """Yield each query, under the name by which `add_use` takes its rows."""
    for limit in needs.limits:
        counted, values = _counted(tx, key, limit)
        columns = ["run_id" if limit.per == "run" else "NULL", "tool" if limit.globs else "NULL"]
        groups = ", ".join(column for column in columns if column != "NULL")
        # One text with all amounts costs far less to read than a row for each.
        use = f"{tx.dialect.join_texts}({_AMOUNTS}, ',')" if limit.measures else "count(*)"
        yield limit, Statement(f"SELECT {', '.join(columns)}, {use} {counted} {groups and 'GROUP BY'} {groups}", values)


def add_use(
    tx: Transaction,
    key: ConversationKey,
    needs: Needs,
    state: LedgerState,
    found: dict[Any, list[Any]],
    *,
    in_pages: bool,
) -> None:
    """Fill in `state.used`. Calls that ran before a `sum` or a `by` was written take one more round trip, once."""
    for limit, measure in needs.limits.items():
        approved_runs = (call.run_id for call in state.calls_in("approved"))
        used, measures = defaultdict[str | None, Decimal](Decimal), limit.measures
        to_measure: set[str] = set()
        for run_id, tool, use in found[limit]:
            if tool and not limit.covers(tool):
                continue
            if not measures:
                used[run_id] += use
                continue
            calls = loads(f"[{use or ''}]")
            measured = [amounts for amounts in calls if amounts.keys() >= measures]
            used[run_id] += sum(map(limit.amount_of, measured))
            if len(measured) < len(calls):
                to_measure.update([tool] if tool else limit.tools)
        unmeasured = limit._replace(tools=tuple(to_measure), globs=())
        rows = _unmeasured(tx, key, unmeasured, in_pages=in_pages) if to_measure else []
        state.has_more_to_measure |= in_pages and len(rows) == _PAGE
        for run_id, call_id, stored, *old_call in rows:
            amounts = state.measured.setdefault(call_id, loads(stored or "{}"))
            amounts |= measure(OldCall(*old_call)) | amounts
            used[run_id if limit.per == "run" else None] += limit.amount_of(amounts)
        for run_id in [limit.run_id, *approved_runs] if limit.per == "run" else [None]:
            state.used[limit._replace(run_id=run_id)] = used[run_id]


def store_measured(state: LedgerState) -> Iterator[Statement]:
    """Yield the statements that keep what was measured, so that no later call measures it again."""
    for call_id in sorted(state.measured):
        yield Statement("UPDATE callgate_calls SET amounts = ? WHERE id = ?", [dumps(state.measured[call_id]), call_id])


def _unmeasured(tx: Transaction, key: ConversationKey, limit: LimitKey, *, in_pages: bool) -> list[Any]:
    counted, values = _counted(tx, key, limit)
    lacks = " OR ".join(["amounts IS NULL", *["replace(amounts, ?, '') = amounts"] * len(limit.measures)])
    sql = f"SELECT run_id, id, amounts, {_OLD_CALL} {counted} AND ({lacks}) AND arguments IS NOT NULL"
    return tx.tuples(sql + f" LIMIT {_PAGE}" * in_pages, *values, *(f"{dumps(name)}:" for name in limit.measures))


def _counted(tx: Transaction, key: ConversationKey, limit: LimitKey) -> Statement:
    """Return the FROM and WHERE clauses for the calls that count against a limit. A glob may give too many."""
    here = key.tenant, key.conversation
    # An approved call that runs in a new call's place counts in its own run.
    approved = f"SELECT run_id FROM callgate_calls WHERE {HERE} AND {OPEN_UNDEFERRED} AND state = 'approved'"
    # `|| ''` keeps the planner off an index that spans all of a tool's calls, or all of a tenant's.
    scopes: dict[str, tuple[str, list[Any]]] = {
        "run": (f"run_id IN (SELECT ? UNION ALL {approved}) AND tool || ''", [limit.run_id, *here]),
        "conversation": (f"{HERE} AND tool || ''", [*here]),
        "user": ("tenant = ? AND user_id = ? AND tool", [key.tenant, key.user_id]),
        "tenant": ("tenant || '' = ? AND tool", [key.tenant]),
        "all": ("tool", []),
    }
    scope, values = scopes[limit.per]
    tools = placeholders(len(limit.tools))
    if limit.globs:
        tools = _TOOLS_LIKE + " OR ".join(["name = ?"] * len(limit.tools) + ["name LIKE ?"] * len(limit.globs))
    scope, values = f"{scope} IN ({tools})", [*values, *limit.tools, *map(_like, limit.globs)]
    if limit.window is not None:
        scope, values = f"{scope} AND started_at > {tx.clock} - ?", [*values, limit.window]
    return Statement(f"FROM callgate_calls WHERE {scope} AND {COUNTED}", values)


def _like(glob: str) -> str:
    """Return a LIKE pattern that matches all that the glob does, and perhaps more."""
    return re.sub(r"\[.*\]|[*?\\]", "%", glob)
