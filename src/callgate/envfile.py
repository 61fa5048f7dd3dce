"""Read the variables of a `.env` file."""

import io
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from callgate import textfile
from callgate.characters import describe_lookalike
from callgate.errors import ConfigError, located
from callgate.variables import fill_in

LEDGER_VARIABLE = "CALLGATE_LEDGER"
MAX_BYTES = 64_000
_LEDGER_LINE = rf"(?im)^[^#=\n]*\b{LEDGER_VARIABLE}\b.*"
# dotenv takes quadratic time over a row of blanks, and over a row of `${` when it fills in variables.
_MAX_BLANKS = 500
log = logging.getLogger("callgate")


def read_variables(path: Path) -> dict[str, str]:
    """Return a file's variables, with each `${NAME}` filled in from the environment or from an earlier line."""
    from dotenv.parser import parse_stream

    text = textfile.read_text(path, "settings file", max_bytes=MAX_BYTES)
    if "\0" in text:
        raise ConfigError(f"The settings file {path} is not UTF-8 text. Save it as UTF-8.")
    if any(len(blanks) > _MAX_BLANKS for blanks in re.findall(r"[^\S\n]+", text)):
        raise ConfigError(f"The settings file {path} has too many blanks in a row: the limit is {_MAX_BLANKS}.")
    variables: dict[str, str] = {}
    for line in parse_stream(io.StringIO(text)):
        if line.key and line.value is not None:
            variables[line.key] = _fill_in(path, line.key, line.value, variables)
        elif line.error and not re.search(_LEDGER_LINE, line.original.string):
            log.warning("Line %d of %s is not NAME=VALUE, so it is skipped.", line.original.line, path)
        elif line.error or line.key:
            _refuse_ledger_line(path, line.original.string)
        if line.key and line.key != LEDGER_VARIABLE:
            _refuse_ledger_line(path, line.key)
    return variables


def ledger_named_in(path: Path) -> str | None:
    """Return the ledger that a file names. A file that doesn't mention one may be another program's, in any form."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            start = file.read(textfile.MAX_BYTES)
    except OSError:
        return None
    is_mentioned = LEDGER_VARIABLE.encode() in start.upper().replace(b"\0", b"")
    return read_variables(path).get(LEDGER_VARIABLE) if is_mentioned or len(start) == textfile.MAX_BYTES else None


def _fill_in(path: Path, name: str, value: str, earlier: dict[str, str]) -> str:
    size = len(value)

    def look_up(variable: str, default: Callable[[], str] | None) -> str:
        nonlocal size
        if re.search("[{}:]", variable):  # A shell's other forms, such as ${NAME:?message}.
            return f"${{{variable}:-{default()}}}" if default else f"${{{variable}}}"
        found = os.environ.get(variable, earlier.get(variable))
        if found is None and default:
            return default()
        if (size := size + len(found or "")) > MAX_BYTES:
            raise ConfigError(f"it is too long: the limit is {MAX_BYTES:,} characters.")
        # Left as it is, it is refused later. Left out, the rest of the value would name another ledger.
        return f"${{{variable}}}" if name == LEDGER_VARIABLE and not found and not default else found or ""

    with located(f"In {path}, {name!r:.80}"):
        return fill_in(value, look_up)


def _refuse_ledger_line(path: Path, text: str) -> None:
    """Refuse a line that was meant to name the ledger. If it were skipped, a new ledger would be made."""
    if found := re.search(_LEDGER_LINE, text):
        raise ConfigError(
            f"The line for the ledger in {path} can't be read. Write it as {LEDGER_VARIABLE}=VALUE, "
            f"in capitals and with any quotes closed.{describe_lookalike(found[0])}"
        )
