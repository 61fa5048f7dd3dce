"""One run of 500 turns with 1 KB results, beside the bare loop that only sends the same history."""

import asyncio
import sqlite3
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.compare import workloads
from benchmarks.compare.contenders import aiohttp_loop, callgate_agent
from benchmarks.measures import table
from benchmarks.processes import answer, started

MARKS = (100, 300, 500)


class Clock(list):
    """Stands in for the list of executed calls, and keeps the CPU time of each."""

    def __init__(self, store: Path | None) -> None:
        self.store, self.bytes = store, []

    def append(self, order: int) -> None:
        super().append(time.process_time())
        if self.store and len(self) in MARKS:
            with closing(sqlite3.connect(f"{self.store}.db")) as connection:
                self.bytes += connection.execute(
                    "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                )


async def play(contender, url: str, store: Path | None) -> Clock:
    with patch.object(workloads, "executed", Clock(store)) as clock:
        run = await contender.build(workloads.WORKLOADS["marathon"], url, store)
        if await run("marathon r", "r") != workloads.final_text("r"):
            raise RuntimeError("The run did not reach its end.")
        if contender is aiohttp_loop:
            await run.close()
    return clock


def measure(folder: Path, share: float) -> str:
    with started("benchmarks.compare.server") as server:
        url = answer(server)
        ours, bare = (
            asyncio.run(play(callgate_agent, url, folder / "ledger")),
            asyncio.run(play(aiohttp_loop, url, None)),
        )

    def cpu_ms(clock: Clock) -> list[float]:
        return [1000 * median(b - a for a, b in pairwise(clock[mark - 100 : mark])) for mark in MARKS]

    return table(
        ["", *(f"Turns {mark - 99} to {mark}" for mark in MARKS)],
        [
            ["callgate, CPU for each turn (ms)", *cpu_ms(ours)],
            ["Bare aiohttp loop (ms)", *cpu_ms(bare)],
            ["Ledger at the end of them (KB)", *(size / 1024 for (size,) in ours.bytes)],
        ],
    )
