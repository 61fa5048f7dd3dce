"""The workflow, on Temporal's real development server. The model is scripted."""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest
from adapters.payments import Payments
from faults.shop import LEAD, PATIENCE, WRITES, Shop, new_gate, problems_of
from service.bank import Bank
from temporalio.client import Client, WorkflowFailureError
from temporalio.worker import Replayer

from callgate import Agent, ConfigError, Conflict, LedgerError, User, allow, ask, confirm, temporal, tool
from callgate.testing import ScriptedModel, call, http_error

NEVER = 3600


@pytest.fixture
async def client(address):
    return await Client.connect(address)


@pytest.fixture
def address(temporal_address):
    return temporal_address


@pytest.fixture
def shop(tmp_path):
    shop = Shop(tmp_path, f"sqlite:///{tmp_path}/ledger.db")
    yield shop
    assert problems_of(shop) == []


@pytest.fixture
def agents(shop):
    """Each has a name, and so a task queue, of its own. The name serves as its run's id too."""
    gates = []

    def make(*replies, expires="1h", **options):
        gates.append(new_gate(shop.tools(), [allow("*"), ask("pay", approvers="lead", expires=expires)], shop.ledger))
        return Agent(ScriptedModel(*replies, repeat=True), gates[-1], name=uuid4().hex, **options)

    yield make
    for gate in gates:
        gate.close()


async def waiting_call(agent, handle):
    """Once the workflow is asleep: it has a timer, and no activity that would hold a worker."""
    async with asyncio.timeout(PATIENCE):
        while not (await handle.fetch_history()).events[-1].HasField("timer_started_event_attributes"):
            await asyncio.sleep(0.05)
    assert not (await handle.describe()).raw_description.pending_activities
    return (await agent.gate.get_run(agent.name)).waiting[0]


async def stored(handle):
    return b"".join(event.SerializeToString() for event in (await handle.fetch_history()).events)


async def test_a_signal_goes_on_after_an_approval_and_history_holds_no_text(client, agents, shop):
    agent, user = agents(call("pay", order=987654321), "CANARY answer"), User("u", email="CANARY@example.com")
    async with temporal.worker(client, agent):
        handle = await temporal.start(client, agent, "CANARY message", user=user, run_id=agent.name, poll=NEVER)
        waiting = await waiting_call(agent, handle)
        again = await temporal.start(client, agent, "CANARY message", user=user, run_id=agent.name)
        assert again.result_run_id == handle.result_run_id
        await agent.gate.approve(waiting.id, LEAD)
        await temporal.wake(client, agent.name)
        assert await handle.result() == "done"
    await temporal.wake(client, agent.name)
    assert (await agent.gate.get_run(agent.name)).text == "CANARY answer"
    assert agent.model.requests[0]["messages"] == [{"role": "user", "content": "CANARY message"}]
    assert shop.effects() == [("pay", 987654321)]
    history = await stored(handle)
    assert agent.name.encode() in history and b"CANARY" not in history and b"987654321" not in history
    await Replayer(workflows=[temporal.AgentRun]).replay_workflow(await handle.fetch_history())


async def test_a_worker_grounds_values_and_keeps_an_approved_call_while_its_facts_fail(client, sqlite_gates):
    payments, accounts = Payments(sqlite_gates), ("ACC-1", "ACC-2", "ACC-666")
    replies = [call("invoice"), *(call("send", account=account) for account in accounts), "Paid."]
    agent = Agent(ScriptedModel(*replies), payments.gate, name=uuid4().hex)
    async with temporal.worker(client, agent):
        handle = await temporal.start(client, agent, "Pay to ACC-1", user="u", run_id=agent.name, poll=0.05)
        waiting = await waiting_call(agent, handle)
        assert (waiting.origins, payments.accounts_paid()) == ({"account": "untrusted"}, ["ACC-1", "ACC-2"])
        payments.are_records_down = True
        await agent.gate.approve(waiting.id, LEAD)
        await temporal.wake(client, agent.name)
        assert await asyncio.to_thread(payments.has_missed_records.wait, PATIENCE)
        assert (await agent.gate.get_call(waiting.id)).state == "approved"
        payments.are_records_down = False
        assert await handle.result() == "done"
    assert payments.sent == [(account, "session of u", "session of u") for account in accounts]
    assert b"ACC-" not in await stored(handle)


