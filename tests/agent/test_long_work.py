"""An agent's run with deferred calls, progress, or a write that outlasts the time budget. The model is scripted."""

import asyncio
import json

from callgate import Agent, Budget, Context, Deferred, User, allow, ask, tool
from callgate.gate.gate import runtime_of
from callgate.ledger import audit
from callgate.testing import ScriptedModel, call, delay

LEAD = User("lead", roles=["approver"])


@tool(trusted=True)
def roll_back(service: str, ctx: Context) -> Deferred:
    """Start a rollback."""
    for number in (1, 2, 3):
        ctx.progress("Draining", done=number, total=3)
    return Deferred(timeout="1h")


@tool
def page(team: str) -> bool:
    """Page a team."""
    return True


def agent_with(gates, *replies, policy=None):
    return Agent(ScriptedModel(*replies), gates([roll_back, page], policy or [allow("*")]))


def last_request(agent):
    return json.dumps(agent.model.requests[-1])


async def test_a_run_goes_on_when_its_last_deferred_call_has_ended(gates):
    calls = [call("roll_back", service="api"), call("roll_back", service="web"), call("page", team="ops")]
    agent = agent_with(gates, calls, "One is back.")
    run = await agent.run("Roll back.", user="u1")
    assert (run.status, [each.state for each in run.calls]) == ("deferred", ["deferred", "deferred", "done"])
    api, web = run.deferred
    assert api.progress.done == 3

    await agent.gate.complete(api.id, "now at v41")
    assert await agent.recover() == []
    assert (await agent.resume(run.id)).status == "deferred"
    await agent.gate.fail(web.id, "No earlier release.")
    (run,) = await agent.recover()
    assert (run.status, run.text, len(agent.model.requests)) == ("done", "One is back.", 2)
    assert "now at v41" in last_request(agent) and "No earlier release." in last_request(agent)


async def test_a_run_is_waiting_for_as_long_as_a_call_waits_for_a_person(gates):
    policy = [allow("roll_back"), ask("page")]
    agent = agent_with(gates, [call("roll_back", service="api"), call("page", team="ops")], "Done.", policy=policy)
    run = await agent.run("Roll back.", user="u1")
    assert (run.status, len(run.deferred), len(run.waiting)) == ("waiting", 1, 1)
    await agent.gate.approve(run.waiting[0].id, LEAD)
    assert [each.status for each in await agent.recover()] == ["deferred"]
    await agent.gate.complete(run.deferred[0].id, True)
    assert [each.text for each in await agent.recover()] == ["Done."]


async def test_the_customer_goes_on_talking_and_the_model_hears_the_outcome_once(gates):
    again = call("roll_back", service="api")
    agent = agent_with(gates, again, again, "It is under way.", "It is back.", "You're welcome.")
    first = await agent.run("Roll back.", user="u1", conversation="c")
    second = await agent.run("Is it done?", user="u1", conversation="c")
    assert (second.status, second.calls[0].state) == ("done", "repeat")
    assert "under way" in last_request(agent)

    await agent.gate.complete(first.deferred[0].id, "now at v41")
    assert (await agent.resume(first.id)).text == "It is back."
    await agent.run("Thanks.", user="u1", conversation="c")
    assert last_request(agent).count("now at v41") == 1


async def test_the_user_is_told_when_time_is_up_and_the_model_hears_a_late_outcome(gates, pass_time):
    agent = agent_with(gates, call("roll_back", service="api"), "A person will check.", "It is back.")
    run = await agent.run("Roll back.", user="u1", conversation="c")
    pass_time(3601)
    (run,) = await agent.recover()
    assert (run.status, run.calls[0].state) == ("done", "unknown")
    await agent.gate.complete(run.calls[0].id, "now at v41")
    await agent.run("And now?", user="u1", conversation="c")
    assert "now at v41" in last_request(agent)


async def test_a_cancel_stops_the_run_and_not_the_work_that_was_handed_over(gates):
    agent = agent_with(gates, call("roll_back", service="api"), "It is back.")
    run = await agent.run("Roll back.", user="u1", conversation="c")
    stopped = await agent.cancel(run.id)
    assert (stopped.status, len(stopped.deferred)) == ("stopped", 1)
    assert (await agent.gate.complete(run.deferred[0].id, "now at v41")).state == "done"
    assert await agent.recover() == []
    await agent.run("What happened?", user="u1", conversation="c")
    assert "now at v41" in last_request(agent)


