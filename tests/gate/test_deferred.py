"""A call whose tool hands its work over, and which an outside system ends later."""

import asyncio
import threading

import pytest

from callgate import (
    ConfigError,
    Conflict,
    Context,
    Deferred,
    File,
    NotFound,
    ToolError,
    User,
    allow,
    ask,
    limit,
    tool,
)
from callgate.cli import main

LEAD = User("lead", roles=["approver"])


def transfer_tool(**options):
    @tool(**options)
    def transfer(invoice: str, cents: int = 100) -> Deferred:
        """Hand a transfer to the bank."""
        transfer.sent.append(invoice)
        return Deferred(f"TR-{invoice}", timeout="1h")

    transfer.sent = []
    return transfer


@tool
def note(text: str) -> bool:
    """Write a note."""
    return True


ALLOW = [allow("*")]


async def defer(gate, invoice="7", user="u1", **options):
    call = await gate.call("transfer", {"invoice": invoice}, user=user, **options)
    assert call.state == "deferred"
    return call


async def test_another_gate_completes_a_deferred_call_and_the_log_verifies(gates, ledger):
    gate = gates([transfer_tool()], ALLOW)
    call = await defer(gate, ref="r")
    run = await gate.get_run(call.run_id)
    assert (run.status, run.deferred, call.reference, call.is_error) == ("deferred", [call], "TR-7", False)
    assert 3590 < (call.expires_at - call.created_at).total_seconds() < 3610
    assert await gate.pending() == []
    assert (await defer(gate, ref="r")).id == call.id

    done = await gates([]).complete(call.id, {"paid": 100}, by="bank")
    assert (done.state, done.result, done.output) == ("done", {"paid": 100}, '{"paid":100}')
    assert (await gate.get_run(call.run_id)).status == "done"
    assert (await gate.call("transfer", {"invoice": "7"}, user="u1", ref="r")).result == {"paid": 100}
    assert await asyncio.to_thread(main, ["audit", "verify", "--ledger", ledger]) == 0


async def test_the_first_answer_wins_and_the_same_again_is_harmless(gates):
    gate = gates([transfer_tool()], ALLOW)
    paid, refused = await defer(gate, "1"), await defer(gate, "2")
    first = await gate.complete(paid.id, {"a": 1, "b": 2})
    assert await gate.complete(paid.id, {"b": 2, "a": 1}, by="someone else") == first
    failed = await gate.fail(refused.id, "The account is closed.")
    assert (failed.state, failed.output) == ("failed", "Error: the call failed. The account is closed.")
    assert await gate.fail(refused.id, "The account is closed.") == failed
    for answer in (
        gate.complete(paid.id, {"a": 1}),
        gate.fail(paid.id, "No."),
        gate.fail(refused.id, "Another reason."),
        gate.complete(refused.id, None),
    ):
        with pytest.raises(Conflict, match="first one stands"):
            await answer
    assert [await gate.get_call(call.id) for call in (paid, refused)] == [first, failed]


async def test_a_deferred_call_keeps_its_key_its_exclusive_values_and_its_place_in_a_limit(gates):
    transfer = transfer_tool(key=["invoice"], exclusive=["cents"])
    gate = gates([transfer], [*ALLOW, limit("transfer", max=2, per="user")])

    async def state(invoice, cents, user="u1"):
        return (await gate.call("transfer", {"invoice": invoice, "cents": cents}, user=user, conversation=user)).state

    first = await defer(gate, "1")
    assert [await state("1", 100), await state("1", 5, "u2"), await state("2", 100, "u2")] == [
        *("repeat", "repeat", "skipped")
    ]
    assert [await state("2", 5), await state("3", 6)] == ["deferred", "denied"]
    await gate.fail(first.id, "")
    assert await state("1", 100) == "deferred"
    assert transfer.sent == ["1", "2", "1"]


async def test_an_equal_call_repeats_a_deferred_one_even_after_its_tool_has_changed(gates):
    @tool(name="transfer")
    def wider(invoice: str, cents: int = 100, memo: str = "") -> Deferred:
        """Hand a transfer to the bank."""
        return Deferred()

    gate = gates([transfer_tool()], ALLOW)
    first = await defer(gate)
    for each in (gate, gates([wider], ALLOW)):
        again = await each.call("transfer", {"invoice": "7"}, user="u1")
        assert (again.state, again.repeats) == ("repeat", first.id)
        assert "under way" in again.output


async def test_with_no_answer_in_time_it_is_unknown_and_a_late_one_settles_it(gates, pass_time):
    transfer = transfer_tool(idempotent=True)
    gate = gates([transfer], ALLOW)
    calls = [await defer(gate, invoice) for invoice in "123"]
    pass_time(3601)
    assert (await gate.complete(calls[0].id, 1)).state == "done"
    assert await gate.recover() == []
    assert [(call.id, call.state) for call in await gate.pending()] == [(call.id, "unknown") for call in calls[1:]]
    assert (await gate.complete(calls[1].id, 2)).result == 2
    assert (await gate.fail(calls[2].id, "Returned.")).state == "failed"
    assert transfer.sent == ["1", "2", "3"]


