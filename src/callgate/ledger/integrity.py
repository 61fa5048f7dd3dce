"""Comparing what the pages show of a call or a run with what its chained events recorded."""

from callgate.ledger.audit import ChainKeys, content_digest, key_id
from callgate.ledger.rows import CallRow, EventRow, RunRow
from callgate.ledger.sql import Transaction


def differences(tx: Transaction, keys: ChainKeys, call: CallRow) -> list[str]:
    """Say, in whole sentences, where a call differs from its events. The list is empty where they agree."""
    events = tx.rows(EventRow, "WHERE run_id = ? AND call_id = ? ORDER BY position", call.run_id, call.id)
    found = [f"Its audit event {event.id} was edited." for event in events if _is_edited(tx, keys, event)]
    moves = [event for event in events if event.kind == "call"]
    if call.state != (state := moves[-1].outcome if moves else "proposed"):
        found.append(f"It is shown as {call.state}, but the audit log has it as {state}.")
    if moves and (call.tool, call.user_id) != (moves[-1].tool, moves[-1].user_id):
        found.append("Its tool or its user differs from what the audit log recorded.")
    if moves and moves[-1].cause and moves[-1].arguments != (call.logged or call.masked or call.arguments):
        found.append("Its arguments differ from what the audit log recorded.")
    return found


def message_differences(tx: Transaction, keys: ChainKeys, run: RunRow) -> list[str]:
    """Say, in whole sentences, where a run or its messages differ from its events."""
    events = tx.rows(EventRow, "WHERE run_id = ? AND call_id IS NULL ORDER BY position", run.id)
    return [f"Its audit event {event.id} was edited." for event in events if _is_edited(tx, keys, event)]


def _is_edited(tx: Transaction, keys: ChainKeys, event: EventRow) -> bool:
    if (key := key_id(event.hash)) and key not in keys.by_id:
        return False
    sql = "SELECT hash FROM callgate_events WHERE run_id = ? AND position = ?"
    previous = tx.value(sql, event.run_id, event.position - 1) or ""
    return event.hash != keys.link(event, previous, key) or bool(event.salt and event.digest != content_digest(event))
