"""Pydantic AI. Its durable set-up is a DBOS workflow on SQLite, in which each request and each tool is a step."""

from functools import cache

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.compare.workloads import INSTRUCTIONS


@cache
def launch(folder):
    """Once for the process, after every workflow is declared."""
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{folder}/dbos.db", "log_level": "ERROR"})
    DBOS.launch()


async def build(workload, url, store):
    tools, capabilities = workload.functions(), []
    if store:
        from dbos import DBOS
        from pydantic_ai.durable_exec.dbos import DBOSDurability

        tools = [DBOS.step(name=f"{workload.name}.{each.__name__}")(each) for each in tools]
        capabilities = [DBOSDurability()]
    model = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=url, api_key="none"))
    agent = Agent(model, name=workload.name, instructions=INSTRUCTIONS, tools=tools, capabilities=capabilities)

    async def run(message, run_id):
        return (await agent.run(message, usage_limits=UsageLimits(request_limit=1000))).output

    if not store:
        return run
    workflow = DBOS.workflow(name=workload.name)(run)

    async def run_durably(message, run_id):
        launch(store.parent)
        return await workflow(message, run_id)

    return run_durably
