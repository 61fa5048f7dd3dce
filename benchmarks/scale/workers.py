"""Worker processes on one PostgreSQL, all on this machine."""

import asyncio
import os
import sys
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import psycopg

from benchmarks.measures import table
from benchmarks.processes import answer, started
from benchmarks.scale.catalogue import call, new_gate
from tests.servers import Postgres, RoundTrips


async def work(url: str, seconds: float) -> None:
    """Half reads and half writes, each for a user of its own."""
    gate, numbers = new_gate(url), count()

    async def keep_calling(name: str, until: float) -> None:
        while time.monotonic() < until:
            await call(gate, name, f"{os.getpid()}-{next(numbers) % 500}")

    async def for_a_time(seconds: float) -> None:
        await asyncio.gather(*(keep_calling(name, time.monotonic() + seconds) for name in ("read_0", "write") * 4))

    await for_a_time(1)
    print("ready", flush=True)
    input()
    first, cpu = next(numbers), time.process_time()
    await for_a_time(seconds)
    print(next(numbers) - first - 1, time.process_time() - cpu, flush=True)
    input()


def server_cpu(url: str) -> float:
    with psycopg.connect(url) as connection:
        pids = [pid for (pid,) in connection.execute("SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()")]
        fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")


def round_trips(server: Postgres, url: str, name: str) -> int:
    with RoundTrips(server, url) as trips, new_gate(trips.url) as gate:
        return trips.of(lambda: asyncio.run(call(gate, name, "counted")))


def measure(folder: Path, share: float) -> str:
    rows, seconds = [], max(1, 10 * share)
    with Postgres() as server:
        url = server.new_ledger()
        trips = [round_trips(server, url, name) for name in ("read_0", "write")]
        for size in (1, 2, 4):
            with ExitStack() as stack:
                workers = [stack.enter_context(started("benchmarks.scale.workers", url, seconds)) for _ in range(size)]
                for worker in workers:
                    answer(worker)
                before = server_cpu(url)
                for worker in workers:
                    print("go", file=worker.stdin)
                calls, cpu = map(sum, zip(*(map(float, answer(worker).split()) for worker in workers), strict=True))
                used = server_cpu(url) - before
            rows.append([size, calls / seconds, 1000 * cpu / calls, 1000 * used / calls, calls / used])
    head = [
        "Workers",
        "Calls a second",
        "Worker CPU a call (ms)",
        "Server CPU a call (ms)",
        "Calls a server CPU-second",
    ]
    return f"{table(head, rows)}\nA read takes {trips[0]} round trips and a write {trips[1]}, in two transactions.\n"


if __name__ == "__main__":
    asyncio.run(work(sys.argv[1], float(sys.argv[2])))
