"""Under Pydantic AI, a write happens once in a run and again in the next. The package is real, the model scripted."""

from dataclasses import replace

import pytest
from adapters.shop import LEAD, PAY, PAY_MUCH

from callgate import ConfigError
from callgate.testing import call

ONE_MORE, LOOK = "One more, please", call("look")


def look():
    """Look around."""
    from pydantic_ai import ToolReturn

    return ToolReturn("It follows.", content="Nothing.")


def summarise(messages):
    from pydantic_ai import ModelRequest

    return [ModelRequest.user_text_prompt("Pay."), *messages[-2:]] if len(messages) > 2 else messages


@pytest.fixture
def gated(shop):
    from callgate.adapters.pydantic_ai import GateTools

    return GateTools(shop.gate, user="u", conversation="c")


@pytest.fixture
def agent(shop, gated):
    from adapters.scripted_models import scripted_pydantic_model
    from pydantic_ai import Agent, DeferredToolRequests

    def make(*capabilities, toolset=gated, tools=(look,)):
        model, output = scripted_pydantic_model(shop), [str, DeferredToolRequests]
        return Agent(model, toolsets=[toolset], tools=tools, capabilities=capabilities, output_type=output)

    return make


def stored(result):
    from pydantic_ai.messages import ModelMessagesTypeAdapter

    return ModelMessagesTypeAdapter.validate_json(result.all_messages_json())


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("process", [list, summarise])
async def test_a_run_outlasts_rewritten_history_a_pause_and_its_replay(shop, agent, gated, process, is_dynamic):
    from pydantic_ai.capabilities import ProcessHistory

    desk, history = agent(ProcessHistory(process), toolset=(lambda ctx: gated) if is_dynamic else gated), []
    for runs in (1, 2):
        shop.script(PAY, LOOK, PAY, PAY_MUCH, LOOK, PAY, "Paid.", PAY_MUCH)
        paused = await desk.run(ONE_MORE, message_history=history)
        shop.approve()
        for _ in ("once", "and in a replay"):
            done = await desk.run(message_history=stored(paused), deferred_tool_results=await gated.resume(paused))
        assert isinstance(done.output, str) and shop.paid == [7, 900] * runs
        history = stored(done)


@pytest.mark.parametrize("process", [list, summarise])
async def test_going_on_from_the_history_after_a_crash_repeats_no_write(shop, agent, process):
    from pydantic_ai import capture_run_messages
    from pydantic_ai.capabilities import ProcessHistory

    desk = agent(ProcessHistory(process))
    shop.script(PAY, LOOK, LOOK, OSError(), PAY)
    with capture_run_messages() as messages, pytest.raises(OSError):
        await desk.run(ONE_MORE)
    assert (await desk.run(message_history=messages)).output == "Done." and shop.paid == [7]


async def test_a_prompt_at_the_end_of_the_history_starts_a_run(shop, agent):
    from pydantic_ai import ModelRequest

    history = []
    for _ in range(2):
        shop.script(PAY, PAY)
        history = stored(await agent().run(message_history=[*history, ModelRequest.user_text_prompt(ONE_MORE)]))
    assert shop.paid == [7, 7]


async def test_a_prompt_that_comes_with_an_approval_starts_a_run_after_the_approved_call(shop, agent, gated):
    shop.script(PAY, PAY_MUCH, PAY)
    paused = await agent().run(ONE_MORE)
    approved = shop.approve()
    await agent().run(ONE_MORE, message_history=stored(paused), deferred_tool_results=await gated.resume(paused))
    assert shop.paid == [7, 900, 7] and len((await shop.gate.get_run(approved.run_id)).calls) == 2


async def test_a_history_that_has_lost_its_ids_runs_the_approved_call_once(shop, agent, gated):
    shop.script(PAY, PAY_MUCH, PAY)
    paused = await agent().run(ONE_MORE)
    shop.approve()
    for number in range(2):
        history = [replace(each, run_id=None) for each in stored(paused)]
        last = next(each for each in reversed(history) if each.kind == "response")
        last.provider_response_id = f"rebuilt-{number}"
        await agent().run(message_history=history, deferred_tool_results=await gated.resume(paused))
    assert shop.paid == [7, 900] and await shop.gate.pending() == []


async def test_agents_inside_tools_share_the_outer_run(shop, agent):
    async def delegate(task: str) -> str:
        """Hand a task over."""
        return (await agent().run(task)).output

    for runs in (1, 2):
        shop.script(call("delegate", task="Pay"), PAY, "Paid.", call("delegate", task="Pay"), PAY, "Paid.", PAY)
        await agent(tools=[delegate]).run(ONE_MORE)
        assert shop.paid == [7] * runs


@pytest.mark.parametrize("answer", ["none", "approved", "changed", "rejected"])
async def test_override_args_runs_only_what_the_gate_has_approved(shop, agent, gated, answer):
    from pydantic_ai import ToolApproved

    shop.script(PAY_MUCH)
    paused = await agent().run(ONE_MORE)
    (waiting,) = await gated.waiting(paused)
    if answer == "rejected":
        await shop.gate.reject(waiting.id, LEAD)
    elif answer != "none":
        shop.approve(arguments={"cents": 50} if answer == "changed" else None)
    results = await gated.resume(paused)
    results.approvals["c0"] = ToolApproved(override_args={"cents": 50})
    resuming = agent().run(message_history=stored(paused), deferred_tool_results=results)
    if answer in ("changed", "rejected"):
        assert (await resuming).output == "Done."
    else:
        with pytest.raises(ConfigError, match=r"gate\.approve\(call\.id, by, arguments="):
            await resuming
    assert shop.paid == ([50] if answer == "changed" else [])


async def test_the_next_prompt_starts_a_run_while_the_last_ones_block_is_open(shop, agent):
    shop.script(PAY, "Paid.", PAY)
    async with (made := agent()).iter("Pay") as first:
        async for _ in first:
            pass
        await made.run("Pay", message_history=first.result.all_messages())
    assert shop.paid == [7, 7]


async def test_a_stream_is_not_taken_for_a_run_with_nothing_waiting(gated):
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel

    async with Agent(TestModel()).run_stream("Hello") as stream:
        with pytest.raises(ConfigError, match="get_output"):
            await gated.waiting(stream)
