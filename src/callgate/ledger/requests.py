"""What instances of the HTTP service must agree on: which requests they have seen."""

from dataclasses import dataclass

from callgate.ledger.rows import Row
from callgate.ledger.transaction import Transaction


@dataclass(slots=True, eq=False)
class RequestRow(Row):
    table = "callgate_requests"

    id: str
    """A digest of the caller and its nonce or idempotency key."""
    fingerprint: str
    ref: str
    """The id that the first request gave its work."""
    expires_at: float


def remember(tx: Transaction, request: RequestRow) -> RequestRow | None:
    """Store a request; or give the earlier one with its id."""
    while not tx.insert(request, unless_taken=True):
        if earlier := tx.row(RequestRow, "WHERE id = ?", request.id):
            return earlier
    return None


def forget_expired(tx: Transaction) -> None:
    tx.execute("DELETE FROM callgate_requests WHERE expires_at < ?", tx.now)


def hand_over(tx: Transaction, run_id: str) -> None:
    """Let any instance go on with a run that this one interrupted as it shut down."""
    tx.execute("UPDATE callgate_runs SET due_at = ? WHERE id = ? AND status = 'failed'", tx.now, run_id)
