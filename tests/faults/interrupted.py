"""A program to interrupt during its write: `python -m faults.interrupted CALLER TOOL LEDGER`.

The write prints a line when it has started, and ends when it has read one.
"""

import asyncio
import sys
from contextlib import suppress

from callgate import Agent, Gate, allow, tool
from callgate.blocking import in_thread
from callgate.testing import ScriptedModel, call

caller, name, ledger = sys.argv[1:]
has_started = False


@tool(timeout=120)
def plain() -> bool:
    """Pay."""
    global has_started
    has_started = True
    print("started", flush=True)
    return bool(sys.stdin.buffer.raw.read(1))


async def confirm(*_):
    return await asyncio.sleep(0.01, True)


@tool(timeout=120, verify=confirm)
async def awaiting() -> bool:
    """Pay, and meet a time-out of our own meanwhile."""
    await in_thread(plain)
    with suppress(TimeoutError):
        async with asyncio.timeout(0.01):
            await asyncio.Event().wait()
    return True


def tick():
    # asyncio sees a Ctrl-C that comes just as its loop goes to sleep only when the loop next wakes.
    asyncio.get_running_loop().call_later(0.1, tick)


async def main():
    tick()
    task = asyncio.create_task(gate.call(name, {}, user="u", run_id="r"))
    if caller == "awaited":
        await task
    while not (caller == "left_at_the_end" and has_started):
        await asyncio.sleep(0.02)


gate = Gate([plain, awaiting], [allow("*")], ledger)
if caller == "call_sync":
    gate.call_sync(name, {}, user="u", run_id="r")
elif caller == "stream_sync":
    list(Agent(ScriptedModel(call(name)), gate).stream_sync("Pay", user="u", run_id="r"))
else:
    asyncio.run(main())
