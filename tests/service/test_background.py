"""Background work costs what is due, and a failing ledger invites no second write. The model is scripted."""

import asyncio
import json
import sqlite3
import threading
from collections import Counter
from contextlib import closing

import pytest
from service.console.test_size import multiply
from service.rig import client, in_thread, new_key, until

from callgate import Agent, Context, User, allow, ask, tool
from callgate.gate import recovery
from callgate.gate.gate import runtime_of
from callgate.ledger import queries, sqlite
from callgate.service import create_app
from callgate.testing import ScriptedModel, call


def agent_of(gate, *calls):
    return Agent(ScriptedModel(lambda asked: "Done." if asked.results else list(calls), repeat=True), gate)


@tool(effect="write", trusted=True)
def pay(order: int) -> int:
    """Pay."""
    return order


def lose(order: int) -> int:
    """Fail midway, for a cause that opens no breaker."""
    raise ValueError


def idle_steps(gates, folder, monkeypatch, sizes):
    """SQLite's own count of steps for all that a service or a worker asks at rest, at each number of open calls."""
    steps, connect = [], sqlite.connect

    def counting(*arguments):
        connection = connect(*arguments)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    monkeypatch.setattr(sqlite, "connect", counting)
    checked = tool(lose, name="checked", verify=lambda *_: True)
    gate = gates([pay, tool(lose, trusted=True), checked], [allow("*"), ask("pay")])
    agent = agent_of(gate, call("lose", order=1), call("pay", order=1), call("checked", order=1))
    run, counts, made = agent.run_sync("Go", user="u1"), [], 1
    assert [each.state for each in run.calls] == ["unknown", "waiting", "proposed"]
    for size in sizes:
        with closing(sqlite3.connect(folder / "ledger.db")) as connection, connection:
            multiply(connection, run.id, range(made, size))
        made, looks = size, []
        for _ in range(3):  # A connection's first statement also reads the schema.
            steps.clear()
            assert agent.recover_sync() == []
            runtime_of(gate).ledger.read_blocking(lambda tx: queries.answered_runs(tx, agent.name, None))
            looks.append(len(steps))
        counts.append(min(looks))
    return counts


def test_waiting_calls_cost_nothing_while_nothing_is_due(sqlite_gates, tmp_path, monkeypatch):
    few, many = idle_steps(sqlite_gates, tmp_path, monkeypatch, (20, 2000))
    assert 0 < many <= 1.1 * few


class Checks:
    """Unknown calls, each of another user, whose `verify` can be made to wait."""

    def __init__(self, gates, count):
        self.asked, self.at_work, self.most, self.answer = Counter(), 0, 0, False
        self.may_answer = threading.Event()
        self.may_answer.set()
        lost = tool(lose, verify=self.verify, timeout=120)
        self.gate = gates([lost, pay], [allow("*"), ask("pay")])
        self.calls = [self.gate.call_sync("lose", {"order": order}, user=f"u{order}") for order in range(count)]
        assert {each.state for each in self.calls} == {"unknown"}
        self.asked.clear()

    async def verify(self, arguments, result, ctx):
        self.asked[arguments["order"]] += 1
        self.at_work += 1
        self.most = max(self.most, self.at_work)
        while not self.may_answer.is_set():
            await asyncio.sleep(0.01)
        self.at_work -= 1
        return self.answer


def test_unknown_calls_are_checked_side_by_side_and_hold_up_no_run(gates):
    checks = Checks(gates, 40)
    agent = agent_of(checks.gate, call("pay", order=1))
    checks.may_answer.clear()
    with in_thread(create_app(agent)):
        try:
            until(lambda: checks.at_work == recovery._LOOKS_AT_ONCE)
            run = agent.run_sync("Pay", user="u")
            checks.gate.approve_sync(run.waiting[0].id, User("ann", ["approver"]))
            until(lambda: checks.gate.get_run_sync(run.id).status == "done")
        finally:
            checks.answer = True
            checks.may_answer.set()
        until(lambda: checks.gate.pending_sync() == [])
    assert (checks.most, set(checks.asked.values())) == (recovery._LOOKS_AT_ONCE, {1})


def test_the_service_asks_less_and_less_often_about_a_call_that_stays_unknown(sqlite_gates, monkeypatch):
    checks, rounds, unknown_calls = Checks(sqlite_gates, 1), [], queries.unknown_calls
    monkeypatch.setattr(runtime_of(checks.gate).ledger.leases, "seconds", 0.01)
    monkeypatch.setattr(queries, "unknown_calls", lambda tx, tools: rounds.append(1) or unknown_calls(tx, tools))
    with in_thread(create_app(checks.gate)):
        until(lambda: len(rounds) > 40 and checks.asked[0] > 1)
    assert checks.asked[0] < len(rounds) / 3
    checks.answer = True
    assert [each.id for each in checks.gate.recover_sync()] == [checks.calls[0].id]


@pytest.mark.parametrize("door", ["call", "run", "stream"])
def test_a_ledger_that_fails_after_a_write_names_the_call_and_advises_no_retry(
    sqlite_gates, tmp_path, time_limit, door
):
    ran = []

    @tool(effect="write", trusted=True)
    def pay(ctx: Context) -> bool:
        """Pay, while another program takes the ledger's lock."""
        other.execute("BEGIN IMMEDIATE")
        time_limit(0.2)
        ran.append(ctx.call_id)
        return True

    gate = sqlite_gates([pay], [allow("*")])
    other = sqlite3.connect(tmp_path / "ledger.db", 60, isolation_level=None, check_same_thread=False)
    with closing(other), in_thread(create_app(agent_of(gate, call("pay")))) as url:
        app = client(url, new_key(gate)[1])
        if door == "call":
            response = app.post("/v1/calls", json={"tool": "pay", "user": "u1"})
        else:
            response = app.post("/v1/runs", json={"message": "Pay", "user": "u1", "stream": door == "stream"})
        said = json.loads(response.text.strip().rpartition("data: ")[2])
        assert (said["status"], said["calls"]) == (500, ran)
        assert f"{ran[0]} ran" in said["detail"] and "again" not in said["detail"] and "ledger.db" not in response.text
        time_limit(10)
        other.execute("ROLLBACK")
        until(lambda: app.get(f"/v1/calls/{ran[0]}").json()["state"] == "done")
        assert said["run_id"] == (None if door == "call" else gate.get_call_sync(ran[0]).run_id)


def test_the_service_tries_a_held_call_less_and_less_often(sqlite_gates, monkeypatch):
    def facts(arguments, ctx):
        if is_down:
            raise OSError
        return {}

    def noting(loop, seconds, function, *arguments, **options):
        if arguments == (run.id,):
            waits.append(seconds)
            seconds = 0
        return call_later(loop, seconds, function, *arguments, **options)

    is_down, waits, call_later = False, [], asyncio.BaseEventLoop.call_later
    gate = sqlite_gates([tool(pay.function, effect="write", facts=facts)], [ask("pay")])
    agent = agent_of(gate, call("pay", order=1))
    run, is_down = agent.run_sync("Pay", user="u"), True
    gate.approve_sync(run.waiting[0].id, User("ann", ["approver"]))
    monkeypatch.setattr(asyncio.BaseEventLoop, "call_later", noting)
    monkeypatch.setattr("callgate.service.worker._POLL_SECONDS", 0.01)
    with in_thread(create_app(agent)):
        until(lambda: len(waits) >= 8)
        is_down = False
        until(lambda: gate.get_run_sync(run.id).status == "done")
    assert waits[:8] == [5, 10, 20, 40, 80, 160, 300, 300]
