"""A tool's images and PDFs reach the model under each framework. The packages are real and the model is scripted."""

import base64
import json
from importlib import import_module

import pytest

from callgate import File, allow, tool
from callgate.testing import call

CHART, INVOICE = b"\x89PNG\r\n\x1a\nchart", b"%PDF-1.4 invoice"


@pytest.fixture
async def app(kind, responses, provider, sqlite_gates):
    @tool(effect="read")
    def scan(trusted: bool) -> list[File]:
        """Scan the papers."""
        return [File(CHART, "image/png", trusted=trusted), File(INVOICE, "application/pdf", trusted=trusted)]

    @tool
    def pay() -> bool:
        """Pay."""
        return True

    gate = sqlite_gates([scan, pay], [allow("pay")])
    made = getattr(import_module("adapters.frameworks"), kind)(provider, gate, responses=responses)
    yield made
    if made.client:
        await made.client.close()


def roles_that_hold(data, request):
    items = request.get("messages") or request["input"]
    return [item.get("role", "output") for item in items if base64.b64encode(data).decode() in json.dumps(item)]


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
@pytest.mark.parametrize("kind", ["AgentsSdk", "PydanticAi", "LangChain"])
async def test_the_model_sees_each_file_once_and_only_an_untrusted_one_marks(app, provider, responses):
    provider.add(call("scan", trusted=True), call("pay"), "Paid.", call("scan", trusted=False), call("pay"))
    assert app.answer(await app.say("Pay")) == "Paid."
    for request in provider.requests[1:]:
        assert (
            roles_that_hold(CHART, request) == roles_that_hold(INVOICE, request) == ["output" if responses else "user"]
        )
    assert [each.rule for each in await app.gated.waiting(await app.say("Again"))] == ["untrusted"]


@pytest.mark.parametrize(("kind", "responses"), [("LangGraph", False)])
async def test_the_model_is_told_of_files_that_chat_completions_has_no_place_for(app, provider):
    provider.add([call("scan", trusted=True), call("pay")], lambda asked: asked.results[0])
    assert "can't be shown" in app.answer(await app.say("Pay")) and not roles_that_hold(CHART, provider.requests[-1])


@pytest.mark.parametrize(("kind", "responses"), [("LangChain", False)])
async def test_a_loop_outside_any_graph_gets_a_result_that_every_format_takes(app, provider):
    provider.add(call("scan", trusted=True), lambda asked: asked.results[0])
    model, tools = app.model.bind_tools(app.gated.tools), {each.name: each for each in app.gated.tools}
    reply = await model.ainvoke("Scan")
    result = await tools["scan"].ainvoke(reply.tool_calls[0], {"configurable": {"thread_id": "c"}})
    assert "can't be shown" in (await model.ainvoke([("user", "Scan"), reply, result])).text
