"""One contender in a process of its own. For each line "WORKLOAD RUNS" it prints one sample as JSON.

Usage: python -m benchmarks.compare.worker MODULE memory|durable URL FOLDER WORKLOAD...
"""

import asyncio
import importlib
import json
import os
import sys
import time
from pathlib import Path

from benchmarks.compare.workloads import WORKLOADS, Run, Workload, executed, final_text
from benchmarks.measures import memory_mb


async def sample(run: Run, workload: Workload, runs: int) -> dict[str, float]:
    ids = [os.urandom(8).hex() for _ in range(runs)]
    work = [run(f"{workload.name} {run_id}", run_id) for run_id in ids]
    executed.clear()
    cpu, wall = time.process_time(), time.perf_counter()
    texts = await asyncio.gather(*work) if workload.at_once > 1 else [await one for one in work]
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    if wrong := [text for text, run_id in zip(texts, ids, strict=True) if text.strip() != final_text(run_id)]:
        raise RuntimeError(f"{len(wrong)} runs ended with the wrong text, such as {wrong[0]!r}.")
    if sorted(executed) != sorted([*range(workload.turns)] * runs):
        raise RuntimeError(f"Each call should have run once. {len(executed)} ran.")
    return {"cpu": cpu, "wall": wall, "memory": memory_mb("VmHWM")}


async def main(module: str, mode: str, url: str, folder: str, *names: str) -> None:
    build = importlib.import_module(f"benchmarks.compare.contenders.{module}").build
    stores = {name: Path(folder, name) if mode == "durable" else None for name in names}
    runners = {name: await build(WORKLOADS[name], url, stores[name]) for name in names}
    while line := await asyncio.to_thread(sys.stdin.readline):
        name, runs = line.split()
        taken = await sample(runners[name], WORKLOADS[name], int(runs))
        if any(files for _, _, files in os.walk(folder)) != (mode == "durable"):
            raise RuntimeError("A durable set-up must store something, and one in memory nothing.")
        print(json.dumps(taken), flush=True)


if __name__ == "__main__":
    try:
        asyncio.run(main(*sys.argv[1:]))
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # A framework's threads would keep the process, and the one that waits for it, alive.
