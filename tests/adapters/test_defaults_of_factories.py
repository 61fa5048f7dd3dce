"""Under each framework, an approved call runs with the default that its approver saw. The model is scripted."""

import uuid
from importlib import import_module

import pytest
from adapters.desk import LEAD
from pydantic import Field

from callgate import ask, tool
from callgate.testing import call


@pytest.mark.parametrize("framework", ["AgentsSdk", "PydanticAi", "LangChain"])
async def test_the_id_that_was_approved_runs(framework, provider, sqlite_gates):
    @tool
    def announce(text: str, id: str = Field(default_factory=lambda: uuid.uuid4().hex)) -> str:
        """Send a notice."""
        return id

    gate = sqlite_gates([announce], [ask("announce", approvers="lead")])
    app = getattr(import_module("adapters.frameworks"), framework)(provider, gate, conversation="c")
    provider.add(call("announce", text="sale"), "Answered.")
    paused = await app.say("Announce the sale")
    (waiting,) = await app.gated.waiting(paused)
    await gate.approve(waiting.id, by=LEAD)
    assert app.answer(await app.resume(app.save(paused)))
    assert (await gate.get_call(waiting.id)).result == waiting.arguments["id"]
    if app.client:
        await app.client.close()
