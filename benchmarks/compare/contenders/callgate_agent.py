"""callgate with everything on: each call is validated, meets a rule and a limit, and is stored and audited."""

from benchmarks.compare.workloads import INSTRUCTIONS
from callgate import Agent, Budget, Gate, Model, allow, deny, limit, tool


async def build(workload, url, store):
    policy = [
        allow("*", after_untrusted=True),
        deny("*", when="args.order_id > 1000000"),
        limit("*", max=1000, per="user", window="1m"),
    ]
    gate = Gate([tool(effect=workload.effect)(each) for each in workload.functions()], policy, f"{store}.db")
    model = Model("chat:scripted", base_url=url, api_key="none")
    agent = Agent(model, gate, instructions=INSTRUCTIONS, budget=Budget(steps=1000, calls=1000))

    async def run(message, run_id):
        done = await agent.run(message, user=run_id, conversation=run_id)
        return done.text or done.reason

    return run
