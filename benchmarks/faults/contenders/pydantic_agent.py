"""Each run is a DBOS workflow and the tool a step. With OPT_IN, both resumes start the same workflow."""

import os
from pathlib import Path
from uuid import uuid4

from dbos import DBOS, SetWorkflowID
from fastmcp.client.transports import StdioTransport
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, Tool
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelMessagesTypeAdapter
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.faults import bank


def workflow(url, asks=False, **options):
    agent = Agent(
        OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=url, api_key="none")),
        name="desk",
        output_type=[str, DeferredToolRequests],
        capabilities=[DBOSDurability()],
        **(options or {"tools": [Tool(DBOS.step(name="pay")(bank.pay), requires_approval=asks)]}),
    )

    @DBOS.workflow(name="run")
    async def run(message, history=None):
        more = history and {
            "message_history": ModelMessagesTypeAdapter.validate_json(history),
            "deferred_tool_results": DeferredToolResults(approvals={"call_0": True}),
        }
        return (await agent.run(message, **(more or {}))).all_messages_json()

    # Two live workers need two ids, or each would take the other's workflow for its own from before a crash.
    config = {"name": "bench", "system_database_url": "sqlite:///dbos.db", "log_level": "ERROR"}
    DBOS(config=config | {"application_version": "1", "executor_id": str(os.getpid()) if asks else "one"})
    DBOS.launch()
    return run


async def start(url, message):
    with SetWorkflowID("run"):
        await workflow(url)(message)


async def recover(url):
    workflow(url)
    await (await DBOS.retrieve_workflow_async("run")).get_result()


async def pause(url):
    Path("history").write_bytes(await workflow(url, asks=True)("once"))


async def resume(url):
    run = workflow(url, asks=True)
    with SetWorkflowID("resume" if os.environ["OPT_IN"] else uuid4().hex):
        handle = await DBOS.start_workflow_async(run, None, Path("history").read_bytes())
    await handle.get_result()


async def mcp(url):
    await workflow(url, toolsets=[MCPToolset(StdioTransport(**bank.MCP_SERVER), id="bank")])("good and bad")
