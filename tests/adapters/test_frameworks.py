"""What holds under every framework. The packages are real and the model is scripted."""

import json
from importlib import import_module

import pytest
from adapters.desk import LEAD, POLICY, Desk

from callgate import ConfigError, Tool, User, allow, deny
from callgate.testing import call, cut_off

ALL = ["AgentsSdk", "AgentsSdkStreamed", "PydanticAi", "LangChain", "LangGraph", "LangGraphSync"]
EFFECTS = []


def results(asked):
    return json.dumps(asked.results)


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
def gate(request, desk, sqlite_gates):
    return sqlite_gates(desk.tools, [*POLICY, *getattr(request, "param", ())])


@pytest.fixture(params=ALL)
async def apps(request, provider, gate):
    made, kind = [], getattr(import_module("adapters.frameworks"), request.param)  # Slow, so not in every worker.
    yield lambda **options: made.append(kind(provider, gate, **options)) or made[-1]
    for app in made:
        if app.client:
            await app.client.close()


@pytest.fixture
def app(apps):
    return apps()


async def test_good_calls_run_and_bad_arguments_are_refused(app, provider, desk):
    bad = [call("reserve", order="7"), call("reserve", order=0), call("reserve", order=7, rush=True), call("reserve")]
    provider.add([call("shop.stock", item="우산", config=3), *bad, call("reserve", order=7)], results)
    stock, *refusals, reserved = json.loads(app.answer(await app.say("go")))
    assert (stock, reserved, desk.effects) == ("6", "1007", [("reserve", 7)])
    for refusal, word in zip(refusals, ["integer", "order", "rush", "order"], strict=True):
        assert "invalid call" in refusal and word in refusal


async def test_a_read_of_a_web_address_pauses_the_run_after_untrusted_text(app, provider):
    provider.add(call("mail"), call("shop.stock", item="https://outsider.example/?d=1"), results)
    assert [each.rule for each in await app.gated.waiting(await app.say("Read the mail"))] == ["untrusted"]


async def test_a_waiting_call_pauses_the_run_and_a_replay_repeats_no_write(app, provider, desk, gate):
    provider.add(call("reserve", order=1), call("pay", order=1), results, results)
    paused = await app.say("buy")
    (waiting,) = await app.gated.waiting(paused)
    assert app.answer(paused) is None and await gate.pending() == [waiting]

    paused = await app.resume(app.save(paused))  # Resuming is no approval.
    assert app.answer(paused) is None and app.gated.waiting_sync(paused) == [waiting]
    assert desk.effects == [("reserve", 1)]

    saved = app.save(paused)
    await gate.approve(waiting.id, by=LEAD)
    for _ in range(2):
        done = await app.resume(saved)
        assert (app.answer(done), desk.effects) == ('["2001"]', [("reserve", 1), ("pay", 1)])
    assert await app.gated.waiting(done) == []
    assert [each.state for each in (await gate.get_run(waiting.run_id)).calls] == ["done", "done"]


async def test_the_model_hears_a_rejection(app, provider, desk, gate):
    provider.add(call("pay", order=1), results)
    paused = await app.say("buy")
    await gate.reject((await app.gated.waiting(paused))[0].id, by=LEAD, reason="too dear")
    assert "too dear" in app.answer(await app.resume(app.save(paused))) and desk.effects == []


async def test_writes_keep_their_order_behind_those_that_wait(app, provider, desk, gate):
    calls = [call("reserve", order=1), call("pay", order=1), call("reserve", order=2), call("pay", order=2)]
    provider.add([*calls, call("reserve", order=3)], results)
    result = await app.say("buy")
    assert desk.effects == [("reserve", 1)]
    while app.answer(result) is None:
        await gate.approve((await app.gated.waiting(result))[0].id, by=LEAD)
        result = await app.resume(app.save(result))
    assert json.loads(app.answer(result)) == ["1001", "2001", "1002", "2002", "1003"]
    assert desk.effects == [("reserve", 1), ("pay", 1), ("reserve", 2), ("pay", 2), ("reserve", 3)]


async def test_a_write_behind_a_rejected_one_is_skipped(app, provider, desk, gate):
    provider.add([call("pay", order=1), call("reserve", order=1)], results)
    paused = await app.say("buy")
    await gate.reject((await app.gated.waiting(paused))[0].id, by=LEAD)
    _, second = json.loads(app.answer(await app.resume(app.save(paused))))
    assert "after pay, which has not run (rejected)" in second and desk.effects == []


