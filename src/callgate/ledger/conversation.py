"""Loading one conversation under its user's lock, and committing what changed. Each takes one round trip.

The user's lock covers their conversations, runs, calls, own limits and alert count. Whatever users share has a lock
of its own. Every transaction takes its locks in one order: user, conversation, keys and limits by name, breakers by
tool. The reads are separate statements after the locks, since a statement sees only what was committed as it began.
"""

from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from callgate.errors import Conflict, NotPermitted
from callgate.ledger import files, limits, outbox, sources, vouching
from callgate.ledger.chain import ChainKeys
from callgate.ledger.queries import CONVERSATION, HERE, HOLDS_EXCLUSIVE, HOLDS_KEY, OPEN_UNDEFERRED, PAUSED
from callgate.ledger.rows import BreakerRow, CallRow, ConversationRow, MessageRow, PauseRow, Row, RunRow, UserRow
from callgate.ledger.sql import Statement, Transaction, changed_columns, delete, insert, placeholders, select, update
from callgate.ledger.state import KEY_HOLDING_STATES, ConversationKey, LedgerState, Needs

R = TypeVar("R", bound=Row)
_LAST_RUN = f"(SELECT run_id {CONVERSATION})"
_LAST_MESSAGE = f"WHERE {HERE} ORDER BY position DESC LIMIT 1"
_ENDED_WRITE = "effect = 'write' AND state IN ('done', 'no_effect', 'rejected')"
_STARTED_WRITE = "effect = 'write' AND state IN ('running', 'unknown')"
_UNCOLLECTED = (
    "uncollected = 1 AND (coalesce(asked_at, deferred_until) IS NOT NULL OR effect = 'write' AND attempts > 0)"
)
_MOST_TERMS = 400  # SQLite refuses a UNION of more than 500.
_OR_LOCK_BREAKER = "ON CONFLICT (tenant, tool) DO UPDATE SET failures = callgate_breakers.failures"
"""The update changes nothing, but it locks the row, so that nobody deletes it before it is read."""


def load(
    tx: Transaction, key: ConversationKey, needs: Needs, *, lock: bool = True, in_pages: bool = False
) -> LedgerState:
    """Read all that `needs` names. Without `lock`, the state may be looked at but not committed.

    With `in_pages`, the caller commits and loads again for as long as the state `has_more_to_measure`.
    """
    queries: dict[Any, Statement] = {}
    if lock:
        tx.lock([f"user\n{key.tenant}\n{key.user_id}"])
        tx.lock([f"conversation\n{key.tenant}\n{key.conversation}"])  # Two users may both name a new one.
        tx.lock({*needs.business_keys, *needs.plain_keys, *needs.exclusive_keys, *limits.shared_locks(key, needs)})
        tx.lock(["pauses"] * needs.changes_pauses)
    one_breaker = select(BreakerRow, "WHERE tenant = ? AND tool = ?" + (tx.dialect.for_update if lock else ""))
    for tool in sorted(needs.breakers | needs.new_breakers):
        if tool in needs.new_breakers:
            queries["new breaker", tool] = insert(BreakerRow(key.tenant, tool, 0, 0.0), _OR_LOCK_BREAKER)
        queries["breaker", tool] = Statement(one_breaker, [key.tenant, tool])
    queries.update(_queries(tx, key, needs))
    results = tx.send(*queries.values())
    found = {name: result.rows for name, result in zip(queries, results, strict=True)}
    state = _state_from(key, needs, found)
    limits.add_use(tx, key, needs, state, found, in_pages=in_pages)
    sources.add_to(state, found)
    return state


