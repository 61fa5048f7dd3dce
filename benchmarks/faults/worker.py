"""One action of one contender. Usage: python -m benchmarks.faults.worker MODULE ACTION URL FOLDER"""

import asyncio
import importlib
import os
import sys

from benchmarks.faults import bank


async def main(module: str, action: str, url: str, folder: str) -> None:
    contender = importlib.import_module(f"benchmarks.faults.contenders.{module}")
    os.chdir(folder)
    print("ready", flush=True)
    input()
    bank.dies = action == "die"
    if action in ("die", "twice"):
        await contender.start(url, "once" if bank.dies else "twice")
    else:
        await getattr(contender, action)(url)


if __name__ == "__main__":
    try:
        asyncio.run(main(*sys.argv[1:]))
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)  # A framework's threads would keep the process alive.
