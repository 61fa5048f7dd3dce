"""The application's functions run off the event loop, and one that hangs holds nothing up for long."""

import asyncio
import sys
import threading
import time
from functools import partial
from typing import Annotated

import pytest
from gate.rig import reply, states, until
from people import APPROVER
from pydantic import AfterValidator

from callgate import Agent, Budget, ConfigError, Conflict, allow, ask, tool
from callgate.testing import ScriptedModel, call


@tool
def pay(invoice: int) -> bool:
    """Pay an invoice."""
    return True


@pytest.fixture
def short_time_out(monkeypatch):
    monkeypatch.setattr("callgate.user_code.HOOK_SECONDS", 0.3)


@pytest.fixture
def endless_time_out(monkeypatch):
    """Leaves the run's budget as the only thing that can end a wait."""
    monkeypatch.setattr("callgate.user_code.HOOK_SECONDS", 9999)


@pytest.fixture(params=["plain", "async"])
def hang(request, released):
    async def ignores_its_cancel(*_):
        while not released.is_set():
            await asyncio.gather(asyncio.sleep(0.05), return_exceptions=True)

    return ignores_its_cancel if request.param == "async" else lambda *_: released.wait()


@pytest.mark.parametrize("kind", ["condition", "validator"])
async def test_twelve_users_functions_run_at_the_same_time(sqlite_gates, kind):
    barrier = threading.Barrier(12)

    def meet(value, *_):
        barrier.wait(8)
        return True if kind == "condition" else value

    @tool(name="pay")
    def checked(invoice: Annotated[int, AfterValidator(meet)]) -> bool:
        """Pay an invoice."""
        return True

    gate = sqlite_gates([pay], [allow("pay", meet)]) if kind == "condition" else sqlite_gates([checked], [allow("pay")])
    calls = await asyncio.gather(*(gate.call("pay", {"invoice": 1}, user=f"u{n}") for n in range(12)))
    assert [each.state for each in calls] == ["done"] * 12


def test_a_condition_that_hangs_denies(sqlite_gates, short_time_out, released):
    made = sqlite_gates([pay], [allow("pay", lambda *_: released.wait())]).call_sync("pay", {"invoice": 1}, user="u")
    assert (made.state, made.rule) == ("denied", "timeout")


def test_a_write_is_recorded_before_the_next_ones_condition_runs(sqlite_gates):
    seen = []

    def condition(args, user):
        seen.append(states(gate.get_run_sync("r")))
        return True

    gate = sqlite_gates([pay], [allow("pay", condition)])
    Agent(ScriptedModel([call("pay", invoice=n) for n in (1, 2)], "Paid."), gate).run_sync("Go", user="u", run_id="r")
    assert seen == [[], ["done", "proposed"]]


def test_instructions_that_are_no_text_are_not_left_out(sqlite_gates):
    with pytest.raises(ConfigError, match="must return text, not a list"):
        Agent(ScriptedModel("Hi."), sqlite_gates([]), instructions=lambda user: ["Be kind."]).run_sync("Go", user="u")


def test_a_condition_that_hangs_ends_with_the_budget(sqlite_gates, endless_time_out, released):
    gate = sqlite_gates([pay], [allow("pay", lambda *_: released.wait())])
    run = Agent(ScriptedModel(call("pay", invoice=1)), gate, budget=Budget(seconds=1)).run_sync("Go", user="u")
    assert (run.status, states(run)) == ("stopped", ["skipped"])


@pytest.mark.parametrize("failing", ["load_user raises", "load_user hangs", "a condition hangs"])
def test_a_passing_failure_leaves_an_approved_call_for_a_later_try(gates, short_time_out, released, failing):
    def load_user(user):
        if failing == "load_user raises" and not released.is_set():
            raise ConnectionError
        return (failing != "load_user hangs" or released.wait()) and user

    def condition(args, user):
        return failing != "a condition hangs" or released.wait()

    gate = gates([pay], [ask("pay", condition)], load_user=load_user)
    agent = Agent(ScriptedModel(call("pay", invoice=1), "Paid."), gate)
    released.set()
    run = agent.run_sync("Go", user="u")
    gate.approve_sync(run.waiting[0].id, by=APPROVER)
    released.clear()
    assert ((held := agent.resume_sync(run.id)).status, states(held)) == ("waiting", ["approved"])
    released.set()
    assert [(each.text, states(each)) for each in agent.recover_sync()] == [("Paid.", ["done"])]


