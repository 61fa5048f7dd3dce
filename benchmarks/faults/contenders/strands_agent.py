from pathlib import Path

from mcp import StdioServerParameters, stdio_client
from openai import AsyncOpenAI
from strands import Agent, ToolContext, tool
from strands.models.openai import OpenAIModel
from strands.session import SnapshotSessionManager
from strands.storage import LocalFileStorage
from strands.tools.mcp import MCPClient

from benchmarks.faults import bank


@tool(context=True, name="pay")
async def pay_if_approved(order: int, tool_context: ToolContext) -> str:
    """Pay for an order."""
    return await bank.pay(order) if tool_context.interrupt("approval") else "Rejected."


def agent(url, *tools):
    return Agent(
        OpenAIModel(AsyncOpenAI(base_url=url, api_key="none"), model_id="scripted", stream=False),
        tools=list(tools) or [tool(bank.pay)],
        callback_handler=None,
        session_manager=SnapshotSessionManager("c", storage=LocalFileStorage("store"), save_latest_on="message"),
    )


async def start(url, message):
    await agent(url).invoke_async(message)


async def recover(url):
    await agent(url).invoke_async(None)


async def pause(url):
    Path("interrupt").write_text((await agent(url, pay_if_approved).invoke_async("once")).interrupts[0].id)


async def resume(url):
    response = {"interruptId": Path("interrupt").read_text(), "response": True}
    await agent(url, pay_if_approved).invoke_async([{"interruptResponse": response}])


async def mcp(url):
    with MCPClient(lambda: stdio_client(StdioServerParameters(**bank.MCP_SERVER))) as client:
        await agent(url, *client.list_tools_sync()).invoke_async("good and bad")
