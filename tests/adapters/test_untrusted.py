"""Attachments and a provider's own tools mark the conversation under each framework. The model is scripted."""

from importlib import import_module

import pytest
from adapters.desk import POLICY, Desk
from hosted import IMAGE, hosted_reply

from callgate.testing import call

PICTURES = {
    "AgentsSdk": lambda: [{"type": "input_image", "image_url": IMAGE, "detail": "auto"}],
    "AgentsSdkStreamed": lambda: [{"type": "input_file", "file_id": "file_1"}],
    "PydanticAi": lambda: ["Look.", import_module("pydantic_ai").BinaryContent(b"png", media_type="image/png")],
    "LangChain": lambda: [{"type": "image_url", "image_url": {"url": IMAGE}}],
}


@pytest.fixture(params=PICTURES)
async def app(request, provider, sqlite_gates):
    kind = getattr(import_module("adapters.frameworks"), request.param)
    options = {} if request.param.startswith("AgentsSdk") else {"responses": True}
    made = kind(provider, sqlite_gates(Desk().tools, POLICY), **options)
    yield made
    if made.client:
        await made.client.close()


async def test_an_attachment_makes_a_write_ask(app, provider):
    provider.add(call("reserve", order=1), "Done.", call("reserve", order=2))
    assert app.answer(await app.say("Reserve")) == "Done."
    (waiting,) = await app.gated.waiting(await app.say(PICTURES[type(app).__name__]()))
    assert waiting.rule == "untrusted" and waiting.untrusted.startswith("an attachment")


@pytest.mark.parametrize("with_call", [True, False])
async def test_a_hosted_search_makes_a_write_ask(app, provider, with_call):
    provider.add(hosted_reply("responses search", with_call)[1], call("reserve", order=1))
    paused = await app.say("Look it up")
    (waiting,) = await app.gated.waiting(paused if with_call else await app.say("Go on"))
    assert waiting.rule == "untrusted" and "web_search" in waiting.untrusted


async def test_an_agents_own_hooks_still_hear_everything(provider, sqlite_gates):
    heard = []

    class Hooks(import_module("agents").AgentHooks):
        log = heard

        async def on_llm_end(self, *_):
            heard.append("reply")

        async def on_tool_end(self, *_):
            heard.append("tool")

    app = import_module("adapters.frameworks").AgentsSdk(provider, sqlite_gates(Desk().tools, POLICY))
    app.agent.hooks = Hooks()
    provider.add(call("reserve", order=1), "Done.")
    async with app.client:
        await app.say("Reserve")
    assert app.agent.clone().hooks.log == ["reply", "tool", "reply"]
