"""Answers to a deferred call that come late, or that `verify` confirms only later."""

import asyncio
import threading

from gate.test_deferred import ALLOW, LEAD, defer, transfer_tool

from callgate import Deferred, tool
from callgate.gate.gate import runtime_of
from callgate.ledger import audit


async def test_a_late_result_that_verify_confirms_only_later_is_not_lost(sqlite_gates, pass_time):
    booked = []
    gate = sqlite_gates([transfer_tool(verify=lambda *given: bool(booked))], ALLOW)
    late = await defer(gate)
    pass_time(3601)
    await gate.pending()
    assert (await gate.complete(late.id, "paid")).state == "unknown"
    booked.append(True)
    (done,) = await gate.recover()
    assert (done.result, done.output) == ("paid", "paid")


async def test_a_result_that_could_not_be_checked_is_stored_when_a_person_confirms_it(sqlite_gates):
    gate = sqlite_gates([transfer_tool(verify=lambda *given: None)], ALLOW)
    unchecked = await defer(gate)
    assert (await gate.complete(unchecked.id, "paid")).state == "unknown"
    await gate.resolve(unchecked.id, LEAD, True)
    assert (await gate.complete(unchecked.id, "paid")).result == "paid"


async def eventually(gate, call_id):
    """Wait for the event of a late return."""
    while True:
        events = [e for e in audit.events(runtime_of(gate).ledger) if e.call_id == call_id]
        if any(e.kind == "late" or e.outcome == "done" for e in events):
            return await gate.get_call(call_id)
        await asyncio.sleep(0.01)


async def test_a_first_attempt_that_returns_late_ends_a_call_that_its_retry_has_deferred(sqlite_gates):
    go_on, attempts = threading.Event(), []

    @tool(timeout=0.05, idempotent=True)
    def transfer() -> bool | Deferred:
        """Pay. The bank answers a retry with "still in progress"."""
        attempts.append(1)
        return go_on.wait() if len(attempts) == 1 else Deferred()

    gate = sqlite_gates([transfer], ALLOW)
    deferred = await gate.call("transfer", {}, user="u1")
    go_on.set()
    assert (deferred.state, (await eventually(gate, deferred.id)).state) == ("deferred", "done")


async def test_a_hand_over_after_a_person_found_that_nothing_happened_raises_an_alert(sqlite_gates):
    go_on = threading.Event()

    @tool(timeout=0.05, key=["invoice"])
    def transfer(invoice: str) -> Deferred:
        """Hand a transfer to a slow bank."""
        go_on.wait()
        return Deferred("TR-9")

    gate = sqlite_gates([transfer], ALLOW)
    slow = await gate.call("transfer", {"invoice": "7"}, user="u1")
    await gate.resolve(slow.id, LEAD, False)
    go_on.set()
    await eventually(gate, slow.id)
    assert [e.call_id for e in audit.events(runtime_of(gate).ledger, audit.Filter(kind="alert"))] == [slow.id]


async def test_an_overdue_call_makes_a_like_one_ask_though_nothing_has_swept_it(gates, pass_time):
    transfer = transfer_tool()
    gate = gates([transfer], ALLOW)
    await defer(gate, conversation="monday")
    pass_time(3601)
    again = await gate.call("transfer", {"invoice": "7"}, user="u1", conversation="tuesday")
    other = await gate.call("transfer", {"invoice": "7", "cents": 101}, user="u1", conversation="monday")
    assert (again.state, other.state, transfer.sent) == ("waiting", "waiting", ["7"])
