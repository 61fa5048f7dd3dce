"""Refuse a mistyped ledger address. Almost any text is a file's name, so a slip would make a new, empty ledger."""

import os
import re
import unicodedata
from pathlib import Path

from callgate import databases
from callgate.characters import CURLY_QUOTES
from callgate.errors import ConfigError, located
from callgate.invisible import visible

_MAX_LENGTH = 4096
_QUOTES = f"\"'`{CURLY_QUOTES}\u300c\u300d\u2039\u203a"
_VARIABLE = "has a variable or a placeholder that was not filled in"
_NO_ADDRESS = r"none|null|nil|undefined|true|false|yes|no|on|off|[01]|default|memory|sqlite3?|postgres(ql)?"
_FAULTS = {
    r"^\s*$": "is empty",
    r"^\s|\s$": "has a blank or a line break at one end",
    rf"^[{_QUOTES}]|[{_QUOTES}]$": "is in quotes, which would become part of its name",
    r"\$\{[^@]*$": _VARIABLE,
    r"^sqlite[+\w]*:///$": "has no path after sqlite:///",
    rf"^({_NO_ADDRESS})$": "is a word, not a path or a URL",
}
_NAME_FAULTS = {
    r"[${}<>]|%[^%]+%": _VARIABLE,
    r'["`\u201c\u201d]': "has a quote in it",
    r"^[a-z0-9+. ]*:|:\d*$|@.*:": "is neither a path nor a whole URL",
    r"[=?]|\s#": "has a setting or a comment in it",
    r"[\\*|]|^[-\[(~]|[,;]$": "has a stray sign in it",
    r"^\s|\s$": "has a blank beside a slash",
}
# A password may hold any character, so each of these takes as much as could belong to it.
_PASSWORDS = (
    r"((?:pass(?:word|wd)?|pwd|secret|token|key)[\"']?\s*[=:]).*",
    r"(:(?!//)|://[^:]*:).*(?=@)",
    r"^(\w+/).*(?=@)",  # As Oracle writes it.
    r"^((?:[^:/]*:){4}).*",  # A line of .pgpass.
)


def parse_address(text: str, source: str) -> Path | str | None:
    """Return a SQLite file's path, which may be relative; a PostgreSQL URL; or None for memory.

    `source` tells in an error where the text came from.
    """
    if len(text) > _MAX_LENGTH:
        raise ConfigError(f"{source} is too long for a path or a URL: the limit is {_MAX_LENGTH:,} characters.")
    fault = None if databases.has_keywords(text) else _first_fault(_FAULTS, text)
    if not fault and visible(shown := _past_existing_folders(text).encode(errors="ignore").decode()) != shown:
        fault = "has an invisible character"
    if not fault:
        with located(source):
            place = databases.parse(text)
        if not (isinstance(place, Path) and (fault := _path_fault(place, text))):
            return place
    # Earlier versions took any text for a file's name.
    rename = " A file of that very name exists: if it is your ledger, rename it." if os.path.isfile(text) else ""
    raise ConfigError(
        f"{source} {fault}: [{visible(without_password(text))}]. Write a path such as /srv/shop/callgate.db, or a URL "
        f"such as sqlite:///callgate.db or postgresql://user@host/name. For the default, leave it out.{rename}"
    )


def without_password(url: str) -> str:
    """Return an address with `***` in place of its password, whatever its form."""
    hidden = [match for pattern in _PASSWORDS if (match := re.search(pattern, url, re.IGNORECASE | re.DOTALL))]
    if not hidden:
        return url
    return f"{url[: min(match.end(1) for match in hidden)]}***{url[max(match.end() for match in hidden) :]}"


def _past_existing_folders(text: str) -> str:
    """Return the end of a path, after the last folder that exists. Such a folder may have any name."""
    folders = (str(folder) for folder in Path(text).parents if os.path.isdir(folder))
    return text.removeprefix(next(folders, ""))


def _path_fault(path: Path, text: str) -> str | None:
    if text.endswith(("/", os.sep)) or os.path.isdir(path):
        return "is a folder, not a file"
    # A folder that exists may have any name.
    parts = [path.name, *(folder.name for folder in path.parents if not os.path.isdir(folder))]
    faults = (_first_fault(_NAME_FAULTS, unicodedata.normalize("NFKC", part)) for part in reversed(parts))
    return next(filter(None, faults), None)


def _first_fault(faults: dict[str, str], text: str) -> str | None:
    return next((fault for pattern, fault in faults.items() if re.search(pattern, text, re.IGNORECASE)), None)
