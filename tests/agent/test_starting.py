"""A run that works in the background. The model is scripted."""

import asyncio
import contextvars
import subprocess
import sys
import threading
import time

import pytest
from agent.paced import PacedModel, listed

from callgate import Agent, ConfigError, Conflict, Gate, allow, tool
from callgate.agent import background
from callgate.gate import pipeline
from callgate.testing import ScriptedModel, call, http_error


class Bank:
    """Its payments take until `go_on` is set."""

    def __init__(self, gates, *replies):
        self.paid, self.began, self.go_on = [], threading.Event(), threading.Event()

        @tool
        def pay(order: int) -> bool:
            """Pay for an order."""
            self.began.set()
            self.go_on.wait(60)
            self.paid.append(order)
            return True

        model = ScriptedModel([call("pay", order=1), call("pay", order=2)], "Paid.")
        self.agent, self.other = (Agent(model, gates([pay], [allow("*")]), name="bank") for _ in range(2))

    def check_goes_on_elsewhere(self, run):
        assert [each.state for each in self.other.gate.get_run_sync(run.id).calls] == ["done", "proposed"]
        assert [each.text for each in self.other.recover_sync()] == ["Paid."]
        assert self.paid == [1, 2]


async def test_a_started_run_is_in_the_ledger_and_outlasts_its_caller(gates):
    agent, started = Agent(model := PacedModel("Hello, | you."), gates([])), asyncio.Future()

    async def request():
        started.set_result(await agent.start("Hi", user="u1", conversation="c", run_id="r"))
        await asyncio.sleep(60)

    caller = asyncio.create_task(request())
    assert (await started).status == (await agent.gate.get_run("r")).status == "running"
    caller.cancel()
    assert (await agent.start("Hi", user="u1", conversation="c", run_id="r")).status == "running"
    with pytest.raises(Conflict, match="busy"):
        await agent.start("More", user="u1", conversation="c")
    with pytest.raises(ConfigError):
        await agent.start("Hi", user="u1", tool_choice="nothing")
    model.go_on.set()
    await listed(agent.follow("r"))
    again = await agent.start("Hi", user="u1", conversation="c", run_id="r")
    assert (again.text, len(model.requests)) == ("Hello, | you.", 1)


async def test_async_tools_run_on_the_callers_loop_and_a_cancel_stops_the_run(sqlite_gates):
    loop = asyncio.Future()

    @tool(effect="read")
    async def look() -> int:
        """Look for ever."""
        loop.set_result(asyncio.get_running_loop())
        await asyncio.sleep(60)

    agent = Agent(ScriptedModel(call("look")), sqlite_gates([look]))
    run = await agent.start("Look", user="u1")
    assert await loop is asyncio.get_running_loop()
    await agent.cancel(run.id)
    assert (await listed(agent.follow(run.id)))[-1].status == "stopped"


async def test_a_provider_that_will_not_stream_is_asked_as_run_asks_it(sqlite_gates):
    model = ScriptedModel(http_error(400, "Your organization must be verified to stream this model."), "Hello.")
    agent = Agent(model, sqlite_gates([]))
    text, _ = await listed(agent.follow((await agent.start("Hi", user="u1")).id))
    assert (text.text, [request.get("stream") for request in model.requests]) == ("Hello.", [True, None])


async def test_an_error_that_nobody_awaits_is_logged(sqlite_gates, caplog):
    agent = Agent(ScriptedModel("Hello."), sqlite_gates([]), instructions=lambda user: 1 / 0)
    run = await agent.start("Hi", user="u1")
    assert (await listed(agent.follow(run.id)))[-1].status == "failed"
    while "ZeroDivisionError" not in caplog.text:
        await asyncio.sleep(0.01)
    assert f"Run {run.id} was interrupted" in caplog.text


