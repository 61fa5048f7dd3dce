"""Short-lived values that one request leaves for another, which may reach another process. None holds a user's text."""

from callgate.ledger.sql import Transaction

_PUT = "INSERT INTO callgate_relay VALUES (?, ?, {clock} + ?) ON CONFLICT DO NOTHING"
_EXPIRED = "SELECT id FROM callgate_relay WHERE expires_at < {clock} LIMIT 100 {skip_locked}"


def put(tx: Transaction, key: str, value: str, seconds: float) -> str | None:
    """Store a value and return None; or return the value that the key has already. Expired ones go on the way."""
    expired = _EXPIRED.format(clock=tx.clock, skip_locked=tx.dialect.skip_locked)
    tx.execute(f"DELETE FROM callgate_relay WHERE id IN ({expired})")
    while not tx.execute(_PUT.format(clock=tx.clock), key, value, seconds):
        if (earlier := tx.value("SELECT value FROM callgate_relay WHERE id = ?", key)) is not None:
            return str(earlier)
    return None


def get(tx: Transaction, key: str) -> str | None:
    value: str | None = tx.value(f"SELECT value FROM callgate_relay WHERE id = ? AND expires_at >= {tx.clock}", key)
    return value


def take(tx: Transaction, key: str) -> str | None:
    """Return a value and delete it. Of several transactions that try, one gets it."""
    value = get(tx, key)
    return value if tx.execute("DELETE FROM callgate_relay WHERE id = ?", key) else None


def change(tx: Transaction, key: str, old: str, new: str) -> None:
    """Replace a value, if it is still `old`."""
    tx.execute("UPDATE callgate_relay SET value = ? WHERE id = ? AND value = ?", new, key, old)
