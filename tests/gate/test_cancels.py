"""A write that has started gets its whole time-out, and is recorded, whoever stops listening."""

import asyncio
import threading
from functools import partial

import anyio
import pytest
from gate.rig import reply

from callgate import Agent, allow, tool
from callgate.testing import ScriptedModel, call

ANYTHING = [allow("*")]


class Bank:
    def __init__(self):
        self.began, self.go, self.paid = threading.Event(), threading.Event(), []

    def plain(self, cents: int) -> bool:
        self.began.set()
        self.go.wait(30)
        self.paid.append(cents)
        return True

    async def awaited(self, cents: int) -> bool:
        self.began.set()
        await asyncio.to_thread(self.go.wait, 30)
        self.paid.append(cents)
        return True


@pytest.mark.parametrize("kind", ["plain", "awaited"])
@pytest.mark.parametrize("library", ["asyncio", "anyio"])
async def test_a_cancel_waits_for_the_write_and_starts_no_other(gates, kind, library):
    bank = Bank()
    gate = gates([tool(getattr(bank, kind), name="pay")], ANYTHING)

    async def handle():
        return await gate.handle(reply(("pay", {"cents": 1}), ("pay", {"cents": 2})), user="u", conversation="c")

    async def cancel_then_let_go(cancel):
        await asyncio.to_thread(bank.began.wait)
        for _ in range(3):
            cancel()
            await asyncio.sleep(0.01)
        bank.go.set()

    if library == "anyio":
        async with anyio.create_task_group() as group:
            group.start_soon(handle)
            with anyio.CancelScope(shield=True):
                await cancel_then_let_go(group.cancel_scope.cancel)
    else:
        await cancel_then_let_go((task := asyncio.create_task(handle())).cancel)
        with pytest.raises(asyncio.CancelledError):
            await task
    assert (bank.paid, await gate.pending()) == ([1], [])
    assert ([call.state for call in (await handle()).calls], bank.paid) == (["done", "done"], [1, 2])


async def test_a_cancelled_write_still_ends_at_its_time_out(sqlite_gates):
    bank = Bank()
    gate = sqlite_gates([tool(bank.awaited, name="pay", timeout=0.3)], ANYTHING)
    task = asyncio.create_task(gate.call("pay", {"cents": 1}, user="u"))
    await asyncio.to_thread(bank.began.wait)
    task.cancel()
    await asyncio.wait([task])
    bank.go.set()
    assert [(call.state, call.reason) for call in await gate.pending()] == [("unknown", "It timed out after 0.3 s.")]


@pytest.mark.parametrize(("refs", "state"), [([None] * 3, "repeat"), ("aab", "done")])
async def test_a_caller_who_gave_up_and_tries_again_gets_the_answer_and_no_second_write(gates, refs, state):
    bank = Bank()
    gate = gates([tool(bank.plain, name="pay")], ANYTHING)
    first, retry, another = (gate.call("pay", {"cents": 1}, user="u", ref=ref) for ref in refs)
    task = asyncio.create_task(first)
    await asyncio.to_thread(bank.began.wait)
    task.cancel()
    asyncio.get_running_loop().call_later(0.05, bank.go.set)
    retry = await retry  # It overlaps the cancelled call.
    assert (retry.state, retry.result, bank.paid) == (state, True, [1])
    assert ((await another).state, bank.paid) == ("done", [1, 1])


async def test_a_retry_that_overlaps_a_cancel_at_any_moment_pays_once(gates):
    paid = []

    @tool
    async def pay(order: int) -> bool:
        """Pay."""
        paid.append(order)
        return True

    gate = gates([pay], ANYTHING)
    for order in range(40):
        send = partial(gate.call, "pay", {"order": order}, user=f"u{order}")
        first = asyncio.create_task(send())
        await asyncio.sleep(order / 4000)
        if first.cancel():
            assert (await send()).result is True
    assert paid == list(range(40))


async def test_a_cancelled_idempotent_write_starts_no_new_attempt_and_is_left_to_recovery(sqlite_gates):
    bank = Bank()
    gate = sqlite_gates([tool(bank.awaited, name="pay", timeout=0.3, idempotent=True)], ANYTHING)
    task = asyncio.create_task(gate.call("pay", {"cents": 1}, user="u"))
    await asyncio.to_thread(bank.began.wait)
    bank.began.clear()
    task.cancel()
    await asyncio.wait([task])
    assert not bank.began.is_set()
    bank.go.set()
    assert ([call.state for call in await gate.recover()], bank.paid) == (["done"], [1])


async def test_a_loop_that_was_cancelled_gets_the_answer_for_a_new_reply_but_an_agent_has_heard_it(sqlite_gates):
    bank = Bank()
    gate = sqlite_gates([tool(bank.plain, name="pay")], ANYTHING)
    agent = Agent(ScriptedModel(call("pay", cents=2), call("pay", cents=2), "Paid again."), gate)

    def handle(name):
        return gate.handle(reply(("pay", {"cents": 1}), id=name), user="u", conversation="loop", run_id=name)

    def say(text):
        return agent.run(text, user="u", conversation="agent")

    for send, state in [(handle, "repeat"), (say, "done")]:
        bank.began.clear()
        bank.go.clear()
        task = asyncio.create_task(send("once"))
        await asyncio.to_thread(bank.began.wait)
        task.cancel()
        bank.go.set()
        await asyncio.wait([task])
        assert (await send("again")).calls[0].state == state
    assert bank.paid == [1, 2, 2]
