"""Read what is typed or piped in. Piped text is UTF-8, and a terminal's is in its own encoding."""

import io
import sys
from collections.abc import Callable
from typing import TextIO

from callgate.errors import ConfigError

MAX_CHARACTERS = 2_000_000


def open_stream() -> TextIO:
    """Return stdin, set to refuse bytes that aren't text. Call this once, before reading."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=None if sys.stdin.isatty() else "utf-8-sig", errors="strict", newline=None)
    return sys.stdin or io.StringIO()


def read(reader: Callable[[int], str]) -> str:
    """Return what a stream's `read` or `readline` gives, within the limit."""
    try:
        text = reader(MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise ConfigError(f"The input is not {error.encoding.upper()} text. Convert it, as iconv does.") from None
    if len(text) > MAX_CHARACTERS:
        raise ConfigError(f"The input is too long: the limit for one message is {MAX_CHARACTERS:,} characters.")
    if "\0" in text:
        raise ConfigError("The input is not UTF-8 text: it has a NUL, as UTF-16 does. Convert it, as iconv does.")
    return text
