"""100,000 calls in one process, which should end as it began."""

import asyncio
import os
import sys
import threading
from pathlib import Path

from benchmarks.measures import memory_mb, table
from benchmarks.processes import answer, started
from callgate import Agent, Gate, Model, allow, limit, tool


async def main(url: str, folder: str, calls: int) -> None:
    """Each round has 50 calls: 5 in an agent's run over HTTP, 2 writes, 3 that are invalid and 40 plain reads."""
    from benchmarks.compare.workloads import INSTRUCTIONS, WORKLOADS, executed

    @tool(effect="read")
    def read(order: int) -> int:
        """A plain function, which runs on a thread."""
        return order

    ledger, policy = Path(folder, "ledger.db"), [allow("*", after_untrusted=True), limit("*", 10**6, window="1m")]
    gate = Gate([read, tool(read.function, name="write")], policy, ledger)
    desk = Gate([tool(effect="read")(each) for each in WORKLOADS["small"].functions()], policy, ledger)
    agent = Agent(Model("chat:scripted", base_url=url, api_key="none"), desk, instructions=INSTRUCTIONS)
    rounds = calls // 50
    for number in range(1, rounds + 1):
        user = f"u{number}"
        given = [("write", 1), ("write", 2), *[("read", "x")] * 3, *[("read", 1)] * 40]
        made = [await gate.call(name, {"order": order}, user=user) for name, order in given]
        made += (await agent.run(f"small {user}", user=user)).calls
        assert sum(call.state == "done" for call in made) == 47
        executed.clear()
        if number in (rounds // 10, rounds // 2, rounds):
            print(number * 50, memory_mb(), threading.active_count(), len(os.listdir("/proc/self/fd")), flush=True)


def measure(folder: Path, share: float) -> str:
    with (
        started("benchmarks.compare.server") as server,
        started("benchmarks.scale.soak", answer(server), folder, max(500, int(100_000 * share))) as worker,
    ):
        lines = [answer(worker).split() for _ in range(3)]
    rows = [[f"{int(calls):,}", float(memory), threads, files] for calls, memory, threads, files in lines]
    return table(["Calls", "Memory (MB)", "Threads", "Open files and sockets"], rows)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2], int(sys.argv[3])))