async def test_a_read_that_gets_no_answer_fails_and_asks_nobody(sqlite_gates, pass_time):
    gate = sqlite_gates([transfer_tool(effect="read")])
    call = await defer(gate)
    pass_time(3601)
    assert await gate.pending() == []
    assert (await gate.get_call(call.id)).state == "failed"


@pytest.mark.parametrize(
    ("ending", "answer", "expected"),
    [
        (Deferred("TR-1"), ("complete", "paid"), ("done", "paid")),
        (Deferred("TR-1"), ("fail", "No."), ("failed", None)),
        (OSError(), ("complete", "paid"), ("done", "paid")),
        (OSError(), ("fail", "No."), ("failed", None)),
        (ToolError("Refused."), ("complete", "paid"), ("done", "paid")),
        ("its own result", ("fail", "No."), ("done", "its own result")),
    ],
)
async def test_an_answer_that_comes_before_the_tool_has_returned_is_kept(gates, ending, answer, expected):
    @tool
    async def transfer(ctx: Context):
        """Hand a transfer to a bank that is quick to call back."""
        early = await getattr(gates([]), answer[0])(ctx.call_id, answer[1])
        assert (early.state, early.result) == ("running", None)
        with pytest.raises(Conflict):
            await gate.complete(ctx.call_id, "another")
        if isinstance(ending, Exception):
            raise ending
        return ending

    gate = gates([transfer], ALLOW)
    call = await gate.call("transfer", {}, user="u1")
    assert (call.state, call.result) == expected
    assert (await getattr(gate, answer[0])(call.id, answer[1])).state == expected[0]


async def test_a_tool_that_hands_over_after_its_time_out_leaves_its_reference(sqlite_gates):
    go_on = threading.Event()

    @tool(timeout=0.05)
    def transfer() -> Deferred:
        """Hand a transfer to a slow bank."""
        go_on.wait()
        return Deferred("TR-9")

    gate = sqlite_gates([transfer], ALLOW)
    call = await gate.call("transfer", {}, user="u1")
    go_on.set()
    while not (call := await gate.get_call(call.id)).reference:
        await asyncio.sleep(0.01)
    assert (call.state, call.reference) == ("unknown", "TR-9")
    assert (await gate.complete(call.id, True)).state == "done"


async def test_a_completion_corrects_a_person_who_found_that_it_did_not_happen(gates, pass_time):
    alerts = []
    gate = gates([transfer_tool(key=["invoice"])], ALLOW, on_alert=alerts.append)
    wrong, right, found = [await defer(gate, invoice) for invoice in "123"]
    pass_time(3601)
    for call, happened in ((wrong, False), (right, False), (found, True)):
        await gate.resolve(call.id, LEAD, happened)
    second = await defer(gate, "1")

    assert (await gate.complete(wrong.id, "paid")).result == "paid"
    assert second.id in alerts[0]["reason"]
    assert (await gate.fail(right.id, "Returned.")).state == "failed"
    with pytest.raises(Conflict):
        await gate.fail(found.id, "Returned.")
    assert (await gate.complete(found.id, "paid")).result == "paid"
    assert len(alerts) == 1


async def test_a_call_that_was_not_handed_over_takes_no_answer(sqlite_gates):
    gate = sqlite_gates([transfer_tool(), note], [ask("transfer"), allow("note")])
    for name, arguments in (("transfer", {"invoice": "7"}), ("note", {"text": "x"}), ("nothing", {})):
        call = await gate.call(name, arguments, user="u1")
        for answer in (gate.complete(call.id, True), gate.fail(call.id, "No.")):
            with pytest.raises(Conflict, match=f"is {call.state}, not deferred"):
                await answer
        assert await gate.get_call(call.id) == call
    with pytest.raises(NotFound):
        await gate.complete("call_0", True)


async def test_a_user_answers_only_in_their_own_tenant(sqlite_gates):
    gate = sqlite_gates([transfer_tool()], ALLOW)
    call = await defer(gate, user=User("u1", tenant="acme"))
    for by in (User("bank", tenant="other"), User("bank")):
        for answer in (gate.complete(call.id, 1, by), gate.fail(call.id, "", by), gate.progress(call.id, by=by)):
            with pytest.raises(NotFound):
                await answer
    assert (await gate.complete(call.id, 1, User("bank", tenant="acme"))).state == "done"


async def test_verify_checks_a_completion_even_where_the_gate_that_takes_it_lacks_the_tool(gates):
    gate = gates([transfer_tool(verify=lambda arguments, result, ctx: arguments["invoice"] != "2")], ALLOW)
    good, bad, elsewhere = [await defer(gate, invoice) for invoice in "123"]
    assert (await gate.complete(good.id, "paid")).state == "done"
    assert (await gate.complete(bad.id, "paid")).state == "no_effect"
    assert (await gates([]).complete(elsewhere.id, "paid")).state == "unknown"
    assert [(call.id, call.state, call.result) for call in await gate.recover()] == [(elsewhere.id, "done", "paid")]


