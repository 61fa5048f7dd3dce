"""Database URLs, as the ledger and SQL tools both take them, and the placeholders of SQL tools."""

import os
import re
from pathlib import Path

from callgate.errors import ConfigError

_SCHEME = re.compile(r"([a-z][a-z0-9]+)(?:\+\w+)?://", re.IGNORECASE)
# Literals, quoted names, comments and casts come first, so that a colon inside one isn't a placeholder.
# One that is never closed runs to the end, or the search would start over at each opening and take quadratic time.
_PLACEHOLDER = re.compile(r"""'[^']*'?|"[^"]*"?|--[^\n]*|/\*.*?(?:\*/|\Z)|::|:([A-Za-z_]\w*)""", re.DOTALL)


def locate(url: str | os.PathLike[str]) -> Path | str | None:
    """Return a SQLite file's absolute path, a PostgreSQL URL, or None for SQLite in memory."""
    place = parse(url)
    return place.absolute() if isinstance(place, Path) else place


def parse(url: str | os.PathLike[str]) -> Path | str | None:
    """Do the same, but leave a relative path relative."""
    text = os.fspath(url)
    if scheme := _SCHEME.match(text):
        kind, text = scheme[1].lower(), text[scheme.end() :]
        if kind in ("postgres", "postgresql"):
            return f"postgresql://{text}"
        if kind != "sqlite" or text[:1] not in ("", "/"):
            raise ConfigError(
                f"Can't use this {kind}:// database URL. Write sqlite:///relative.db, "
                "sqlite:////absolute/path.db or postgresql://user@host/name."
            )
        text = text[1:] or ":memory:"
    return None if text == ":memory:" else Path(os.path.expanduser(text))


def placeholders(statement: str) -> set[str]:
    return {match[1] for match in _PLACEHOLDER.finditer(statement) if match[1]}


def for_psycopg(statement: str) -> str:
    """Respell `:name` as `%(name)s`."""
    return _PLACEHOLDER.sub(lambda m: f"%({m[1]})s" if m[1] else m[0], statement.replace("%", "%%"))
