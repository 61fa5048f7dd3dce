"""Exit codes, and the one line that an error becomes."""

import os
import sysconfig
import traceback
from contextlib import suppress
from pathlib import Path

from callgate.cli import terminal
from callgate.errors import CallgateError, ConfigError, Conflict, LedgerError, NotFound, NotPermitted
from callgate.logtext import safe_line, safe_traceback

OK = 0
FAILED = 1
USAGE = 2
WAITING = 3
STOPPED = 4
NOT_FOUND = 5
NOT_PERMITTED = 6
CONFLICT = 7
LEDGER = 8
UNVERIFIED = 9
INTERRUPTED = 130
CLOSED_PIPE = 141

OF_STATUS = {
    "done": OK,
    "failed": FAILED,
    "waiting": WAITING,
    "deferred": WAITING,
    "stopped": STOPPED,
    "running": CONFLICT,
}
_OF_ERROR = {
    ConfigError: USAGE,
    NotFound: NOT_FOUND,
    NotPermitted: NOT_PERMITTED,
    Conflict: CONFLICT,
    LedgerError: LEDGER,
}


def report(error: Exception) -> int:
    """Tell the person what went wrong, and give the exit code for it."""
    if isinstance(error, terminal.ClosedPipe):
        return CLOSED_PIPE
    message = str(error) if isinstance(error, CallgateError) else describe(error)
    with suppress(terminal.ClosedPipe):
        if terminal.debugging():
            terminal.note(safe_traceback(error))
        elif not isinstance(error, CallgateError | OSError):
            message += " (CALLGATE_DEBUG=1 shows more.)"
        terminal.error(message)
        if terminal.wants_json():
            terminal.print_json({"error": type(error).__name__, "message": message})
    return next((code for kind, code in _OF_ERROR.items() if isinstance(error, kind)), FAILED)


def describe(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code that it came through."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{_short(error.filename)}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    what = (
        str(error)
        if isinstance(error, CallgateError)
        else safe_line(f"{type(error).__name__}: {error}".removesuffix(": "))
    )
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    return f"{_short(own[-1].filename)}, line {own[-1].lineno}: {what}" if own else what


def _is_users(filename: str) -> bool:
    installed = [str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]
    return not filename.startswith("<") and not any(map(Path(filename).is_relative_to, installed))


def _short(filename: str) -> str:
    return filename.removeprefix(os.getcwd() + os.sep)
