"""What one grounded write costs at the end of a conversation of 50 turns and of 500."""

import asyncio
import json
import random
from functools import partial
from pathlib import Path

from benchmarks.measures import table
from benchmarks.scale.catalogue import median_ms
from callgate import Gate, User, allow, limit, tool

TURNS = (50, 500)
APPROVER = User("approver", roles=["approver"])
NOTE = (
    "The parcel was left at the side door on Tuesday, and the box was wet. Two of the items look used, and one has no "
    "label. Please send the refund to the card that I paid with, and tell me whether I have to return the packaging. "
)


def order(order_id: str) -> dict:
    """Make an order of about 1 KB, which is the same each time."""
    number = partial(random.Random(order_id).randrange, 10**7, 10**8)
    items = [
        {"id": f"ITEM-{number()}", "name": "Desk lamp, brass", "cents": number() // 10**4, "count": 1} for _ in range(5)
    ]
    address = {"name": "Mia Garcia", "street": "537 Main Street", "city": "Indianapolis", "zip": "46229"}
    ids = {"id": order_id, "account": f"ACC-{number()}"}
    return ids | {"status": "returned", "items": items, "address": address, "note": NOTE * 2}


@tool(effect="read", trusted_fields=["id", "account", "status", "items.*.id", "items.*.cents"])
async def get_order(order_id: str) -> dict:
    """Fetch an order, with the customer's address and note."""
    return order(order_id)


@tool
async def refund(account: str) -> bool:
    """Refund to an account."""
    return True


def _order_id(turn: int) -> str:
    return f"ORD-{70_000 + turn}"


async def _converse(gate: Gate, conversation: str, turns: int) -> None:
    here = {"user": conversation, "conversation": conversation}
    for order_id in map(_order_id, range(turns)):
        await gate.user_said(f"Thank you. Could you also look at my order {order_id}? It came last week.", **here)
        if (read := await gate.call("get_order", {"order_id": order_id}, **here)).state != "done":
            raise RuntimeError(f"A read ended as {read.state}: {read.reason}")


async def _write(gate: Gate, prefix: str, account: str, expected: tuple[str, str], number: int) -> None:
    conversation = f"{prefix}-{number}"
    write = await gate.call("refund", {"account": account}, user=conversation, conversation=conversation)
    if (write.state, write.origins["account"]) != expected:
        raise RuntimeError(f"A write ended as {write.state}, with the origins {write.origins}.")


async def _measure(folder: Path, times: int) -> list[list[object]]:
    cases = {
        "The value is in the first result": (order(_order_id(0))["account"], ("done", "tool")),
        "The value is nowhere, so the write asks": ("ACC-00000000", ("waiting", "model")),
        "The same, with a value of which each result holds a part": ("Indianapolis-7", ("waiting", "model")),
    }
    policy = [allow("refund", after_untrusted="grounded"), limit("*", 10**6, window="1m")]
    with Gate([get_order, refund], policy, folder / "ledger.db") as gate:
        for turns in TURNS:
            for number in range(times):
                await _converse(gate, f"{turns}-{number}", turns)
        rows = []
        for name, case in cases.items():
            short, long = await median_ms([partial(_write, gate, str(turns), *case) for turns in TURNS], times, 1)
            rows.append([name, short, long, long / short])
            for waiting in await gate.pending():  # The next write would queue behind it.
                await gate.reject(waiting.id, by=APPROVER)
    return rows


def measure(folder: Path, share: float) -> str:
    rows = asyncio.run(_measure(folder, max(round(21 * share), 1)))
    size = len(json.dumps(order(_order_id(0))))
    head = ["", *(f"After {turns} turns (ms)" for turns in TURNS), "Ratio"]
    return f"{table(head, rows)}\nA result has {size:,} characters.\n"
