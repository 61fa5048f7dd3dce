"""One read, in the same process and through the HTTP service; and an MCP server's, with and without the proxy."""

import asyncio
import json
import re
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
from mcp import Client, StdioServerParameters

from benchmarks.faults import bank
from benchmarks.measures import table
from benchmarks.processes import answer, started
from benchmarks.scale.catalogue import ARGUMENTS, call, median_ms, new_gate
from callgate.gate.gate import runtime_of
from callgate.ledger import access

POLICY = '[[limit]]\ntools = "*"\nmax = 1_000_000\nwindow = "1m"'


def gate():
    """For `callgate serve`."""
    return new_gate(None)


async def timed(folder: Path, times: int) -> list[float]:
    async with AsyncExitStack() as stack:
        own = stack.enter_context(new_gate(folder / "served.db"))
        _, secret = runtime_of(own).ledger.write_blocking(lambda tx: access.create_key(tx, "bench", "run"))
        options = "--port", 0, "--rate-limit", 10**6, "--ledger", folder / "served.db"
        greeting = answer(stack.enter_context(started("callgate", "serve", f"{__name__}:gate", *options)))
        url, headers = re.search(r"http://\S+", greeting)[0], {"Authorization": f"Bearer {secret}"}
        session = await stack.enter_async_context(aiohttp.ClientSession(url, headers=headers))

        (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"bank": bank.MCP_SERVER | {"effect": "read"}}}))
        (folder / "policy.toml").write_text(POLICY)
        proxy = {"command": sys.executable, "args": ["-m", "callgate", "mcp", "--policy", "policy.toml"]}
        plain, proxied = [
            await stack.enter_async_context(Client(StdioServerParameters(**each, cwd=folder)))
            for each in (bank.MCP_SERVER, proxy)
        ]

        async def over_http(number: int) -> None:
            async with session.post("/v1/calls", json={"tool": "read_0", "arguments": ARGUMENTS, "user": "u"}) as sent:
                assert (await sent.json())["state"] == "done"

        async def over_mcp(client: Client, name: str) -> None:
            assert not (await client.call_tool(name, {"order": 7})).is_error

        ways = [lambda _: call(own, "read_0", "u"), over_http]
        return await median_ms(
            [*ways, lambda _: over_mcp(plain, "pay"), lambda _: over_mcp(proxied, "bank__pay")], times
        )


def measure(folder: Path, share: float) -> str:
    direct, served, plain, proxied = asyncio.run(timed(folder, max(20, int(1000 * share))))
    rows = [
        ["HTTP service, against `gate.call` in the same process", direct, served, served - direct],
        ["MCP proxy, against the official client on the server itself", plain, proxied, proxied - plain],
    ]
    return table(["", "Direct (ms)", "Through it (ms)", "Added (ms)"], rows)
