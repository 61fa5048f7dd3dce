"""The OpenAI Agents SDK. Its durable set-up is a session in a SQLite file."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool
from openai import AsyncOpenAI

from benchmarks.compare.workloads import INSTRUCTIONS


async def build(workload, url, store):
    model = OpenAIChatCompletionsModel("scripted", AsyncOpenAI(base_url=url, api_key="none"))
    tools = [function_tool(each) for each in workload.functions()]
    agent = Agent(name="desk", instructions=INSTRUCTIONS, model=model, tools=tools)

    async def run(message, run_id):
        session = SQLiteSession(run_id, f"{store}.db") if store else None
        result = await Runner.run(agent, message, session=session, max_turns=1000)
        if session:
            session.close()
        return result.final_output

    return run
