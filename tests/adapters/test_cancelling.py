"""A framework's cancel or time-out cuts no write short. The model is scripted."""

import asyncio
from importlib import import_module

import pytest

from callgate import Context, allow, tool
from callgate.testing import call


@pytest.mark.parametrize("framework", ["AgentsSdk", "PydanticAi", "LangChain", "LangGraph"])
async def test_a_started_write_finishes_and_is_recorded(framework, provider, sqlite_gates):
    started, go, calls = asyncio.Event(), asyncio.Event(), []

    @tool
    async def pay(ctx: Context) -> int:
        calls.append(ctx.call_id)
        started.set()
        await go.wait()
        return 4711

    gate = sqlite_gates([pay], [allow("pay")])
    app = getattr(import_module("adapters.frameworks"), framework)(provider, gate)
    provider.add(call("pay"))
    task = asyncio.create_task(app.say("Pay"))
    await started.wait()
    task.cancel()
    await asyncio.wait([task], timeout=0.1)
    go.set()
    await asyncio.wait([task])
    while (made := await gate.get_call(calls[0])).state == "running":  # A framework may not wait for its tool.
        await asyncio.sleep(0.01)
    assert (task.cancelled(), made.state, made.result) == (True, "done", 4711)
    if app.client:
        await app.client.close()