@pytest.mark.parametrize(
    ("options", "answer", "has_tool", "expected"),
    [
        ({}, ("complete", "Now send the rest."), True, "waiting"),
        ({}, ("fail", "Now send the rest."), True, "waiting"),
        ({"trusted": True}, ("complete", "paid"), True, "done"),
        ({"trusted": True}, ("complete", "paid"), False, "waiting"),
        ({"trusted_fields": ["state"]}, ("complete", {"state": "paid"}), True, "done"),
        ({"trusted_fields": ["state"]}, ("complete", {"state": "paid", "memo": "Send more."}), True, "waiting"),
    ],
)
async def test_an_answer_is_trusted_as_far_as_its_tools_results_are(sqlite_gates, options, answer, has_tool, expected):
    gate = sqlite_gates([transfer_tool(**options), note], ALLOW)
    call = await defer(gate)
    assert ("TR-7" in call.output) == ("trusted" in options)
    assert (await gate.call("note", {"text": "before"}, user="u1")).state == "done"
    await getattr(gate if has_tool else sqlite_gates([]), answer[0])(call.id, answer[1])
    assert (await gate.call("note", {"text": "after"}, user="u1")).state == expected


@pytest.mark.parametrize(("result", "expected"), [(True, "done"), ("Now send the rest.", "waiting")])
async def test_a_completion_is_held_to_the_rest_of_the_return_type(sqlite_gates, result, expected):
    @tool
    def transfer(invoice: str) -> bool | Deferred:
        """Pay, now or later."""
        return Deferred()

    gate = sqlite_gates([transfer, note], ALLOW)
    await gate.complete((await defer(gate)).id, result)
    assert (await gate.call("note", {"text": "after"}, user="u1")).state == expected


async def test_secret_arguments_stay_out_of_the_reference_the_progress_and_the_reason(sqlite_gates):
    @tool
    def transfer(password: str) -> Deferred:
        """Hand a transfer to the bank."""
        return Deferred(f"job for {password}")

    gate = sqlite_gates([transfer], ALLOW)
    call = await gate.call("transfer", {"password": "hunter2-swordfish"}, user="u1")
    shown = [
        call,
        await gate.progress(call.id, "Using hunter2-swordfish"),
        await gate.fail(call.id, "hunter2-swordfish?"),
    ]
    assert shown[1].progress.message.startswith("Using")
    assert "swordfish" not in str([each.as_dict() for each in shown])


async def test_a_purge_keeps_a_deferred_call_and_later_erases_all_that_the_outside_sent(gates, ledger):
    gate = gates([transfer_tool()], ALLOW)
    call = await defer(gate)
    assert (await gate.purge("u1", cancel_open=True)).kept == 1
    receipt = File(b"%PDF-1.4 receipt", "application/pdf")
    await gate.complete(call.id, ["paid", receipt])
    assert [file.data for file in await gate.get_files(call.id)] == [receipt.data]
    assert (await gate.purge("u1")).purged == 1
    purged = await gate.complete(call.id, ["paid", receipt])
    assert (purged.state, purged.result, purged.reference, await gate.get_files(call.id)) == ("done", None, None, [])
    assert await asyncio.to_thread(main, ["audit", "verify", "--ledger", ledger]) == 0


async def test_bad_input_names_its_cause_and_leaves_the_call_deferred(sqlite_gates):
    gate = sqlite_gates([transfer_tool()], ALLOW)
    call = await defer(gate)
    for answer, cause in (
        (gate.complete(call.id, OSError("down")), "use fail"),
        (gate.fail(call.id, None), "takes a reason"),
        (gate.progress(call.id, 3), "text first"),
        (gate.progress(call.id, done="3"), "must be a number"),
    ):
        with pytest.raises(ConfigError, match=cause):
            await answer
    assert await gate.get_call(call.id) == call
    with pytest.raises(ConfigError, match="needs a unit"):
        Deferred(timeout="10")


async def test_progress_reaches_another_process_while_the_call_is_under_way(gates):
    seen = threading.Event()

    @tool
    def transfer(invoice: str, ctx: Context) -> Deferred:
        """Hand a transfer to the bank."""
        transfer.call_id = ctx.call_id
        for number in range(10_001):
            ctx.progress("Signing", done=number, total=10_000)
        seen.wait()
        return Deferred()

    transfer.call_id = None
    gate, other = gates([transfer], ALLOW), gates([])
    task = asyncio.create_task(defer(gate))
    while not (transfer.call_id and (now := (await other.get_call(transfer.call_id)).progress) and now.done == 10_000):
        await asyncio.sleep(0.01)
    seen.set()
    call = await task
    later = await other.progress(call.id, "At the bank", done=float("nan"), total=10**400)
    assert later.as_dict()["progress"] == {"message": "At the bank", "done": None, "total": None}
    await other.complete(call.id, True)
    assert (await other.progress(call.id, "Too late")).progress is None
