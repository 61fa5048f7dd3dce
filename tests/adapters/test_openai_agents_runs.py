"""Under the Agents SDK, a write happens once in a run and again in the next. The SDK is real, the model scripted."""

import asyncio
from contextlib import closing

import pytest
from adapters.shop import PAY, PAY_MUCH

from callgate.testing import call

ONE_MORE = "One more, please"


@pytest.fixture
def look():
    from agents import function_tool

    return function_tool(lambda: "Nothing.", name_override="look", needs_approval=True)


@pytest.fixture
def gated(shop):
    from callgate.adapters.openai_agents import GateTools

    return GateTools(shop.gate, user="u", conversation="c")


@pytest.fixture
def billing(shop, gated):
    from adapters.scripted_models import ScriptedSdkModel
    from agents import Agent

    return Agent("billing", model=ScriptedSdkModel(shop), tools=gated.tools)


def desk_with(billing, *tools, **options):
    from agents import Agent

    return Agent("desk", model=billing.model, tools=[billing.as_tool("billing", "Ask billing."), *tools], **options)


async def loaded(agent, paused):
    from agents import RunState

    return await RunState.from_string(agent, paused.to_state().to_string())


@pytest.mark.parametrize("shares_context", [False, True])
async def test_the_same_input_is_a_new_run(shop, billing, shares_context):
    from agents import RunContextWrapper, Runner

    context = RunContextWrapper(None) if shares_context else None
    for runs in (1, 2):
        shop.script(*([PAY, PAY] if context is None else [PAY.with_id(f"a{runs}"), PAY.with_id(f"b{runs}")]))
        await Runner.run(billing, ONE_MORE, context=context)
        assert shop.paid == [7] * runs


async def test_runs_side_by_side_are_two(shop, billing, gated):
    from agents import Runner

    shop.script(PAY_MUCH.with_id("c"), call("pay", cents=901).with_id("c"))
    results = await asyncio.gather(Runner.run(billing, ONE_MORE), Runner.run(billing, ONE_MORE))
    assert [[call.arguments["cents"] for call in await gated.waiting(each)] for each in results] == [[900], [901]]


@pytest.mark.parametrize("is_stored", [True, False])
async def test_a_run_outlasts_a_hand_off_a_pause_and_its_replay(shop, billing, gated, is_stored):
    from agents import RunConfig, Runner

    triage = billing.clone(name="triage", handoffs=[billing])
    for runs in (1, 2):
        shop.script(PAY, call("transfer_to_billing"), PAY, PAY_MUCH, PAY, "Paid.", PAY_MUCH)
        paused = await Runner.run(triage, ONE_MORE, run_config=RunConfig(nest_handoff_history=True))
        shop.approve()
        for _ in ("once", "and in a replay"):
            state = await loaded(triage, paused) if is_stored else paused
            assert not (await Runner.run(triage, await gated.resume(state))).interruptions
        assert shop.paid == [7, 900] * runs


@pytest.mark.parametrize("is_stored", [True, False])
async def test_an_agent_as_a_tool_shares_the_outer_run_and_its_waiting_call_is_listed(shop, billing, gated, is_stored):
    from agents import Runner

    desk, ask_billing = desk_with(billing), call("billing", input="Pay")
    for runs in (1, 2):
        shop.script(ask_billing, PAY, "Paid.", ask_billing, PAY, PAY_MUCH, "Paid.", ask_billing, PAY_MUCH, PAY)
        paused = await Runner.run(desk, ONE_MORE)
        for is_approved in (False, True):
            state = await loaded(desk, paused) if is_stored else paused
            assert await gated.waiting(state) == await shop.gate.pending() != []
            if is_approved:
                shop.approve()
            paused = await Runner.run(desk, await gated.resume(state))
        assert not paused.interruptions and shop.paid == [7, 900] * runs


async def test_going_on_from_a_session_after_a_crash_repeats_no_write(shop, billing):
    from agents import Runner, SQLiteSession

    with closing(SQLiteSession("c")) as session:
        shop.script(PAY, OSError(), PAY)
        with pytest.raises(OSError):
            await Runner.run(billing, ONE_MORE, session=session)
        await Runner.run(billing, [], session=session)
        assert shop.paid == [7]
        shop.script(PAY.with_id("next"))
        await Runner.run(billing, ONE_MORE, session=session)
    assert shop.paid == [7, 7]


@pytest.mark.parametrize("is_own_tool", [True, False])
async def test_an_inner_agent_keeps_its_run_through_a_pause_of_the_outer_one(shop, billing, look, is_own_tool):
    from agents import Runner, function_tool

    @function_tool(name_override="billing")
    async def own_tool(input: str) -> str:
        return (await Runner.run(billing, input)).final_output

    desk, inner = desk_with(billing, look), [call("billing", input="Pay"), PAY, "Paid."]
    desk = desk.clone(tools=[own_tool, look]) if is_own_tool else desk
    for runs in (1, 2):
        shop.script(*inner, call("look"), *inner)
        state = await loaded(desk, await Runner.run(desk, ONE_MORE))
        state.approve(*state.get_interruptions())
        await Runner.run(desk, state)
        assert shop.paid == [7] * runs


@pytest.mark.parametrize("way", ["own tool", "before a hand-off", "between two agents as tools"])
async def test_the_replay_of_a_pause_for_another_tool_repeats_no_write(shop, billing, look, way):
    from agents import Runner

    agent, before, after = {
        "own tool": (billing.clone(tools=[*billing.tools, look]), [], [PAY]),
        "before a hand-off": (desk_with(billing, look, handoffs=[billing]), [], [call("transfer_to_billing"), PAY]),
    }.get(way) or (desk_with(billing, look), *[[call("billing", input="Pay"), PAY, "Paid."]] * 2)
    shop.script(*before, call("look"), *after, "Done.", *after)
    paused = await Runner.run(agent, ONE_MORE)
    for _ in ("once", "and in a replay"):
        state = await loaded(agent, paused)
        state.approve(*state.get_interruptions())
        await Runner.run(agent, state)
    assert shop.paid == [7]
