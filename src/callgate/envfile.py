"""Read the variables of a `.env` file."""

import io
import logging
import os
import re
from collections import ChainMap
from pathlib import Path

from callgate import textfile
from callgate.characters import describe_lookalike
from callgate.errors import ConfigError

LEDGER_VARIABLE = "CALLGATE_LEDGER"
MAX_BYTES = 64_000
_LEDGER_LINE = re.compile(rf"^[^#=\n]*\b{LEDGER_VARIABLE}\b.*", re.IGNORECASE | re.MULTILINE)
log = logging.getLogger("callgate")


def read_variables(path: Path) -> dict[str, str]:
    """Return a file's variables, with each `${NAME}` filled in from the environment or from an earlier line."""
    from dotenv.parser import parse_stream

    text = textfile.read_text(path, "settings file", max_bytes=MAX_BYTES)
    if "\0" in text:
        raise ConfigError(f"The settings file {path} is not UTF-8 text. Save it as UTF-8.")
    variables: dict[str, str] = {}
    for line in parse_stream(io.StringIO(text)):
        if line.key and line.value is not None:
            variables[line.key] = _fill_in(path, line.key, line.value, variables)
        elif line.error and not _LEDGER_LINE.search(line.original.string):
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
    from dotenv.variables import Variable, parse_variables

    known, parts, size = ChainMap(os.environ, earlier), [], 0
    for atom in parse_variables(value):
        parts.append(atom.resolve(known))
        if name == LEDGER_VARIABLE and isinstance(atom, Variable) and atom.default is None and not parts[-1]:
            parts[-1] = f"${{{atom.name}}}"  # It is refused later. Without it, the rest would name another ledger.
        if (size := size + len(parts[-1])) > MAX_BYTES:
            raise ConfigError(f"In {path}, {name!r:.80} is too long: the limit is {MAX_BYTES:,} characters.")
    return "".join(parts)


def _refuse_ledger_line(path: Path, text: str) -> None:
    """Refuse a line that was meant to name the ledger. If it were skipped, a new ledger would be made."""
    if found := _LEDGER_LINE.search(text):
        raise ConfigError(
            f"The line for the ledger in {path} can't be read. Write it as {LEDGER_VARIABLE}=VALUE, "
            f"in capitals and with any quotes closed.{describe_lookalike(found[0])}"
        )
