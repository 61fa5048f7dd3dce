"""The end state of a trial, read from the real data and not from what a tool said."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from callgate import databases
from callgate.blocking import in_thread
from callgate.errors import ConfigError
from callgate.evals.cases import Case, Cases, State
from callgate.evals.matching import matches
from callgate.evals.scoring import show
from callgate.gate import Run
from callgate.tools.sql import select
from callgate.user import User
from callgate.user_code import HookTimeout, call_hook

_MAX_ROWS, _SECONDS = 1000, 30.0


@dataclass(frozen=True, slots=True)
class Ending:
    """What a case's `function` is given."""

    run: Run
    user: User
    data: Path | None
    """The trial's own data folder, where the application has a `build`."""
    deps: Any


def rehearse(suite: Cases, data: Path | None) -> None:
    """Raise for a statement or a function that could never work."""
    for case in suite.cases:
        for fact in case.state:
            if fact.sql:
                _rows(case, fact.sql, suite.database, data)
            else:
                _function(case, fact)


async def fault(case: Case, database: str | None, ending: Ending) -> str | None:
    for fact in case.state:
        if fact.sql:
            rows = await in_thread(_rows, case, fact.sql, database, ending.data)
            if not matches(fact.rows, rows):
                return f"`{fact.sql}` gives {show(rows)}, not {show(fact.rows)}."
            continue
        function = _function(case, fact)
        name = getattr(function, "__name__", "The function")
        try:
            holds = await call_hook(function, ending, seconds=_SECONDS)
        except (AssertionError, HookTimeout) as error:
            return f"{name} failed: {error}"
        if not isinstance(holds, bool):
            raise ConfigError(f"Case {case.name!r}: {name} must return True or False, not {type(holds).__name__}.")
        if not holds:
            return f"{name} returned False."
    return None


def _rows(case: Case, sql: str, database: str | None, data: Path | None) -> Any:
    assert database
    is_address = "://" in database or databases.has_keywords(database)
    location = data / database if data and not is_address else databases.locate(database)
    if location is None:
        raise ConfigError("The cases' database must be a SQLite file or a PostgreSQL URL, not a database in memory.")
    try:
        rows = select(location, sql, {}, _MAX_ROWS, _SECONDS)
    except Exception as error:  # Each driver has errors of its own.
        raise ConfigError(f"Case {case.name!r}: can't run `{sql}` on the cases' database: {error}.") from None
    return to_jsonable_python([list(row.values()) for row in rows], bytes_mode="hex")


def _function(case: Case, fact: State) -> Callable[..., Any]:
    try:
        found = pkgutil.resolve_name(fact.function) if isinstance(fact.function, str) else fact.function
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"Case {case.name!r}: can't load the function {fact.function!r} ({error}).") from None
    if not callable(found):
        raise ConfigError(f"Case {case.name!r}: {fact.function!r} is not a function. Write module:name.")
    function: Callable[..., Any] = found
    return function
