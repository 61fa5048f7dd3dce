"""Finding the calls of a conversation that may hold a secret."""

from typing import NamedTuple

from callgate.ledger.sql import Transaction

MOST_CALLS = 5000
_MOST_CHARACTERS = 20_000_000
# The condition is spelt as in the index `callgate_calls_with_secrets`, so that both databases use that.
_CALLS = (
    "FROM callgate_calls WHERE tenant = ? AND conversation = ? "
    "AND (masked IS NOT NULL OR arguments IS NULL AND given IS NOT NULL) LIMIT ?"
)


class Forms(NamedTuple):
    """One call's arguments, as the columns of these names have them."""

    given: str | None
    arguments: str | None
    masked: str | None


def in_conversation(tx: Transaction, tenant: str, conversation: str) -> list[Forms] | None:
    """Return the arguments that were masked or did not parse, or None if there are too many to read."""
    values = tenant, conversation, MOST_CALLS + 1
    sizes = f"SELECT coalesce(length(given), 0) + coalesce(length(arguments), 0) AS size {_CALLS}"
    [(count, size)] = tx.tuples(f"SELECT count(*), sum(size) FROM ({sizes}) calls", *values)
    if not count:
        return []
    if count > MOST_CALLS or size > _MOST_CHARACTERS:
        return None
    found = tx.tuples(f"SELECT given, arguments, masked {_CALLS}", *values)
    return [Forms(*row) for row in set(found)] if len(found) <= MOST_CALLS else None
