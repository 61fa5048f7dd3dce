"""Whole programs, for what only a real interpreter shows: `python -m faults.programs NAME FOLDER LEDGER`."""

import asyncio
import sys
import threading

from faults.shop import Shop

from callgate import Gate, allow, tool


def hang(*_):
    threading.Event().wait()


def hung_calls(shop):
    """More hung functions than any usual pool has threads, then an order, then the end of the program."""

    @tool(timeout=0.2)
    def stuck(order: int) -> int:
        """Never return."""
        hang()

    async def main():
        gate = Gate([stuck], [allow("*")], shop.ledger)
        calls = await asyncio.gather(*(gate.call("stuck", {"order": n}, user=f"u{n}") for n in range(50)))
        assert {call.state for call in calls} == {"unknown"}

    asyncio.run(main())
    shop.finish(shop.gate(), 0)


def under_run_sync(shop):
    shop.after = hang
    shop.agent(shop.gate(lease=3600)).run_sync("Order 0", user="user0", run_id="order0")


def under_asyncio_run(shop):
    def tick():
        # asyncio sees a Ctrl-C that comes just as its loop goes to sleep only when the loop next wakes.
        asyncio.get_running_loop().call_later(0.1, tick)

    async def main():
        tick()
        await shop.agent(shop.gate(lease=3600)).run("Order 0", user="user0", run_id="order0")

    shop.after = hang
    asyncio.run(main())


def every_kind_of_claim(shop):
    gate = shop.gate(lease=3600)
    shop.finish(gate, 0)
    gate.call_sync("reserve", {"order": 1}, user="u")
    gate.recover_sync()


if __name__ == "__main__":
    globals()[sys.argv[1]](Shop(*sys.argv[2:]))
