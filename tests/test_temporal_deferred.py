"""Deferred calls under the workflow, on Temporal's real development server. The model is scripted."""

import asyncio
from pathlib import Path
from uuid import uuid4

import pytest
from faults.shop import LEAD, PATIENCE
from temporalio.client import Client, WorkflowHistory
from temporalio.worker import Replayer

from callgate import Agent, Deferred, allow, ask, temporal, tool
from callgate.testing import ScriptedModel, call

NEVER = 3600
TRANSFER, MUCH = call("transfer", cents=7), call("transfer", cents=900)


class Desk:
    """An agent with a task queue of its own, and a second gate on its ledger for those who answer."""

    def __init__(self, client, gates, calls, timeout="24h", poll=NEVER):
        self.client, self.poll, self.sent, self.id = client, poll, [], uuid4().hex
        self.are_facts_down, self.missed_facts = False, asyncio.Event()

        async def facts(arguments, ctx):
            if self.are_facts_down:
                self.missed_facts.set()
                raise ConnectionError
            return {}

        @tool(facts=facts)
        def transfer(cents: int) -> Deferred:
            """Hand a transfer to the bank."""
            self.sent.append(cents)
            return Deferred("CANARY", timeout)

        policy = [allow("*"), ask("transfer", "args.cents >= 100", approvers="lead")]
        model = ScriptedModel(calls, lambda asked: " ".join(asked.results))
        self.agent, self.outside = Agent(model, gates([transfer], policy), name=self.id), gates([])

    def worker(self):
        return temporal.worker(self.client, self.agent, max_cached_workflows=0)

    async def start(self):
        self.handle = await temporal.start(self.client, self.agent, "Pay", user="u", run_id=self.id, poll=self.poll)

    async def asleep_after(self, activities):
        """Return the run once the workflow has had that many activities, and has only a timer."""
        async with asyncio.timeout(PATIENCE):
            while True:
                events = (await self.handle.fetch_history()).events
                count = sum(event.HasField("activity_task_scheduled_event_attributes") for event in events)
                assert count <= activities
                if count == activities and events[-1].HasField("timer_started_event_attributes"):
                    return await self.outside.get_run(self.id)
                await asyncio.sleep(0.02)

    async def end(self):
        status = await asyncio.wait_for(self.handle.result(), PATIENCE)
        return status, (await self.outside.get_run(self.id)).text


@pytest.fixture
async def client(temporal_address, monkeypatch):
    monkeypatch.setattr(temporal, "_TICK_SECONDS", 0.02)
    return await Client.connect(temporal_address)


async def test_it_sleeps_until_the_last_deferred_call_has_ended(client, gates):
    desk = Desk(client, gates, [TRANSFER, call("transfer", cents=8)], timeout="16000w", poll=0.01)
    async with desk.worker():
        await desk.start()
        first, second = (await desk.asleep_after(1)).deferred
        await desk.outside.progress(first.id, "Half way")
        await asyncio.sleep(0.2)
        await desk.asleep_after(1)
        await desk.outside.complete(first.id, "CANARY receipt")
        assert (await desk.asleep_after(2)).status == "deferred"
        await desk.outside.fail(second.id, "No funds.")
        assert await desk.end() == ("done", "CANARY receipt Error: the call failed. No funds.")
    history = await desk.handle.fetch_history()
    assert desk.sent == [7, 8] and not any(b"CANARY" in event.SerializeToString() for event in history.events)
    await Replayer(workflows=[temporal.AgentRun]).replay_workflow(history)


@pytest.mark.parametrize("calls", [[TRANSFER], [TRANSFER, MUCH]], ids=["alone", "beside a waiting call"])
async def test_a_call_is_given_up_when_its_time_is_up(client, sqlite_gates, calls):
    desk = Desk(client, sqlite_gates, calls, timeout=0.2)
    async with desk.worker():
        await desk.start()
        async with asyncio.timeout(PATIENCE):
            while "unknown" not in [each.state for each in (await desk.outside.get_run(desk.id)).calls]:
                await asyncio.sleep(0.02)
        for waiting in (await desk.outside.get_run(desk.id)).waiting:
            await desk.agent.gate.reject(waiting.id, LEAD)
        status, text = await desk.end()
    assert (status, text.count("the outcome is unknown"), desk.sent) == ("done", 1, [7])


async def test_an_approved_call_that_could_not_run_is_tried_again_beside_a_deferred_one(client, sqlite_gates):
    desk = Desk(client, sqlite_gates, [TRANSFER, MUCH], poll=0.05)
    async with desk.worker():
        await desk.start()
        run = await desk.asleep_after(1)
        desk.are_facts_down = True
        await desk.agent.gate.approve(run.waiting[0].id, LEAD)
        for _ in range(5):
            desk.missed_facts.clear()
            await asyncio.wait_for(desk.missed_facts.wait(), PATIENCE)
        desk.are_facts_down = False
        async with asyncio.timeout(PATIENCE):
            while len((run := await desk.outside.get_run(desk.id)).deferred) < 2:
                await asyncio.sleep(0.02)
        for each in run.deferred:
            await desk.outside.complete(each.id, "sent")
        assert await desk.end() == ("done", "sent sent")


@pytest.mark.parametrize(
    ("ending", "has_worker"), [("cancel", True), ("cancel", False), ("complete", False), ("resume elsewhere", False)]
)
async def test_the_workflow_hears_of_an_end_even_if_no_worker_ran_then(client, sqlite_gates, ending, has_worker):
    desk = Desk(client, sqlite_gates, TRANSFER)

    async def end_it():
        await (desk.agent.cancel(desk.id) if ending == "cancel" else desk.outside.complete(deferred.id, "sent"))
        if ending == "resume elsewhere":
            await desk.agent.resume(desk.id)

    expected = ("stopped", "") if ending == "cancel" else ("done", "sent")
    async with desk.worker():
        await desk.start()
        (deferred,) = (await desk.asleep_after(1)).deferred
        if has_worker:
            await end_it()
            assert await desk.end() == expected
    if not has_worker:
        async with asyncio.timeout(PATIENCE):  # The server lists a workflow a moment after its start.
            while not (await client.count_workflows(f"WorkflowId = '{desk.handle.id}'")).count:
                await asyncio.sleep(0.02)
        await end_it()
        async with desk.worker():
            assert await desk.end() == expected
    assert desk.sent == [7]
    assert (await desk.outside.get_call(deferred.id)).state == ("deferred" if ending == "cancel" else "done")


async def test_a_workflow_of_the_last_release_replays():
    """That release recorded this history: a run that waits, is polled, is woken and ends."""
    recorded = Path(__file__).with_name("temporal_history.json").read_text(encoding="utf-8")
    replayer = Replayer(workflows=[temporal.AgentRun])
    assert (await replayer.replay_workflow(WorkflowHistory.from_json("callgate-r1", recorded))).replay_failure is None
