"""What happened: the tables, their migrations and the audit chain. All SQL of ours is in this package."""

from callgate.ledger.book import Book
from callgate.ledger.ledger import Ledger
from callgate.ledger.transaction import Transaction

__all__ = ["Book", "Ledger", "Transaction"]
