"""It has no resume after a crash, so the application runs the message again in its session."""

from pathlib import Path

from agents import Agent, OpenAIChatCompletionsModel, Runner, RunState, SQLiteSession, function_tool
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI

from benchmarks.faults import bank


def agent(url, asks=False, **options):
    model = OpenAIChatCompletionsModel("scripted", AsyncOpenAI(base_url=url, api_key="none"))
    return Agent("desk", model=model, **(options or {"tools": [function_tool(bank.pay, needs_approval=asks)]}))


def run(agent, given):
    return Runner.run(agent, given, session=SQLiteSession("c", "session.db"))


async def start(url, message):
    await run(agent(url), message)


async def recover(url):
    await run(agent(url), "once")


async def pause(url):
    Path("state").write_text((await run(agent(url, asks=True), "once")).to_state().to_string())


async def resume(url):
    resumed = agent(url, asks=True)
    state = await RunState.from_string(resumed, Path("state").read_text())
    state.approve(state.get_interruptions()[0])
    await run(resumed, state)


async def mcp(url):
    async with MCPServerStdio(bank.MCP_SERVER) as server:
        await run(agent(url, mcp_servers=[server]), "good and bad")
