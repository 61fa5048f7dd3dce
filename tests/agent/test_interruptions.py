"""A write that has started finishes and is recorded, whatever happens to its caller. The models are scripted."""

import asyncio
import json
import sqlite3
from contextlib import closing

import anyio
import pytest

from callgate import Agent, LedgerError, ToolError, allow, tool
from callgate.testing import ScriptedModel, call


class Bank:
    def __init__(self):
        self.started, self.go, self.paid, self.refuses = asyncio.Event(), asyncio.Event(), [], False

    @tool
    async def pay(self, order: int) -> int:
        self.started.set()
        await self.go.wait()
        if self.refuses:
            raise ToolError("The card has expired.")
        self.paid.append(order)
        return 4711


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def agent(bank, gates):
    model = ScriptedModel(call("pay", order=1), lambda asked: json.dumps(asked.results))
    return Agent(model, gates([bank.pay], [allow("pay")]))


@pytest.mark.parametrize("how", ["task", "stream", "anyio"])
async def test_a_caller_that_leaves_cuts_no_write_short(agent, bank, how):
    options, scope = {"user": "u", "run_id": "r"}, anyio.CancelScope()

    async def serve():
        with scope:
            if how == "task":
                await agent.run("Pay", **options)
            async for _ in agent.stream("Pay", **options):
                pass

    task = asyncio.create_task(serve())
    await bank.started.wait()
    for _ in range(5):
        scope.cancel() if how == "anyio" else task.cancel()
        await asyncio.sleep(0.01)
    assert not task.done()
    bank.go.set()
    await asyncio.wait([task])
    run = await agent.gate.get_run("r")
    assert (run.status, run.calls[0].state) == ("failed", "done")
    assert ((await agent.resume("r")).text, bank.paid) == ('["4711"]', [1])


@pytest.mark.parametrize(("refuses", "state", "words"), [(False, "done", "4711"), (True, "failed", "expired")])
async def test_a_cancelled_runs_write_is_never_unknown(agent, bank, refuses, state, words):
    bank.refuses = refuses
    task = asyncio.create_task(agent.run("Pay", user="u", conversation="c", run_id="r"))
    await bank.started.wait()
    assert (await agent.cancel("r")).calls[0].state == "running" and await agent.gate.pending() == []
    bank.go.set()
    run = await task
    assert (run.status, run.calls[0].state) == ("stopped", state)
    await agent.run("Well?", user="u", conversation="c")
    assert words in json.dumps(agent.model.requests[-1])


@pytest.mark.parametrize("when", ["as the write ends", "as the answer comes"])
def test_a_ledger_failure_after_a_write_names_the_run_to_resume(sqlite_gates, tmp_path, monkeypatch, when):
    monkeypatch.setenv("CALLGATE_LEASE_SECONDS", "0.5")
    paid = []

    def rename(old, new):
        with closing(sqlite3.connect(tmp_path / "ledger.db", timeout=30)) as connection:
            connection.execute(f"ALTER TABLE {old} RENAME TO {new}")

    def fail(moment):
        if moment == when:
            rename("callgate_users", "away")

    @tool
    def pay() -> int:
        paid.append(1)
        fail("as the write ends")
        return 1

    model = ScriptedModel(call("pay"), lambda asked: fail("as the answer comes") or "Paid.")
    agent = Agent(model, sqlite_gates([pay], [allow("pay")]))
    with pytest.raises(LedgerError, match=r"Don't send its message again: call resume\('run_") as raised:
        agent.run_sync("Pay", user="u")
    rename("away", "callgate_users")
    model.add("Paid.")
    when = None
    while (run := agent.resume_sync(raised.value.run_id)).status == "running":
        pass  # Until its lease has expired.
    assert (run.text, paid, raised.value.calls) == ("Paid.", [1], (run.calls[0].id,))
