"""Store a conversation's images and PDFs, each once, and erase one when no run uses it any more."""

import base64
import hashlib
from collections.abc import Iterable, Iterator

from callgate.jsontext import loads
from callgate.ledger.queries import HERE
from callgate.ledger.rows import FileRow, FileUseRow, RunRow
from callgate.ledger.sql import Statement, Transaction, insert
from callgate.ledger.state import LedgerState
from callgate.models.attachments import REFERENCE_IN_JSON, references_in

_UNLESS_STORED = "ON CONFLICT DO NOTHING"


def store(state: LedgerState) -> Iterator[Statement]:
    """Yield the statements that store a transaction's new files."""
    here = state.conversation.tenant, state.conversation.id
    for (run_id, sha256), data in state.files.items():
        yield insert(FileRow(*here, sha256, base64.b64encode(data).decode()), _UNLESS_STORED)
        yield insert(FileUseRow(run_id, sha256, *here), _UNLESS_STORED)


def base64_of(tx: Transaction, tenant: str, conversation: str, digests: Iterable[str]) -> dict[str, str]:
    """Read files by their SHA-256 digests. Those that were purged are missing from the answer."""
    sql = f"SELECT sha256, base64 FROM callgate_files WHERE {HERE} AND sha256 = ?"
    statements = [Statement(sql, [tenant, conversation, sha256]) for sha256 in set(digests)]
    return dict(row for result in (tx.send(*statements) if statements else ()) for row in result.rows)


def are_intact(tx: Transaction, run: RunRow) -> bool:
    """Tell whether each file of a run's message and results is there, with the digest that the audit log covers."""
    in_message = "SELECT items FROM callgate_messages WHERE run_id = ? AND role = 'user' AND items LIKE ?"
    in_results = """SELECT '{"content":' || files || '}' FROM callgate_calls WHERE run_id = ? AND files IS NOT NULL"""
    found = tx.tuples(f"{in_message} UNION ALL {in_results}", run.id, f"%{REFERENCE_IN_JSON}%", run.id)
    try:
        for sha256 in {each["sha256"] for (items,) in found for each in references_in(loads(f"[{items}]"))}:
            data = base64.b64decode(base64_of(tx, run.tenant, run.conversation, [sha256])[sha256], validate=True)
            if hashlib.sha256(data).hexdigest() != sha256:
                return False
    except (AttributeError, KeyError, TypeError, ValueError):  # The rows may hold anything that an editor wrote.
        return False
    return True


def erase(tx: Transaction, run: RunRow) -> None:
    """Erase a run's files, but for those that another run of its conversation has too."""
    own = "SELECT sha256 FROM callgate_file_uses WHERE run_id = ?"
    others = f"SELECT 1 FROM callgate_file_uses WHERE {HERE} AND sha256 = callgate_files.sha256 AND run_id <> ?"
    here = run.tenant, run.conversation
    sql = f"DELETE FROM callgate_files WHERE {HERE} AND sha256 IN ({own}) AND NOT EXISTS ({others})"
    tx.queue(Statement(sql, [*here, run.id, *here, run.id]))
    tx.queue(Statement("DELETE FROM callgate_file_uses WHERE run_id = ?", [run.id]))