async def test_a_run_whose_caller_leaves_during_the_hand_over_still_goes_on_later(sqlite_gates):
    began, go_on = asyncio.Event(), asyncio.Event()

    @tool
    async def transfer() -> Deferred:
        """Hand a transfer to the bank."""
        began.set()
        await go_on.wait()
        return Deferred()

    agent = Agent(ScriptedModel(call("transfer"), "Paid."), sqlite_gates([transfer], [allow("*")]))
    task = asyncio.create_task(agent.run("Pay.", user="u1", run_id="r"))
    await began.wait()
    task.cancel()
    await asyncio.sleep(0.01)
    go_on.set()
    await asyncio.wait([task])
    await agent.gate.complete((await agent.gate.get_run("r")).deferred[0].id, True)
    assert [run.text for run in await agent.recover()] == ["Paid."]


async def test_a_stream_has_each_report_and_then_the_hand_over(sqlite_gates):
    agent = agent_with(sqlite_gates, call("roll_back", service="api"))
    events = [event async for event in agent.stream("Roll back.", user="u1")]
    assert [event.type for event in events] == ["proposed", "decided", *["progress"] * 3, "deferred", "run"]
    assert [event.call.progress.done for event in events[2:5]] == [1, 2, 3]


def agent_with_slow_write(gates, *replies):
    @tool
    async def restart(service: str) -> bool:
        """Restart a service."""
        await asyncio.sleep(0.6)
        return True

    model = ScriptedModel(call("restart", service="api"), *replies)
    return Agent(model, gates([restart], [allow("*")]), budget=Budget(seconds=0.5))


async def test_a_write_that_outlasts_the_time_budget_still_gets_its_answer(sqlite_gates):
    agent = agent_with_slow_write(sqlite_gates, "Restarted.")
    run = await agent.run("Restart.", user="u1")
    assert (run.status, run.text) == ("done", "Restarted.")
    assert "none" in json.dumps(agent.model.requests[-1]["tool_choice"])


async def test_a_write_gets_its_answer_when_a_later_read_spends_the_time_budget(sqlite_gates):
    @tool(effect="read")
    async def check_health() -> bool:
        """Wait until the service is well."""
        await asyncio.sleep(60)

    model = ScriptedModel(call("page", team="db"), call("check_health"), "I have paged them.")
    agent = Agent(model, sqlite_gates([page, check_health], [allow("*")]), budget=Budget(seconds=0.5))
    run = await agent.run("Page them.", user="u1")
    assert ([each.state for each in run.calls], run.text) == (["done", "failed"], "I have paged them.")
    assert "none" in json.dumps(model.requests[-1]["tool_choice"])


async def test_the_time_to_answer_is_limited_and_starts_no_more_work(sqlite_gates):
    replies = call("restart", service="web"), delay(30, "Too late.")
    runs = await asyncio.gather(*(agent_with_slow_write(sqlite_gates, each).run("Go.", user="u1") for each in replies))
    assert [[each.state for each in run.calls] for run in runs] == [["done", "skipped"], ["done"]]
    assert {(run.status, run.reason) for run in runs} == {("stopped", "The time budget of 0.5 seconds is spent.")}


async def test_an_approved_call_behind_a_deferred_one_adds_no_events_until_it_can_run(gates):
    gate = gates([tool(roll_back.function, exclusive=["service"])], [allow("*"), ask("*", "user.id == 'u2'")])
    agent = Agent(ScriptedModel(call("roll_back", service="api")), gate)
    run = await agent.run("Roll back.", user="u2")
    first = await gate.call("roll_back", {"service": "api"}, user="u1")
    await gate.approve(run.waiting[0].id, LEAD)
    await agent.recover()
    before = len(list(audit.events(runtime_of(gate).ledger)))
    await agent.recover()
    assert len(list(audit.events(runtime_of(gate).ledger))) == before
    await gate.complete(first.id, True)
    assert [each.status for each in await agent.recover()] == ["deferred"]