def test_an_approved_call_runs_after_its_runs_time_is_spent(sqlite_gates):
    @tool(effect="read")
    async def slow() -> bool:
        """Take all of the run's time."""
        await asyncio.Event().wait()

    gate = sqlite_gates([slow, pay], [ask("pay", lambda args, user: not time.sleep(0.01))])
    agent = Agent(ScriptedModel([call("slow"), call("pay", invoice=1)]), gate, budget=Budget(seconds=1.5))
    run = agent.run_sync("Go", user="u")
    gate.approve_sync(run.waiting[0].id, by=APPROVER)
    assert states(agent.resume_sync(run.id)) == ["failed", "done"]


def test_your_own_loop_is_told_to_handle_the_response_again(sqlite_gates, short_time_out, released):
    gate = sqlite_gates([pay], [ask("pay", lambda *_: released.wait())])
    handle = partial(gate.handle_sync, reply(("pay", {"invoice": 1})), user="u", conversation="c")
    released.set()
    gate.approve_sync(handle().waiting[0].id, by=APPROVER)
    released.clear()
    with pytest.raises(Conflict, match="Handle the response again"):
        handle()
    released.set()
    assert states(handle()) == ["done"]


def test_a_condition_that_exits_denies(sqlite_gates):
    gate = sqlite_gates([pay], [allow("pay", lambda *_: sys.exit())])
    assert gate.call_sync("pay", {"invoice": 1}, user="u").state == "denied"


def test_a_write_whose_generator_hangs_is_unknown(sqlite_gates, released):
    @tool(timeout=0.5)
    def rows() -> object:
        """Give rows that are fetched late."""
        return {"rows": (released.wait() for _ in range(1))}

    made = sqlite_gates([rows], [allow("*")]).call_sync("rows", {}, user="u")
    assert (made.state, made.result) == ("unknown", None) and "timed out" in made.output


def test_load_user_does_not_outlast_the_budget(sqlite_gates, endless_time_out, hang):
    gate = sqlite_gates([pay], load_user=hang)
    agent = Agent(ScriptedModel(call("pay", invoice=1)), gate, budget=Budget(seconds=1))
    run = agent.run_sync("Go", user="u")
    gate.approve_sync(run.waiting[0].id, by=APPROVER)
    assert states(agent.resume_sync(run.id)) == ["approved"]


@pytest.mark.parametrize(("bound", "status"), [("short_time_out", "failed"), ("endless_time_out", "stopped")])
def test_instructions_that_hang_end_the_run_and_free_the_conversation(sqlite_gates, request, hang, bound, status):
    request.getfixturevalue(bound)
    gate, budget = sqlite_gates([pay]), Budget(seconds=1 if status == "stopped" else 300)
    run = Agent(ScriptedModel("No."), gate, instructions=hang, budget=budget).run_sync("Go", user="u", conversation="c")
    assert run.status == status
    assert Agent(ScriptedModel("Yes."), gate).run_sync("Go", user="u", conversation="c").text == "Yes."


def test_an_on_alert_that_hangs_holds_up_neither_a_write_nor_the_run(sqlite_gates, endless_time_out, hang):
    gate = sqlite_gates([pay], [allow("pay")], on_alert=hang)
    model = ScriptedModel([*(call("nothing", n=n) for n in range(11)), call("pay", invoice=1)], "Paid.")
    run = Agent(model, gate, budget=Budget(seconds=2)).run_sync("Go", user="u")
    assert (run.text, states(run)[-1]) == ("Paid.", "done")


def test_an_on_alert_that_hangs_is_given_up(sqlite_gates, short_time_out, hang, caplog):
    gate = sqlite_gates([pay], on_alert=hang)
    assert {gate.call_sync("nothing", {}, user="u").state for _ in range(11)} == {"invalid"}
    until(lambda: "on_alert failed" in caplog.text)
