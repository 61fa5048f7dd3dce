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

    def expect_change(self) -> None:
        """The caller has just changed one row, and keeps its entry true."""
        self._own_changes += 1

    def rows(self) -> dict[Key, Values]:
        """To read or add to."""
        if (changes := self._connection.total_changes) != self._own_changes:
            self._own_changes = changes
            self._rows.clear()
        return self._rows

    def clear(self) -> None:
        self._rows.clear()
