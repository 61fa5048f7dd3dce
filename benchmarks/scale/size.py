"""A small ledger beside one of a million calls."""

import asyncio
import copy
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import httpx2

from benchmarks.measures import table
from benchmarks.scale.catalogue import call, median_ms, new_gate
from callgate import Gate, User
from callgate.gate.gate import runtime_of
from callgate.ledger import queries, sql
from callgate.ledger.rows import CallRow, EventRow, RunRow, new_id
from callgate.service import create_app

AUDITOR = User("auditor", ["auditor"])
PAGES = ("", "/runs", "/audit", "/overview")
USERS, TOOLS, CALLS_A_RUN, A_YEAR = 1000, 1000, 5, 365 * 86400


def fill(path: Path, calls: int) -> None:
    """Copies of one real call and its signed events, over a year. Making each for real would take too long."""
    with new_gate(path) as gate:
        asyncio.run(call(gate, "read_0", "u0"))
        ledger = runtime_of(gate).ledger
        (run,), (made,), events = ledger.read_blocking(lambda tx: [tx.rows(k, "") for k in (RunRow, CallRow, EventRow)])
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -1000000")

        def insert(row):
            connection.execute(*sql.insert(row))

        start = run.created_at - A_YEAR
        for number in range(calls):
            now, position = start + A_YEAR * number / calls, number % CALLS_A_RUN
            if position == 0:
                user = f"u{number // CALLS_A_RUN % USERS}"
                run.id, run.user_id, run.conversation, run.created_at = new_id("run"), user, f"~{user}", now
                run.calls, run.events, run.head = CALLS_A_RUN, 0, ""
            made.id, made.position, made.tool = new_id("call"), position, f"read_{number % (TOOLS - 1)}"
            made.created_at = made.started_at = now
            for row in (made, *events):
                row.run_id, row.user_id, row.conversation, row.tool = run.id, user, run.conversation, made.tool
            insert(made)
            for event in map(copy.copy, events):
                event.id, event.position, event.time, event.call_id = None, run.events, now, made.id
                ledger.chain_keys.sign(event, run.head)
                run.events, run.head = run.events + 1, event.hash
                insert(event)
            if position == CALLS_A_RUN - 1:
                insert(run)


def peak_mb(*command: object) -> float:
    """Of the CLI, by its own account: a child's `ru_maxrss` starts from its parent's."""
    code = "import sys; from benchmarks.measures import memory_mb; from callgate.cli import main; "
    code += "assert main(sys.argv[1:]) == 0; print(memory_mb('VmHWM'), file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True
    )
    return float(done.stderr.split()[-1])


async def timed(gates: list[Gate], share: float) -> list[list[object]]:
    async def read(gate, number):
        await call(gate, f"read_{number * 7 % (TOOLS - 1)}", f"u{number % 50}")

    async def page(client, path, number):
        (await client.get(f"/console{path}")).raise_for_status()

    apps = [create_app(gate, identify=lambda request: AUDITOR) for gate in gates]
    clients = [httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://console") for app in apps]
    work = {
        "`gate.call`, a read": ([partial(read, gate) for gate in gates], max(100, int(6000 * share))),
        "`pending`": ([lambda _, gate=gate: gate.pending() for gate in gates], 20),
        "`runs`": (
            [lambda _, g=gate: runtime_of(g).ledger.read(lambda tx: queries.recent_runs(tx, 20)) for gate in gates],
            20,
        ),
        **{f"`/console{path}`": ([partial(page, client, path) for client in clients], 5) for path in PAGES},
    }
    return [[f"{name} (ms)", *await median_ms(*each)] for name, each in work.items()]


def measure(folder: Path, share: float) -> str:
    sizes = {folder / "small.db": 1000, folder / "large.db": int(1_000_000 * share)}
    for path, calls in sizes.items():
        fill(path, calls)
    os.sync()
    rows = [["Ledger (MB)", *(path.stat().st_size / 2**20 for path in sizes)]]
    with new_gate(folder / "small.db", TOOLS, 100) as small, new_gate(folder / "large.db", TOOLS, 100) as large:
        rows += asyncio.run(timed([small, large], share))
    for command in ("export", "verify"):
        rows.append(
            [f"`audit {command}`, peak memory (MB)", *(peak_mb("audit", command, "--ledger", p) for p in sizes)]
        )
    head = ["", *(f"{calls:,} calls" for calls in sizes.values()), "Ratio"]
    return table(head, [[*row, row[2] / row[1]] for row in rows])
