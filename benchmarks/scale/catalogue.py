"""The gate that the scale benchmarks call."""

import time
from collections.abc import Awaitable, Callable
from statistics import median

from benchmarks.compare.workloads import PARAMETERS
from callgate import Gate, Tool, allow, deny, limit

ARGUMENTS = '{"order_id": 7, "detail": "full", "note": "The parcel is late."}'


async def handler(arguments: dict, ctx: object) -> int:
    return arguments["order_id"]


def new_gate(ledger: object, tools: int = 10, rules: int = 1) -> Gate:
    """Each of the reads `read_N` meets one rule with a condition, and a limit. So does the one `write`."""
    reads = [Tool.from_schema(f"read_{n}", "Read.", PARAMETERS, handler, effect="read") for n in range(tools - 1)]
    write = Tool.from_schema("write", "Write.", PARAMETERS, handler, trusted=True)
    names = [each.name for each in (*reads, write)]
    policy = [deny(names[n::rules], f"args.order_id > {10**6 + n}") for n in range(rules)]
    return Gate(
        [*reads, write], [*policy, allow("write", after_untrusted=True), limit("*", 10**6, window="1m")], ledger
    )


async def call(gate: Gate, name: str, user: str) -> None:
    if (done := await gate.call(name, ARGUMENTS, user=user)).state != "done":
        raise RuntimeError(f"{name} ended as {done.state}: {done.reason}")


async def median_ms(ways: list[Callable[[int], Awaitable[object]]], times: int, stretch: int = 100) -> list[float]:
    """The ways take turns, so that a slow minute hits all alike."""
    taken: list[list[float]] = [[] for _ in ways]
    for first in range(0, times, stretch):
        for way, seconds in zip(ways, taken, strict=True):
            for number in range(first, min(first + stretch, times)):
                start = time.perf_counter()
                await way(number)
                seconds.append(time.perf_counter() - start)
    return [1000 * median(seconds) for seconds in taken]
