import aiosqlite
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command

from benchmarks.faults import bank


async def run(url, given, asks=False, tools=(bank.pay,)):
    graph = create_agent(
        ChatOpenAI(model="scripted", base_url=url, api_key="none"),
        tools,
        middleware=[HumanInTheLoopMiddleware({"pay": True})] if asks else [],
        checkpointer=AsyncSqliteSaver(await aiosqlite.connect("checkpoints.db")),
    )
    given = {"messages": [("user", given)]} if isinstance(given, str) else given
    await graph.ainvoke(given, {"configurable": {"thread_id": "c"}}, durability="sync")


start = run


async def recover(url):
    await run(url, None)


async def pause(url):
    await run(url, "once", asks=True)


async def resume(url):
    await run(url, Command(resume={"decisions": [{"type": "approve"}]}), asks=True)


async def mcp(url):
    from langchain.mcp import MCPAdapter

    async with MCPAdapter({"mcpServers": {"bank": bank.MCP_SERVER}}) as adapter:
        await run(url, "good and bad", tools=await adapter.list_tools())
