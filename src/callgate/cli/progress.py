"""Showing how far the running calls have come: beside the spinner on a terminal, and as lines elsewhere."""

import sys
import time
from collections import Counter

from callgate.cli import display, terminal
from callgate.gate import Call

_FIRST_LINES = 10
_SECONDS_BETWEEN = 5.0
"""After its first lines, a call adds a line to a log only this often."""


class ProgressView:
    def __init__(self) -> None:
        self._latest: dict[str, str] = {}
        self._lines: Counter[str] = Counter()
        self._noted_at: dict[str, float] = {}

    def show(self, call: Call) -> None:
        line = f"{display.shorten(call.tool)}: {display.describe_progress(call.progress)}"
        if self._latest.get(call.id) == line:
            return
        self._latest[call.id], now = line, time.monotonic()
        if sys.stderr.isatty():
            terminal.label_spinner("\n  ".join(self._latest.values()))
        elif self._lines[call.id] < _FIRST_LINES or now - self._noted_at[call.id] >= _SECONDS_BETWEEN:
            self._lines[call.id] += 1
            self._noted_at[call.id] = now
            terminal.note(display.mark("running"), (line, "dim"))

    def end(self, call_id: str | None) -> None:
        """Take a call's report away, since its tool has returned."""
        if call_id and self._latest.pop(call_id, None):
            terminal.label_spinner("\n  ".join(self._latest.values()))