def test_a_run_outlasts_the_loop_of_its_request(gates, monkeypatch):
    monkeypatch.setattr(background, "_MOVE_AFTER_SECONDS", 0.05)
    bank = Bank(gates)

    async def main():
        run = await bank.agent.start("Pay", user="u1")
        await asyncio.to_thread(bank.began.wait)
        asyncio.get_running_loop().call_later(0.05, bank.go_on.set)
        return run

    *_, run = bank.other.follow_sync(asyncio.run(main()).id)
    assert (run.text, bank.paid) == ("Paid.", [1, 2])


@pytest.mark.parametrize("effect", ["read", "write"])
def test_a_call_that_is_claimed_as_the_loop_of_its_request_ends_still_runs(gates, monkeypatch, effect):
    monkeypatch.setattr(background, "_MOVE_AFTER_SECONDS", 0)
    ended, loops, play = [], [], pipeline.play

    @tool(effect=effect)
    async def work() -> int:
        """Do the work."""
        await asyncio.sleep(0.01)
        ended.append(effect)
        return 1

    def cancel_all():  # As `asyncio.run` does at its end.
        for task in asyncio.all_tasks():
            task.cancel()

    def play_as_the_loop_ends(*given):
        if (result := play(*given)).to_run and loops:
            loops.pop().call_soon_threadsafe(cancel_all, context=contextvars.Context())
        return result

    async def main():
        loops.append(asyncio.get_running_loop())
        await agent.start("Work", user="u1", run_id="r")
        await asyncio.sleep(60)

    agent = Agent(ScriptedModel(call("work"), "Done."), gates([work], [allow("*")]))
    monkeypatch.setattr(pipeline, "play", play_as_the_loop_ends)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    *_, run = agent.follow_sync("r")
    assert (run.text, [each.state for each in run.calls], ended) == ("Done.", ["done"], [effect])


def test_closing_the_gate_waits_for_the_started_write_and_leaves_the_rest(sqlite_gates, caplog):
    bank = Bank(sqlite_gates)
    run = bank.agent.start_sync("Pay", user="u1")
    bank.began.wait()
    threading.Timer(0.2, bank.go_on.set).start()
    bank.agent.gate.close()
    bank.check_goes_on_elsewhere(run)
    while "recover() goes on with it" not in caplog.text:
        time.sleep(0.01)


def test_a_run_whose_loop_and_gate_close_at_once_is_recovered(sqlite_gates):
    model = PacedModel("Hello, | you.", repeat=True)
    agent, other = (Agent(model, sqlite_gates([]), name="shop") for _ in range(2))
    with agent.gate:
        asyncio.run(agent.start("Hi", user="u1"))
    model.go_on.set()
    assert [run.status for run in other.recover_sync()] == ["done"]


PROGRAM = """
import sys, threading, time
from callgate import Agent, Gate, allow, tool
from callgate.testing import ScriptedModel, call

began = threading.Event()

@tool
def pay(order: int) -> bool:
    "Pay for an order."
    began.set()
    time.sleep(0.5)
    return True

model = ScriptedModel([call("pay", order=1), call("pay", order=2)])
agent = Agent(model, Gate([pay], [allow("*")], sys.argv[1]))
half_read = agent.follow_sync(agent.start_sync("Pay", user="u1", run_id="r").id)
next(half_read)
began.wait()
"""


def test_a_process_that_exits_records_the_started_write_and_leaves_the_rest(tmp_path):
    url = f"sqlite:///{tmp_path}/ledger.db"
    subprocess.run([sys.executable, "-c", PROGRAM, url], check=True, timeout=60, capture_output=True)

    @tool
    def pay(order: int) -> bool:
        """Pay for an order."""
        return True

    with Gate([pay], [allow("*")], url) as gate:
        assert gate.get_run_sync("r").calls[0].state == "done"
        (run,) = Agent(ScriptedModel("Paid."), gate, name="agent").recover_sync()
    assert [each.state for each in run.calls] == ["done", "done"]
