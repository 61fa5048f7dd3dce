"""LangChain's agent on LangGraph. In memory it has no checkpointer; its durable set-up has the one for SQLite."""

from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from benchmarks.compare.workloads import INSTRUCTIONS


async def build(workload, url, store):
    checkpointer = None
    if store:
        import aiosqlite
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        checkpointer = AsyncSqliteSaver(await aiosqlite.connect(f"{store}.db"))
    model = ChatOpenAI(model="scripted", base_url=url, api_key="none")
    tools = [tool(each, parse_docstring=True) for each in workload.functions()]
    agent = create_agent(model, tools, system_prompt=INSTRUCTIONS, checkpointer=checkpointer)

    async def run(message, run_id):
        state = await agent.ainvoke({"messages": [("user", message)]}, {"configurable": {"thread_id": run_id}})
        return state["messages"][-1].content

    return run
