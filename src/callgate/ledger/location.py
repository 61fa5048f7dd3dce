"""Which ledger is meant, and whether it may be created."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from callgate import databases
from callgate.errors import LedgerError

_may_create = ContextVar("may_create", default=True)


class NoLedger(LedgerError):
    """There is no ledger at this address, and none was to be created."""


@contextmanager
def existing_only() -> Iterator[None]:
    """Refuse, within this block, to open a file or a database that holds no ledger yet."""
    token = _may_create.set(False)
    try:
        yield
    finally:
        _may_create.reset(token)


def default_url() -> str:
    return os.environ.get("CALLGATE_LEDGER") or "callgate.db"


class Location(NamedTuple):
    url: str
    may_create: bool


def locate_ledger(url: str | os.PathLike[str] | None) -> Location:
    """Return where the ledger is, given what the application said."""
    location = Location(os.fspath(url or default_url()), _may_create.get())
    if not location.may_create and isinstance(path := databases.locate(location.url), Path) and not path.exists():
        raise NoLedger(f"There is no ledger at {path}.")
    return location
