"""The console's sessions. They live in the ledger, so every instance knows them, and only as digests."""

import hashlib

from callgate.ledger.transaction import Transaction

LIFETIME = 12 * 3600


def start(tx: Transaction, secret: str, key_id: str) -> None:
    tx.execute("DELETE FROM callgate_sessions WHERE expires_at <= ?", tx.now)
    tx.execute("INSERT INTO callgate_sessions VALUES (?, ?, ?)", _digest(secret), key_id, tx.now + LIFETIME)


def key_of(tx: Transaction, secret: str) -> str | None:
    """The id of the key that started this session, while the session lasts."""
    sql = "SELECT key_id FROM callgate_sessions WHERE id = ? AND expires_at > ?"
    key_id: str | None = tx.value(sql, _digest(secret), tx.now)
    return key_id


def end(tx: Transaction, secret: str) -> None:
    tx.execute("DELETE FROM callgate_sessions WHERE id = ?", _digest(secret))


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
