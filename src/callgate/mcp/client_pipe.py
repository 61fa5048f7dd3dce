"""The proxy's stdin and stdout, and the signals that end its input."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import suppress

from callgate.blocking import in_thread


class ClientPipe:
    """Keeps the real stdin and stdout for the protocol. Other code then reads nothing, and prints to stderr."""

    def __init__(self) -> None:
        # Never closed, since a thread may still be reading when the process ends.
        self._input = os.fdopen(os.dup(0), "rb", closefd=False)
        self.output = os.fdopen(os.dup(1), "w", encoding="utf-8", newline="\n")
        self.was_interrupted = False
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr

    async def lines(self) -> AsyncIterator[bytes]:
        """Yield the client's messages, until it closes stdin or a signal asks the process to stop."""
        stopped = self._watch_signals()
        while not stopped.done():
            # The SDK's own reader can't be cancelled, so a signal would wait for the client's next line.
            reading = asyncio.ensure_future(in_thread(self._input.readline))
            try:
                await asyncio.wait([reading, stopped], return_when=asyncio.FIRST_COMPLETED)
            finally:
                reading.cancel()
            if stopped.done() or not (line := reading.result()):
                return
            yield line

    def _watch_signals(self) -> asyncio.Future[bytes]:
        loop = asyncio.get_running_loop()
        stopped: asyncio.Future[bytes] = loop.create_future()

        def stop(number: int) -> None:
            self.was_interrupted |= number == signal.SIGINT
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # The next Ctrl-C ends the process at once.
            if not stopped.done():
                stopped.set_result(b"")

        with suppress(NotImplementedError):  # Windows.
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                loop.add_signal_handler(getattr(signal, name), stop, getattr(signal, name))
        return stopped
