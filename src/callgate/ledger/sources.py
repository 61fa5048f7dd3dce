"""Loading what the model was shown in a conversation: its user's messages and its calls' results.

A search goes back over a bounded amount of text, so that its cost stops growing in a long conversation.
"""

from collections.abc import Iterator
from typing import Any

from callgate.ledger.queries import CONVERSATION, HERE
from callgate.ledger.rows import SaidRow
from callgate.ledger.sql import Statement, Transaction, placeholders, select
from callgate.ledger.state import ConversationKey, LedgerState, Needs, ShownResult

FAR, NEAR = 4_000_000, 100_000
"""How many characters of results a search covers: where a decision or an approver depends on it, and elsewhere."""
LEAST_SIZE = 2000
"""What a shorter result counts as."""
MAX_MESSAGES = 2000
_MAX_FRAGMENTS = 16
_SHOWN = "coalesce(result, output, reason)"
_COLUMNS = "id, tool, effect, made_up, grounded, trusted, result"
_TEXT = f"CASE WHEN result IS NULL AND taints = 1 THEN {_SHOWN} END"


def queries(tx: Transaction, key: ConversationKey, needs: Needs) -> Iterator[tuple[str, Statement]]:
    """Yield each query, under the name by which `add_to` takes its rows."""
    here = key.tenant, key.conversation
    if ids := list(needs.said_ids):
        yield "said_ids", Statement(f"SELECT id FROM callgate_said WHERE id IN ({placeholders(len(ids))})", ids)
    if not needs.fragments:
        return
    # A replay's ledger holds all messages from its start, and so some that are yet to come.
    latest = f"FROM callgate_said WHERE {HERE} AND created_at <= {tx.clock} ORDER BY created_at DESC"
    sizes = f"(SELECT id, created_at, size {latest} LIMIT {MAX_MESSAGES}) latest"
    later = f"(SELECT id, sum(size) OVER (ORDER BY created_at DESC, id) - size AS later FROM {sizes}) sized"
    within = f"WHERE id IN (SELECT id FROM {later} WHERE later < {FAR}) ORDER BY created_at DESC"
    yield "said", Statement(select(SaidRow, within), here)

    back = f"CASE WHEN untrusted IS NULL THEN {NEAR} ELSE {FAR} END" if needs.looks_far_back else NEAR
    where, patterns = f"{HERE} AND text_end > (SELECT text_length - {back} {CONVERSATION})", []
    if len(needs.fragments) <= _MAX_FRAGMENTS and "" not in needs.fragments:
        patterns = [f"%{fragment}%" for fragment in needs.fragments]
        matches = " OR ".join([f"{_SHOWN} {tx.dialect.like} ?"] * len(patterns))
        where += f" AND (effect = 'write' AND made_up IS NOT NULL OR {matches})"
    sql = f"SELECT {_COLUMNS}, {_TEXT} FROM callgate_calls WHERE {where} ORDER BY text_end"
    yield "results", Statement(sql, [*here, *here, *patterns])


def add_to(state: LedgerState, found: dict[Any, list[Any]]) -> None:
    state.said_ids = {message_id for (message_id,) in found.get("said_ids", ())}
    state.said = [SaidRow(*values) for values in found.get("said", ())]
    state.results = [ShownResult(*values) for values in found.get("results", ())]