async def test_an_answer_through_the_cli_needs_no_signal(client, agents, shop):
    agent = agents(call("pay", order=7), "Paid.")
    async with temporal.worker(client, agent):
        handle = await temporal.start(client, agent, "Pay", user="u", run_id=agent.name, poll=0.5)
        while not (waiting := await agent.gate.pending()):
            await asyncio.sleep(0.05)
        approve = ["approve", waiting[0].id, "--by", "lead", "--role", "lead", "--ledger", shop.ledger]
        command = [sys.executable, "-c", "from callgate.cli import main; main()", *approve]
        await asyncio.to_thread(subprocess.run, command, check=True, cwd=shop.folder, stdin=subprocess.DEVNULL)
        assert await handle.result() == "done"
    assert shop.effects() == [("pay", 7)]


async def test_it_goes_on_when_an_approval_expires(client, agents, shop):
    agent = agents(call("pay", order=7), "Nobody approved.", expires=0.5)
    async with temporal.worker(client, agent):
        handle = await temporal.start(client, agent, "Pay", user="u", run_id=agent.name, poll=NEVER)
        assert await handle.result() == "done"
    assert [call.state for call in (await agent.gate.get_run(agent.name)).calls] == ["expired"]
    assert shop.effects() == []


async def test_failures_are_tried_again_and_repeat_nothing(client, agents, shop, monkeypatch):
    agent = agents(call("reserve", order=7), http_error(500), "Reserved.")
    resume, lost = agent.resume, [LedgerError("The ledger is away.")]

    async def lose_the_first_outcome(run_id):
        run = await resume(run_id)
        if lost:
            raise lost.pop()
        return run

    monkeypatch.setattr(agent, "resume", lose_the_first_outcome)
    async with temporal.worker(client, agent):
        handle = await temporal.start(client, agent, "Reserve", user="u", run_id=agent.name, poll=0.1)
        assert await handle.result() == "done"
    assert [call.state for call in (await agent.gate.get_run(agent.name)).calls] == ["done"]
    assert shop.effects() == [("reserve", 7)]


async def test_it_gives_up_on_a_run_that_keeps_failing(client, agents):
    def instructions(user):
        raise ValueError("CANARY")

    agent = agents("Hello.", instructions=instructions)
    async with temporal.worker(client, agent):
        handle = await temporal.start(client, agent, "Hi", user="u", run_id=agent.name, poll=0.01)
        for _ in range(PATIENCE * 10):
            if (await handle.describe()).close_time:
                break
            await temporal.wake(client, agent.name)
            await asyncio.sleep(0.1)
        assert await handle.result() == "failed"
    assert b"CANARY" not in await stored(handle)


async def test_mistakes_are_clear(client, agents, tmp_path):
    agent = agents("Hello.")
    with pytest.raises(ConfigError, match="poll"):
        await temporal.start(client, agent, "Hi", user="u", run_id=agent.name, poll=0)
    handle = await temporal.start(client, agent, "Hi", user="u", run_id=agent.name)
    with pytest.raises(Conflict, match="another message"):
        await temporal.start(client, agent, "Bye", user="u", run_id=agent.name)
    with new_gate([], None, tmp_path / "another.db") as elsewhere:
        async with temporal.worker(client, Agent(agent.model, elsewhere, name=agent.name)):
            with pytest.raises(WorkflowFailureError) as raised:
                await handle.result()
    assert "There is no run" in str(raised.value.cause.cause)


WORKER = """
import asyncio, signal, sys
from temporalio.client import Client
from callgate import temporal
from faults.shop import Shop

async def main(address, folder, ledger):
    shop = Shop(folder, ledger)
    shop.after = lambda name: signal.raise_signal(signal.SIGKILL)
    # With no cache, Temporal doesn't first offer the next task to the dead worker for ten seconds.
    await temporal.worker(await Client.connect(address), shop.agent(shop.gate(lease=1)), max_cached_workflows=0).run()

asyncio.run(main(*sys.argv[1:]))
"""


