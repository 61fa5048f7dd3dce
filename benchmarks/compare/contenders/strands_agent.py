"""Strands Agents. Its durable set-up is a snapshot in a file, saved after each message."""

from openai import AsyncOpenAI
from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager
from strands.models.openai import OpenAIModel
from strands.session import SnapshotSessionManager
from strands.storage import LocalFileStorage

from benchmarks.compare.workloads import INSTRUCTIONS


async def build(workload, url, store):
    # Left to itself, it makes a client for each request and streams the reply.
    model = OpenAIModel(AsyncOpenAI(base_url=url, api_key="none"), model_id="scripted", stream=False)
    tools = [tool(each) for each in workload.functions()]
    storage = store and LocalFileStorage(str(store))

    async def run(message, run_id):
        agent = Agent(  # An agent holds one conversation.
            model,
            tools=tools,
            system_prompt=INSTRUCTIONS,
            callback_handler=None,
            conversation_manager=NullConversationManager(),
            session_manager=storage and SnapshotSessionManager(run_id, storage=storage, save_latest_on="message"),
        )
        return str(await agent.invoke_async(message))

    return run