def commit(tx: Transaction, state: LedgerState, keys: ChainKeys) -> None:
    """Queue every change, to be sent with the transaction's COMMIT. The locks ensure that no row has changed."""
    vouching.vouch(state, keys)
    for event in state.events:
        run = state.runs[event.run_id]
        keys.sign(event, run.head)
        run.head = event.hash
    tx.queue(*limits.store_measured(state))
    # A write that has given up its business key must be stored before the write that takes it.
    for row, loaded in sorted(state.loaded, key=lambda pair: getattr(pair[0], "state", "") in KEY_HOLDING_STATES):
        if isinstance(row, BreakerRow) and not row.failures:
            tx.queue(delete(row))
        elif columns := changed_columns(row, loaded):
            tx.queue(update(row, *columns))
    tx.queue(*map(delete, state.removed), *map(insert, [*state.added, *state.events]), *files.store(state))
    outbox.write(tx, state)
    if state.events:  # An event's hash covers its time and its salt, so no other transaction can have stored it.
        last, sql = state.events[-1], "SELECT 1 FROM callgate_events WHERE run_id = ? AND position = ? AND hash = ?"
        tx.receipt = Statement(sql, [last.run_id, last.position, last.hash])


def _queries(tx: Transaction, key: ConversationKey, needs: Needs) -> Iterator[tuple[Any, Statement]]:
    """Yield each query of a load, under the name by which `_state_from` takes its rows."""
    here = key.tenant, key.conversation
    yield "now", Statement(f"SELECT {tx.clock}")
    yield "user", Statement(select(UserRow, "WHERE tenant = ? AND id = ?"), [key.tenant, key.user_id])
    yield "conversation", Statement(select(ConversationRow, "WHERE tenant = ? AND id = ?"), here)
    open_calls = f"FROM callgate_calls WHERE {HERE} AND {OPEN_UNDEFERRED}"
    yield "open_counts", Statement(f"SELECT run_id, state, count(*) {open_calls} GROUP BY run_id, state", here)

    calls = list(_call_conditions(tx, key, needs))
    if calls:
        yield "calls", _union([Statement(select(CallRow, f"WHERE {sql}"), values) for sql, values in calls])
    run_ids = [Statement(f"SELECT run_id FROM callgate_calls WHERE {sql}", values) for sql, values in calls]
    if run_ids := [*run_ids, *_run_ids(here, needs)]:
        sql, values = _union(run_ids)
        yield "runs", Statement(select(RunRow, f"WHERE id IN ({sql})"), values)

    yield from limits.queries(tx, key, needs)
    yield from sources.queries(tx, key, needs)
    if needs.pauses:
        yield "pauses", Statement(select(PauseRow, f"WHERE {PAUSED}"), [key.tenant])
    if ids := needs.provider_ids:
        sql = f"SELECT provider_id FROM callgate_calls WHERE {HERE} AND provider_id IN {_list(ids)}"
        yield "provider_ids", Statement(sql, [*here, *ids])
    if needs.messages:
        where = f"WHERE {HERE} AND position >= (SELECT start {CONVERSATION}) ORDER BY position"
        yield "messages", Statement(select(MessageRow, where), here * 2)
    elif needs.last_message:
        yield "messages", Statement(select(MessageRow, _LAST_MESSAGE), here)


def _run_ids(here: tuple[str, str], needs: Needs) -> Iterator[Statement]:
    for run_id in needs.runs:
        yield Statement("SELECT ?", [run_id])
    for digest in needs.runs_ended_by:
        yield Statement("SELECT id FROM callgate_runs WHERE door = 'loop' AND message_digest = ?", [digest])
    if needs.last_run:
        yield Statement(f"SELECT {_LAST_RUN}", here)


