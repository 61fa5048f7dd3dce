"""Make a tool of one fixed SQL query. It runs with bound parameters on a read-only connection."""

import os
import re
import sqlite3
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from callgate import databases
from callgate.errors import ConfigError, needs_extra
from callgate.tools.columns import distinct_names
from callgate.tools.function import FunctionTool, to_json_value
from callgate.tools.results import MAX_STORED
from callgate.tools.schema_walk import Json
from callgate.tools.tool import Context, Options, Tool, ToolError

_STARTS_AS_QUERY = re.compile(r"(\s|--[^\n]*\n|/\*.*?\*/|\()*+(select|with|values)\b", re.IGNORECASE | re.DOTALL)
_TOO_SLOW = "The query took too long and was stopped. Ask for less."


@dataclass
class _Rows:
    """The shape of a query's result."""

    rows: list[dict[str, Any]]
    truncated: bool


def sql_tool(
    database: str | os.PathLike[str],
    statement: str,
    *,
    name: str | None = None,
    max_rows: int = 100,
    **options: Unpack[Options],
) -> Callable[[Callable[..., Any]], Tool]:
    """Make a tool of a query. Decorate a function with no body, whose parameters are the `:name` placeholders.

    The result is `{"rows": [...], "truncated": bool}`. A second column named `status` becomes `status_2`.
    `database` is a SQLite file, or a PostgreSQL address as a URL or in libpq's keyword form.
    """
    location = databases.locate(database)
    if isinstance(location, Path) and databases.is_like_an_address(os.fspath(database)):
        raise databases.malformed()
    if location is None:
        raise ConfigError("sql_tool needs a SQLite file or a PostgreSQL URL, not a database in memory.")
    if options.get("effect", "read") != "read" or not _STARTS_AS_QUERY.match(statement):
        raise ConfigError("sql_tool runs one SELECT statement. Write a function with @tool to change data.")
    if max_rows < 1:
        raise ConfigError(f"max_rows must be at least 1, not {max_rows}.")
    seconds = options.get("timeout", 5.0)
    scope = dict(sys._getframe(1).f_locals)

    def query(payload: Any, ctx: Context) -> Json:
        rows = select(location, statement, to_json_value(payload), max_rows + 1, seconds)
        return {"rows": rows[:max_rows], "truncated": len(rows) > max_rows}

    def decorate(function: Callable[..., Any]) -> Tool:
        # The database stops a slow query itself. The gate's later time-out is for a database that doesn't answer.
        fixed: Options = {"effect": "read", "timeout": seconds + 2}
        # A URL among its arguments is only looked up, so the query sends nothing out.
        tool = FunctionTool(function, name, scope, {"outbound": False, **options, **fixed})
        tool.handler, tool.is_async, tool.return_type = query, False, _Rows
        if mismatched := databases.placeholders(statement) ^ tool.schema.properties.keys():
            raise ConfigError(
                f"Tool {tool.name!r}: its parameters and the :placeholders differ in {sorted(mismatched)}."
            )
        return tool

    return decorate


def select(location: Path | str, statement: str, values: Json, count: int, seconds: float) -> list[Json]:
    """Run a query on a read-only connection, and return at most `count` rows."""
    if isinstance(location, Path):
        return _select_from_sqlite(location, statement, values, count, seconds)
    return _select_from_postgres(location, statement, values, count, seconds)


def _select_from_sqlite(path: Path, statement: str, values: Json, count: int, seconds: float) -> list[Json]:
    deadline = time.monotonic() + seconds
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=seconds)) as connection:
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_STORED)
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        try:
            return _fetch(connection.execute(statement, values), count)
        except OverflowError:
            raise ToolError("A number is too large for the database.") from None
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_INTERRUPT:
                raise ToolError(_TOO_SLOW) from None
            raise


def _select_from_postgres(url: str, statement: str, values: Json, count: int, seconds: float) -> list[Json]:
    with needs_extra("postgres"):
        import psycopg

    try:
        psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.Error:
        raise databases.malformed() from None  # The library's message would quote the password.
    with closing(psycopg.connect(url, connect_timeout=max(2, int(seconds)))) as connection:
        connection.read_only = True
        connection.execute("SELECT set_config('statement_timeout', %s, true)", [f"{max(1, int(seconds * 1000))}"])
        # A named cursor accepts only a single query, and leaves the rows beyond `count` on the server.
        with connection.cursor("callgate") as cursor:
            try:
                return _fetch(cursor.execute(databases.for_psycopg(statement), values), count)
            except psycopg.errors.QueryCanceled:
                raise ToolError(_TOO_SLOW) from None


def _fetch(cursor: Any, count: int) -> list[Json]:
    rows = cursor.fetchmany(count)
    names = distinct_names(column[0] for column in cursor.description or ())
    return [dict(zip(names, row, strict=True)) for row in rows]
