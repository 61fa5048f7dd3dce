"""Reading the lines of a chat, typed or piped in."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from callgate.cli import stdin, terminal
from callgate.errors import LedgerError

_LOOK_SECONDS = 1.0


class _News(Exception):
    """Ends the wait for a line of which nothing has been typed."""


class Keyboard:
    def __init__(self) -> None:
        self.stream = stdin.open_stream()
        self.is_terminal = self.stream.isatty()
        self.unread: str | None = None
        self._typed: Callable[[], str] | None = None
        if self.is_terminal:
            with suppress(ImportError):
                import readline  # Importing it gives `input` editing and history.

                self._typed = readline.get_line_buffer

    def read(self, prompt: str, has_news: Callable[[], bool] | None = None) -> str | None:
        """Return the next line, or None at the end. On a terminal, `has_news` can end the wait with an empty line."""
        if self.is_terminal and sys.stdout.isatty():
            try:
                with _looking(has_news, self._typed) if has_news and self._typed else nullcontext():
                    return stdin.read(lambda _: input(prompt)).strip()
            except (EOFError, _News) as end:
                terminal.say()
                return None if isinstance(end, EOFError) else ""
        if self.is_terminal:
            terminal.note(prompt, end="")
        line, self.unread = self.unread or stdin.read(self.stream.readline), None
        if line and not self.is_terminal:
            terminal.note((prompt + line.strip(), "dim"))
        return line.strip() if line else None


@contextmanager
def _looking(has_news: Callable[[], bool], typed: Callable[[], str]) -> Iterator[None]:
    """Ask `has_news` each second, and raise `_News` while the line is empty. Only a signal can interrupt `input`."""

    def look(*_: object) -> None:
        with suppress(LedgerError):  # The ledger may be back by the next look.
            if not typed() and has_news() and not typed():
                raise _News
        signal.setitimer(signal.ITIMER_REAL, _LOOK_SECONDS)

    before = signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, _LOOK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
