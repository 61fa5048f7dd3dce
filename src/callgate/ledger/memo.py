"""Rows that SQLite's writing connection has just read or written, so that a run's next step needn't read them."""

import sqlite3
from typing import Any

Key = tuple[Any, ...]
Values = tuple[Any, ...] | None
"""None for a row that isn't there."""

_MOST = 2048


class Memo:
    """It is emptied by any change that it wasn't told of, which SQLite's own counters reveal."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._rows: dict[Key, Values] = {}
        self._others_commits = self._own_changes = -1

    def begin(self) -> None:
        """With the write lock held, so that no other connection can commit until we do."""
        (commits,) = self._connection.execute("PRAGMA data_version").fetchone()
        if commits != self._others_commits or len(self._rows) > _MOST:
            self._others_commits = commits
            self.clear()

    def rows(self, expected_changes: int = 0) -> dict[Key, Values]:
        """To read or add to. `expected_changes` are those that the caller has just made, and will enter."""
        changes = self._connection.total_changes
        if changes != self._own_changes + expected_changes:
            self._rows.clear()
        self._own_changes = changes
        return self._rows

    def clear(self) -> None:
        self._rows.clear()