async def test_a_worker_killed_inside_a_write_is_replaced_and_nothing_repeats(client, address, shop):
    with shop.gate(lease=5) as gate:
        agent = shop.agent(gate)
        handle = await temporal.start(client, agent, "Order 0", user="user0", run_id="order0", poll=NEVER)
        command = [sys.executable, "-c", WORKER, address, shop.folder, shop.ledger]
        killed = await asyncio.to_thread(subprocess.run, command, cwd=Path(__file__).parent, timeout=PATIENCE)
        assert (killed.returncode, shop.effects()) == (-9, [("reserve", 0)])
        async with temporal.worker(client, agent):
            while not (waiting := (await gate.get_run("order0")).waiting):
                await asyncio.sleep(0.05)
            await gate.approve(waiting[0].id, LEAD)
            await temporal.wake(client, "order0")
            assert await handle.result() == "done"
        assert (await gate.get_run("order0")).calls[2].state == "unknown"
    assert shop.effects() == [(name, 0) for name in WRITES]


async def happens(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.02)


async def activities_of(handle):
    events = (await handle.fetch_history()).events
    return sum(event.HasField("activity_task_scheduled_event_attributes") for event in events)


@pytest.mark.parametrize("ending", ["approve", "cancel", "approve while no worker runs"])
async def test_a_waiting_run_is_not_polled_and_yet_goes_on_without_a_signal(client, agents, monkeypatch, ending):
    monkeypatch.setattr(temporal, "_TICK_SECONDS", 0.02)
    agent = agents(call("pay", order=7), "Paid.")
    async with temporal.worker(client, agent, max_cached_workflows=0):
        handle = await temporal.start(client, agent, "Pay", user="u", run_id=agent.name, poll=0.01)
        waiting = await waiting_call(agent, handle)
        await asyncio.sleep(0.3)
        assert await activities_of(handle) == 1
        if ending in ("approve", "cancel"):
            await (agent.cancel(agent.name) if ending == "cancel" else agent.gate.approve(waiting.id, LEAD))
            assert await handle.result() == ("stopped" if ending == "cancel" else "done")
            return
    await agent.gate.approve(waiting.id, LEAD)
    async with temporal.worker(client, agent):
        assert await handle.result() == "done"


async def test_a_run_sleeps_through_answers_that_are_not_the_last_and_through_a_pause(client, gates, monkeypatch):
    monkeypatch.setattr(temporal, "_TICK_SECONDS", 0.01)
    looks, vendor, paid, look = [], {"iban": "OLD"}, [], temporal.due_runs
    monkeypatch.setattr(temporal, "due_runs", lambda *given: looks.append(1) or look(*given))

    @tool(trusted=True, facts=lambda arguments, ctx: dict(vendor))
    def pay(cents: int) -> int:
        """Pay the vendor."""
        paid.append((cents, vendor["iban"]))
        return cents

    gate, fay = gates([pay], [confirm("pay"), ask("pay", approvers="lead", count=2)]), User("fay", ["lead"])
    agent = Agent(ScriptedModel(call("pay", cents=9), lambda asked: asked.results[0]), gate, name=uuid4().hex)

    async def falls_asleep():
        """Wait until the worker has looked at the ledger several times, and the workflow has done nothing."""
        async with asyncio.timeout(PATIENCE):
            while True:
                before, enough = await stored(handle), len(looks) + 3
                await happens(lambda enough=enough: len(looks) >= enough)
                history = await handle.fetch_history()
                if before == await stored(handle) and history.events[-1].HasField("timer_started_event_attributes"):
                    return await activities_of(handle)

    async with temporal.worker(client, agent):
        handle = await temporal.start(client, agent, "Pay", user="u", run_id=agent.name, poll=0.01)
        first = await waiting_call(agent, handle)
        await gate.approve(first.id, LEAD)
        assert await falls_asleep() == 1
        changed = await gate.approve(first.id, fay, arguments={"cents": 5})
        vendor["iban"] = "NEW"
        for person in ("u", LEAD):
            await gate.approve(changed.id, person)
        await happens(lambda: gate.pending_sync())

        await gate.pause("pay", LEAD)
        for person in (fay, "u", LEAD):
            await gate.approve(changed.id, person)
        assert await falls_asleep() == await falls_asleep() and paid == []
        await gate.unpause("pay", LEAD)
        assert await handle.result() == "done"
    assert paid == [(5, "NEW")] and '{"cents":5}' in (await gate.get_run(agent.name)).text


