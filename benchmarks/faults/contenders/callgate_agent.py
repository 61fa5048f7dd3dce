import asyncio
import os
from contextlib import suppress

from benchmarks.faults import bank
from callgate import Agent, Conflict, Gate, Model, User, allow, ask, tool
from callgate.mcp import connect

os.environ["CALLGATE_LEASE_SECONDS"] = "2"  # Less to wait out after the kill.


def agent(url, rule=allow, tools=None):
    gate = Gate([tools or tool(bank.pay)], [rule("*")], "callgate.db")  # Each trial has a working folder of its own.
    return Agent(Model("chat:scripted", base_url=url, api_key="none"), gate)


async def start(url, message):
    await agent(url).run(message, user="u", run_id="run")


async def recover(url):
    resumed = agent(url)
    while (run := await resumed.resume("run")).status == "running":
        await asyncio.sleep(0.1)
    assert run.status == "done"


async def pause(url):
    await agent(url, ask).run("once", user="u", run_id="run")


async def resume(url):
    resumed = agent(url, ask)
    with suppress(Conflict):
        await resumed.gate.approve((await resumed.gate.get_run("run")).calls[0].id, by=User("lead", roles=["approver"]))
    await resumed.resume("run")


async def mcp(url):
    with connect({"mcpServers": {"bank": bank.MCP_SERVER}}) as servers:
        await agent(url, tools=servers).run("good and bad", user="u")
