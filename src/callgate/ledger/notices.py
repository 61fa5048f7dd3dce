"""The outbox of notices, and the receivers that they are for."""

from typing import NamedTuple

from callgate.ledger.sql import Transaction

_LATE_SECONDS = 300


class FailingReceiver(NamedTuple):
    name: str
    """It holds no part of the receiver's URL but the scheme."""
    waiting: int
    """How many notices it has yet to get."""
    oldest: float | None
    """When the first of those was written."""
    last_error: str
    is_disabled: bool
    given_up: int
    """How many notices it will never get."""


def failing_receivers(tx: Transaction) -> list[FailingReceiver]:
    """Return the receivers that refuse notices, have lost some, or are served by no process."""
    found = tx.tuples(
        "SELECT r.name, count(n.run_id), min(n.created_at), min(n.due_at), r.last_error, r.disabled, r.given_up "
        "FROM callgate_receivers r LEFT JOIN callgate_notices n ON n.receiver_id = r.id GROUP BY r.id ORDER BY r.name"
    )
    return [
        FailingReceiver(name, waiting, oldest, error or "No process delivers its notices.", bool(disabled), given_up)
        for name, waiting, oldest, due_at, error, disabled, given_up in found
        if error or (waiting and due_at < tx.now - _LATE_SECONDS)
    ]