def _call_conditions(tx: Transaction, key: ConversationKey, needs: Needs) -> Iterator[Statement]:
    """Yield a condition for each kind of call that is needed. An index serves each."""
    here, open_here = (key.tenant, key.conversation), f"{HERE} AND {OPEN_UNDEFERRED}"
    decided_here = f"{open_here} AND state IN ('waiting', 'approved', 'running', 'unknown')"
    if ids := list(needs.calls):
        repeated = f"SELECT repeats FROM callgate_calls WHERE id IN {_list(ids)}"
        yield Statement(f"id IN {_list(ids)}", ids)
        yield Statement(f"id IN ({repeated})", ids)
    for call_id in needs.repeats_of:
        yield Statement("repeats = ?", [call_id])
    for run_id in needs.calls_of_runs:
        yield Statement("run_id = ?", [run_id])
    for run_and_reply in needs.writes_of_replies:
        writes = "run_id = ? AND reply = ? AND effect = 'write'"
        yield Statement(writes, run_and_reply)
        yield Statement(f"id IN (SELECT repeats FROM callgate_calls WHERE {writes})", run_and_reply)
    if states := needs.calls_in_states:
        yield Statement(f"{open_here} AND state IN {_list(states)}", [*here, *states])
    if needs.untrusted_source:
        yield Statement(f"id = (SELECT untrusted_call {CONVERSATION})", here)

    if fingerprints := needs.open_fingerprints:
        yield Statement(f"{decided_here} AND fingerprint IN {_list(fingerprints)}", [*here, *fingerprints])
        originals = f"original_fingerprint IN {_list(fingerprints)} AND original_fingerprint IS NOT NULL"
        yield Statement(f"{HERE} AND {originals}", [*here, *fingerprints])
    for (tool, definition), fingerprints in needs.deferred_like.items():
        yield from _calls_like("state = 'deferred'", (*here, tool, definition), fingerprints)
    for tool, definition, fingerprint in needs.uncollected_like:
        yield from _calls_like(_UNCOLLECTED, (*here, tool, definition), [fingerprint])
    if fingerprints := needs.queued_fingerprints:
        queued = (
            f"FROM callgate_calls WHERE {open_here} AND state = 'proposed' AND fingerprint IN {_list(fingerprints)}"
        )
        yield Statement(f"id IN (SELECT min(id) {queued} GROUP BY fingerprint, run_id, reply)", [*here, *fingerprints])
    if fingerprints := needs.unheard_fingerprints:
        unheard = f"{HERE} AND unheard_until IS NOT NULL AND fingerprint IN {_list(fingerprints)}"
        yield Statement(unheard, [*here, *fingerprints])
    for run_id in {run_id for run_id, _ in needs.run_fingerprints}:
        wanted = [fingerprint for run, fingerprint in needs.run_fingerprints if run == run_id]
        yield Statement(f"run_id = ? AND {_ENDED_WRITE} AND fingerprint IN {_list(wanted)}", [run_id, *wanted])
    for run_id, tool, definition in needs.writes_of_other_definitions:
        for other in ("definition < ?", "definition > ?"):  # An index serves these, and not `<>`.
            yield Statement(f"run_id = ? AND {_ENDED_WRITE} AND tool = ? AND {other}", [run_id, tool, definition])
    for values in needs.writes_with_arguments:
        yield Statement(f"run_id = ? AND {_ENDED_WRITE} AND tool = ? AND (arguments = ? OR given = ?)", values)
    if tools := needs.unknown_of_tools:
        in_doubt = f"(conversation || '' = ? OR state = 'unknown' OR lease_until < {tx.clock})"
        yield Statement(
            f"tenant = ? AND user_id = ? AND tool IN {_list(tools)} AND {_STARTED_WRITE} AND {in_doubt}",
            [key.tenant, key.user_id, *tools, key.conversation],
        )
        overdue = f"state = 'deferred' AND effect = 'write' AND deferred_until <= {tx.clock}"
        of_user = f"tenant || '' = ? AND user_id = ? AND tool || '' IN {_list(tools)}"
        yield Statement(f"{of_user} AND {overdue}", [*key[:2], *tools])
    if keys := list(needs.business_keys):
        yield Statement(f"{HOLDS_KEY} AND business_key IN {_list(keys)}", keys)
        yield Statement(f"{decided_here} AND business_key IN {_list(keys)}", [*here, *keys])
    if keys := list(needs.plain_keys):
        yield Statement(f"{HOLDS_KEY} AND plain_key IN {_list(keys)}", keys)
    if keys := list(needs.exclusive_keys):
        yield Statement(f"{HOLDS_EXCLUSIVE} AND exclusive_key IN {_list(keys)}", keys)
    for run_id in needs.exclusive_keys_of_runs:
        awaited = "SELECT exclusive_key FROM callgate_calls WHERE run_id = ? AND held = 'exclusive'"
        yield Statement(f"{HOLDS_EXCLUSIVE} AND exclusive_key IN ({awaited})", [run_id])

    if needs.last_run:
        steps = f"(SELECT steps FROM callgate_runs WHERE id = {_LAST_RUN})"
        yield Statement(f"run_id = {_LAST_RUN} AND step = {steps}", here * 2)
    if needs.last_message:
        run_id, step = (f"(SELECT {column} FROM callgate_messages {_LAST_MESSAGE})" for column in ("run_id", "step"))
        yield Statement(f"run_id = {run_id} AND step = {step}", here * 2)
    if needs.untold_calls:
        yield Statement(f"{HERE} AND told IS NOT NULL", here)


