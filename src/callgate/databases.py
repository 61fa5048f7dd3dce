"""Database addresses, as the ledger and SQL tools both take them, and the placeholders of SQL tools."""

import os
import re
from pathlib import Path
from urllib.parse import quote, urlencode

from callgate.errors import ConfigError

_SCHEME = re.compile(r"([a-z][a-z0-9]+)(?:\+\w+)?://", re.IGNORECASE)
# The keywords of libpq with which an address is likely to start.
_KEYWORD = re.compile(
    r"\s*(host|hostaddr|port|dbname|user|password|passfile|service|options|ssl[a-z_]+|connect_timeout"
    r"|application_name|client_encoding|target_session_attrs|channel_binding|gssencmode|keepalives[a-z_]*)\s*="
)
_SETTING = re.compile(r"([a-z_]+)\s*=\s*+(?:'((?:\\.|[^\\'])*+)'|(?!')((?:\\.|[^\\\s])*+))\s*", re.DOTALL)
_SETTING_IN_A_VALUE = re.compile(r"(?i)(password|pwd|;\s*(host|port|dbname|database|user\w*))\s*=")
_HOST = r"(?:\[[^]@/]*\]|[^:,@/?]*)(?::[0-9]*)?"
_AFTER_SCHEME = re.compile(rf"(?:[^@/]*@)?+{_HOST}(?:,{_HOST})*(?:/[^@?]*)?(?:\?.*)?", re.DOTALL)
_LIKE_AN_ADDRESS = re.compile(r"(?i)://|^[^/]{2,}:|^[^@]*@.*:|^[\w ]+=|(password|pwd)\s*=")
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
    if has_keywords(text):
        return _keywords_as_url(text.lstrip())
    if scheme := _SCHEME.match(text):
        kind, text = scheme[1].lower(), text[scheme.end() :]
        if kind in ("postgres", "postgresql"):
            if not _AFTER_SCHEME.fullmatch(text):  # libpq would take a part of the password for the host, and quote it.
                raise malformed()
            return f"postgresql://{text}"
        if kind != "sqlite" or text[:1] not in ("", "/"):
            raise ConfigError(
                f"Can't use this {kind}:// database URL. Write sqlite:///relative.db, "
                "sqlite:////absolute/path.db or postgresql://user@host/name."
            )
        text = text[1:] or ":memory:"
    return None if text == ":memory:" else Path(os.path.expanduser(text))


def has_keywords(text: str) -> bool:
    """Tell whether the text is a PostgreSQL address in libpq's keyword form, such as `host=db dbname=shop`."""
    return bool(_KEYWORD.match(text)) and not os.path.isfile(text)


def is_like_an_address(text: str) -> bool:
    """Tell whether text that `parse` takes for a path was probably meant for a database server."""
    return not _SCHEME.match(text) and bool(_LIKE_AN_ADDRESS.search(text)) and not os.path.exists(text)


def malformed() -> ConfigError:
    """Return the error for an address that can't be read. It quotes none of it, since any part may be the password."""
    return ConfigError(
        "The database's address is malformed. Write postgresql://user:password@host:5432/name, with %40 for an @, "
        "%2F for a / and %25 for a % inside any part. Or write host=HOST dbname=NAME user=USER password='PASSWORD'."
    )


def _keywords_as_url(text: str) -> str:
    settings, start = {}, 0
    while start < len(text):
        if not (setting := _SETTING.match(text, start)):
            raise malformed()
        name, quoted, bare = setting.groups("")
        if _SETTING_IN_A_VALUE.search(bare):  # As after an empty value, or in the forms of ODBC and .NET.
            raise malformed()
        settings[name], start = re.sub(r"(?s)\\(.)", r"\1", quoted or bare), setting.end()
    return f"postgresql://?{urlencode(settings, quote_via=quote)}"


def placeholders(statement: str) -> set[str]:
    return {match[1] for match in _PLACEHOLDER.finditer(statement) if match[1]}


def for_psycopg(statement: str) -> str:
    """Respell `:name` as `%(name)s`."""
    return _PLACEHOLDER.sub(lambda m: f"%({m[1]})s" if m[1] else m[0], statement.replace("%", "%%"))
