"""An application whose writes wait for a file, so that a test can stop its process meanwhile. The model is scripted."""

import asyncio
import time
from pathlib import Path

from callgate import Agent, Gate, allow, tool
from callgate.testing import ScriptedModel, call


class Bank:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.ledger = f"sqlite:///{folder}/ledger.db"

    def agent(self):
        """A message names a tool, and the model asks for it twice in one reply: for its order, and for minus that."""

        @tool(effect="write", trusted=True, timeout=120)
        def plain(order: int) -> int:
            """Pay on a thread."""
            self._note("began", order)
            while not self._is_released():
                time.sleep(0.02)
            return self._note("paid", order)

        @tool(effect="write", trusted=True, timeout=120)
        async def awaited(order: int) -> int:
            """Pay on the event loop."""
            self._note("began", order)
            while not self._is_released():
                await asyncio.sleep(0.02)
            return self._note("paid", order)

        def reply(asked):
            if asked.results:
                return "Paid."
            name, order = asked.message.split()
            return [call(name, order=int(order)), call(name, order=-int(order))]

        gate = Gate([plain, awaited], [allow("*")], self.ledger)
        return Agent(ScriptedModel(reply, repeat=True), gate, name=self.folder.name)

    def release(self):
        (self.folder / "released").touch()

    def orders(self, what):
        path = self.folder / what
        return sorted(map(int, path.read_text().split())) if path.exists() else []

    def _is_released(self):
        return (self.folder / "released").exists()

    def _note(self, what, order):
        with (self.folder / what).open("a") as file:
            file.write(f"{order}\n")
        return order