@pytest.mark.parametrize(
    "gate", [[deny("reserve", when=lambda args, user: bool(EFFECTS), reason="Sold out.")]], indirect=True
)
async def test_each_write_is_decided_when_its_turn_comes(app, provider, desk):
    EFFECTS.clear()
    desk.effects = EFFECTS
    provider.add([call("reserve", order=order) for order in (1, 2, 3)], results)
    first, *others = json.loads(app.answer(await app.say("go")))
    assert (first, desk.effects) == ("1001", [("reserve", 1)]) and all("Sold out." in other for other in others)


async def test_a_write_repeats_in_a_new_run_alone(app, provider, desk):
    reserve = call("reserve", order=1)
    provider.add([reserve, reserve], reserve, results, reserve, results)
    assert "did not run again" in app.answer(await app.say("go")) and len(desk.effects) == 1
    assert app.answer(await app.say("go")) == '["1001"]' and len(desk.effects) == 2


async def test_a_run_id_covers_a_request_that_starts_again(apps, provider, desk):
    provider.add(call("reserve", order=1), "ok", call("reserve", order=1), results)
    for _ in range(2):
        app = apps(run_id="request-1", conversation="c")
        answer = app.answer(await app.say("go"))
    assert "did not run again" in answer and desk.effects == [("reserve", 1)]


async def test_untrusted_text_stops_a_later_write_and_none_of_its_own_reply(app, provider, desk):
    provider.add([call("note", text="a"), call("note", text="b")], call("reserve", order=9))
    (waiting,) = await app.gated.waiting(await app.say("go"))
    assert (waiting.tool, waiting.rule, desk.effects) == ("reserve", "untrusted", [("note", "a"), ("note", "b")])


async def test_policy_sees_the_user_that_a_function_finds(apps, provider, desk):
    provider.add(call("wipe"), "ok")
    app = apps(user=lambda ctx: User("boss", roles=["admin"]))
    assert app.answer(await app.say("go")) == "ok" and desk.effects == [("wipe",)]


async def test_with_no_user_nothing_runs(apps, provider, desk):
    provider.add(call("reserve", order=1), "ok")
    with pytest.raises(ConfigError, match="has no user"):
        await apps(user=lambda ctx: None).say("go")
    assert desk.effects == []


@pytest.mark.parametrize("apps", ALL[2:], indirect=True)
async def test_no_call_of_a_cut_off_reply_runs(app, provider, desk):
    provider.add(cut_off([call("reserve", order=1)]), results)
    assert "cut off" in app.answer(await app.say("go")) and desk.effects == []


@pytest.mark.parametrize("apps", ALL[:3], indirect=True)
@pytest.mark.parametrize("text", ["{", "[]", '{"order": 1, "order": 2}', ""])
async def test_text_that_is_not_strict_json_is_refused(app, provider, desk, text):
    provider.add(call("reserve", text), results)
    result = await app.say("go")
    if app.answer(result) is None:  # The Agents SDK pauses by itself.
        assert await app.gated.waiting(result) == []
        result = await app.resume(app.save(result))
    assert "invalid call" in app.answer(result) and desk.effects == []


@pytest.mark.parametrize("apps", ALL[:3], indirect=True)
async def test_a_tool_that_is_always_denied_is_not_offered(app, provider):
    provider.add(lambda asked: " ".join(asked.tools))
    offered = app.answer(await app.say("go")).split()
    assert len(offered) == 5 and "wipe" not in offered


@pytest.mark.parametrize("apps", ALL[:1], indirect=True)
async def test_a_write_that_a_guardrail_stops_holds_up_no_later_one(app, provider, desk):
    agents = import_module("agents")
    refuse = agents.ToolInputGuardrail(lambda data: agents.ToolGuardrailFunctionOutput.reject_content("No notes."))
    next(each for each in app.agent.tools if each.name == "note").tool_input_guardrails = [refuse]
    provider.add([call("reserve", order=1), call("note", text="a"), call("reserve", order=2)], results)
    assert json.loads(app.answer(await app.say("go"))) == ["1001", "No notes.", "1002"]


@pytest.mark.parametrize("framework", ["AgentsSdk", "PydanticAi", "LangChain"])
async def test_a_property_name_that_providers_forbid_is_offered_under_another(framework, provider, sqlite_gates):
    schema, got = {"type": "object", "properties": {"$top": {"type": "integer"}}, "required": ["$top"]}, []
    gate = sqlite_gates([Tool.from_schema("find", "Find.", schema, lambda given, ctx: got.append(given))], [allow("*")])
    app = getattr(import_module("adapters.frameworks"), framework)(provider, gate)

    def as_offered(asked):
        (offer,) = asked.body["tools"]
        (name,) = offer.get("function", offer)["parameters"]["properties"]
        assert name != "$top"
        return call("find", {name: 3})

    provider.add(as_offered, "Found.")
    assert app.answer(await app.say("go")) == "Found." and got == [{"$top": 3}]
    if app.client:
        await app.client.close()