async def test_a_worker_that_stops_lets_its_write_end_and_keeps_its_heartbeat(client, tmp_path, monkeypatch):
    monkeypatch.setenv("CALLGATE_LEASE_SECONDS", "4")
    bank = Bank(tmp_path)
    agent = bank.agent()
    with agent.gate:
        worker = temporal.worker(client, agent, max_cached_workflows=0)
        running = asyncio.create_task(worker.run())
        handle = await temporal.start(client, agent, "awaited 1", user="u", run_id=agent.name)
        await happens(lambda: bank.orders("began"))
        stopping, beats = asyncio.create_task(worker.shutdown()), set()
        async with asyncio.timeout(PATIENCE):
            while len(beats) < 3:
                (pending,) = (await handle.describe()).raw_description.pending_activities
                assert pending.attempt == 1 and not stopping.done()
                beats.add(pending.last_heartbeat_time.ToNanoseconds())
                await asyncio.sleep(0.1)
        bank.release()
        await asyncio.gather(running, stopping)
        assert [call.state for call in (await agent.gate.get_run(agent.name)).calls] == ["done", "proposed"]
        async with temporal.worker(client, agent):
            assert await handle.result() == "done"
    assert bank.orders("began") == bank.orders("paid") == [-1, 1]


STOPPED_WORKER = """
import asyncio, logging, sys
from temporalio.client import Client
from callgate import temporal
from service.bank import Bank

async def main(address, folder):
    async with temporal.worker(await Client.connect(address), Bank(folder).agent(), max_cached_workflows=0):
        await asyncio.Event().wait()

logging.basicConfig(level="INFO", filename=sys.argv[2] + "/log")
asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize(("stop", "tool"), [(signal.SIGTERM, "plain"), (signal.SIGINT, "awaited")])
async def test_a_signal_to_a_worker_waits_for_its_write_and_a_second_does_not(
    client, address, tmp_path, stop, tool, times
):
    bank = Bank(tmp_path)
    agent = bank.agent()
    command = [sys.executable, "-c", STOPPED_WORKER, address, tmp_path]
    with agent.gate, subprocess.Popen(command, cwd=Path(__file__).parent) as process:
        try:
            await temporal.start(client, agent, f"{tool} 1", user="u", run_id=agent.name)
            await happens(lambda: bank.orders("began"))
            process.send_signal(stop)
            await happens(lambda: "Beginning worker shutdown" in (tmp_path / "log").read_text())
            bank.release() if times == 1 else process.send_signal(stop)
            assert await asyncio.to_thread(process.wait, PATIENCE) == -stop
        finally:
            process.kill()
        first = (await agent.gate.get_run(agent.name)).calls[0]
    assert (first.state == "done", bank.orders("began")) == (times == 1, [1])


async def test_a_sandboxed_workflow_of_the_users_may_import_callgate(client, agents, tmp_path, monkeypatch):
    source = """
from temporalio import workflow
from callgate.temporal import AgentRun

@workflow.defn
class Nudge:
    @workflow.run
    async def run(self, id: str) -> None:
        await workflow.get_external_workflow_handle(id).signal(AgentRun.wake)
"""
    (tmp_path / "nudging.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    from nudging import Nudge

    monkeypatch.setattr(temporal, "_TICK_SECONDS", NEVER)  # Or the worker could wake the run before the signal does.
    agent = agents(call("pay", order=7), "Not paid.")
    async with temporal.worker(client, agent, workflows=[Nudge], task_queue="ours"):
        handle = await temporal.start(client, agent, "Pay", user="u", run_id=agent.name, poll=NEVER, task_queue="ours")
        await agent.gate.reject((await waiting_call(agent, handle)).id, LEAD)
        await client.execute_workflow(Nudge.run, handle.id, id="nudge", task_queue="ours")
        assert await handle.result() == "done"