def _calls_like(condition: str, values: tuple[str, ...], fingerprints: Collection[str]) -> Iterator[Statement]:
    """Yield the conditions for a tool's calls that have one of these fingerprints, or else another definition."""
    calls = f"{condition} AND tenant || '' = ? AND conversation = ? AND tool || '' = ? AND definition"
    yield Statement(f"{calls} = ? AND fingerprint IN {_list(fingerprints)}", [*values, *fingerprints])
    yield from (Statement(f"{calls} {other} ?", values) for other in "<>")


def _state_from(key: ConversationKey, needs: Needs, found: dict[Any, list[Any]]) -> LedgerState:
    now, loaded, added = found["now"][0][0], list[tuple[Row, tuple[Any, ...]]](), list[Row]()

    def keep(row: R, values: tuple[Any, ...]) -> R:
        loaded.append((row, values))
        return row

    def found_or(name: str, new: R) -> R:
        for values in found[name]:
            return keep(type(new)(*values), values)
        added.append(new)
        return new

    user = found_or("user", UserRow(key.tenant, key.user_id))
    conversation = found_or("conversation", ConversationRow(key.tenant, key.conversation, key.user_id, now))
    if conversation.user_id != key.user_id:
        raise NotPermitted(f"The conversation {key.conversation!r} belongs to another user.")
    state = LedgerState(now, user, conversation, loaded=loaded, added=added)

    for values in found.get("runs", ()):
        if ConversationKey.of_row(run := RunRow(*values)) == key:
            state.runs[run.id] = keep(run, values)
        elif run.id in needs.runs:
            raise Conflict(f"The run id {run.id!r} is taken by another user or conversation. Use a new one.")
    calls = [(CallRow(*values), values) for values in set(found.get("calls", ()))]
    for call, values in sorted(calls, key=lambda pair: (pair[0].created_at, pair[0].position)):
        if ConversationKey.of_row(call) == key:
            state.index(keep(call, values))
        else:
            state.elsewhere.append(call)
    for tool in needs.breakers | needs.new_breakers:
        for values in found["breaker", tool]:
            state.breakers[tool] = keep(BreakerRow(*values), values)

    state.pauses = [keep(PauseRow(*values), values) for values in found.get("pauses", ())]
    state.messages = [MessageRow(*values) for values in found.get("messages", ())]
    state.provider_ids = {provider_id for (provider_id,) in found.get("provider_ids", ())}
    state.open_counts.update({(run_id, name): count for run_id, name, count in found["open_counts"]})
    return state


def _union(queries: list[Statement]) -> Statement:
    if len(queries) > _MOST_TERMS:
        parts = (_union(queries[first : first + _MOST_TERMS]) for first in range(0, len(queries), _MOST_TERMS))
        queries = [Statement(f"SELECT * FROM ({sql}) AS part", values) for sql, values in parts]
    return Statement(
        " UNION ALL ".join(sql for sql, _ in queries), [value for _, values in queries for value in values]
    )


def _list(values: Collection[Any]) -> str:
    return f"({placeholders(len(values))})"
