"""The writes of one reply: each is decided in its turn, and none runs after one that a person did not approve."""

import sys
import threading
from itertools import count

import pytest
from gate.rig import reply, states
from people import APPROVER

from callgate import Agent, Budget, Gate, Tool, ToolError, allow, ask, deny, limit, tool
from callgate.gate.gate import runtime_of
from callgate.ledger.purge import purge
from callgate.models import ModelError
from callgate.testing import ScriptedModel, call

PAY, MARK = ("pay", {"invoice": 1}), ("mark_paid", {"invoice": 1})


class Bank:
    def __init__(self):
        self.balance, self.effects = 100, []
        self.tools = [self.move, self.pay, self.mark_paid]
        self.policy = [allow("*"), deny("move", lambda args, user: self.balance + args["cents"] < 0)]

    @tool
    def move(self, account: str, cents: int) -> int:
        """Add to or take from a balance that the accounts share."""
        self.balance += cents
        return self.balance

    @tool(trusted=True)
    def pay(self, invoice: int) -> bool:
        """Pay an invoice."""
        if invoice < 0:
            raise ToolError("No such invoice.")
        self.effects.append("pay")
        return True

    @tool
    def mark_paid(self, invoice: int) -> bool:
        """Mark an invoice as paid."""
        self.effects.append("mark_paid")
        return True


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture(params=["agent", "own loop"])
def door(request):
    """Gives a function that sends one reply through the gate, or goes on with it."""

    def open_door(gate, *calls):
        if request.param == "own loop":
            return lambda: gate.handle_sync(reply(*calls), user="u", conversation="c")
        agent = Agent(ScriptedModel([call(*each) for each in calls], "Done."), gate)
        return lambda: agent.run_sync("Go", user="u", run_id="r")

    return open_door


def test_each_write_is_decided_when_its_turn_comes(gates, bank, door):
    send = door(gates(bank.tools, bank.policy), *(("move", {"account": name, "cents": -100}) for name in "abc"))
    assert (states(send()), bank.balance) == (["done", "denied", "denied"], 0)


def test_a_write_behind_a_waiting_one_is_decided_after_that_one_has_run(gates, bank, door):
    gate = gates(bank.tools, [*bank.policy, ask("move", "args.cents > 0")])
    send = door(
        gate, *(("move", {"account": name, "cents": cents}) for name, cents in [("a", 50), ("b", -150), ("c", -1)])
    )
    first = send()
    assert states(first) == ["waiting", "proposed", "proposed"]
    gate.approve_sync(first.waiting[0].id, by=APPROVER)
    assert (states(send()), bank.balance) == (["done", "done", "denied"], 0)


def test_a_limit_counts_the_earlier_writes_of_the_reply_and_not_one_that_failed(gates, bank, door):
    send = door(gates(bank.tools, [allow("*"), limit("pay", 1)]), *(("pay", {"invoice": n}) for n in (-1, 1, 2)))
    assert states(send()) == ["failed", "done", "denied"]


@pytest.mark.parametrize("end", ["rejected", "expired", "denied"])
def test_a_write_behind_one_that_was_not_approved_is_skipped(gates, bank, door, pass_time, end):
    is_frozen = []
    policy = [allow("*"), ask("pay", expires="1h"), deny("pay", lambda *_: bool(is_frozen))]
    send = door(gate := gates(bank.tools, policy), PAY, MARK, ("mark_paid", {"invoice": 2}))
    (waiting,) = send().waiting
    if end == "expired":
        pass_time(3600)
    else:
        (gate.reject_sync if end == "rejected" else gate.approve_sync)(waiting.id, by=APPROVER)
        is_frozen.append(True)
    assert (states(after := send()), bank.effects) == ([end, "skipped", "skipped"], [])
    assert f"It was to run after pay, which has not run ({end})." in after.calls[1].output


def test_a_write_that_a_person_approved_on_its_own_still_runs(gates, bank, door):
    send = door(gate := gates(bank.tools, [ask("*")]), PAY, MARK)
    pay, mark = send().waiting
    gate.approve_sync(mark.id, by=APPROVER)
    assert states(send()) == ["waiting", "approved"]
    gate.reject_sync(pay.id, by=APPROVER)
    assert (states(send()), bank.effects) == (["rejected", "done"], ["mark_paid"])


@pytest.mark.parametrize("is_rejected", [False, True])
def test_asking_for_both_again_gets_the_second_no_further(gates, bank, is_rejected):
    gate = gates(bank.tools, [allow("*"), ask("pay")])
    (waiting,) = gate.handle_sync(reply(PAY, MARK), user="u", conversation="c").waiting
    if is_rejected:
        gate.reject_sync(waiting.id, by=APPROVER)
    again = gate.handle_sync(reply(PAY, MARK, id="again"), user="u", conversation="c")
    assert (states(again), bank.effects) == (["repeat", "skipped"], [])


@pytest.mark.parametrize("run_id", [None, "a new run"])
def test_asking_for_both_again_after_the_approval_runs_both_once(gates, bank, run_id):
    gate = gates(bank.tools, [allow("*"), ask("pay")])
    gate.approve_sync(gate.handle_sync(reply(PAY, MARK), user="u", conversation="c").waiting[0].id, by=APPROVER)
    again = gate.handle_sync(reply(PAY, MARK, id="again"), user="u", conversation="c", run_id=run_id)
    assert states(again) == ["done", "done"]
    assert states(gate.handle_sync(reply(PAY, MARK), user="u", conversation="c")) == ["done", "skipped"]
    assert bank.effects == ["pay", "mark_paid"]


def test_a_queued_write_that_is_asked_for_alone_keeps_its_place(gates, bank):
    gate = gates(bank.tools, [allow("*"), ask("pay")])
    agent = Agent(ScriptedModel([call(*PAY), call(*MARK)], call(*MARK), "Not yet.", "Done."), gate)
    first = agent.run_sync("Pay", user="u", conversation="c")
    assert (states(agent.run_sync("Mark it", user="u", conversation="c")), bank.effects) == (["repeat"], [])
    gate.approve_sync(first.waiting[0].id, by=APPROVER)
    assert (states(agent.resume_sync(first.id)), bank.effects) == (["done", "done"], ["pay", "mark_paid"])


@pytest.mark.parametrize("end", ["rejected", "expired", "run elsewhere"])
def test_a_queued_write_that_nobody_comes_back_to_ends_and_can_be_purged(gates, bank, pass_time, end):
    gate = gates(bank.tools, [allow("*"), ask("pay", expires="1h")])
    pay, mark = gate.handle_sync(reply(PAY, MARK), user="u", conversation="c").calls
    if end == "rejected":
        gate.reject_sync(pay.id, by=APPROVER)
    else:
        if end == "run elsewhere":
            gate.approve_sync(pay.id, by=APPROVER)
            assert gate.call_sync(*PAY, user="u", conversation="c").state == "done"
        pass_time(3600)
        gate.recover_sync()
    assert gate.get_call_sync(mark.id).state == "skipped"
    assert purge(runtime_of(gate).ledger, user="u").kept == 0


@pytest.mark.parametrize("kind", ["waiting", "allowed", "approved", "queued"])
async def test_the_work_for_a_reply_grows_in_line_with_its_writes(tmp_path, bank, kind):
    """It counts function calls on every thread, which a busy machine doesn't change."""
    policies = {"allowed": [allow("*")], "queued": [allow("*"), ask("pay", "args.invoice == 0")]}

    async def work(size):
        counter, response = count(), reply(*(("pay", {"invoice": number}) for number in range(size)))

        def tick(*_):
            next(counter)

        threading.setprofile(tick)
        sys.setprofile(tick)
        try:
            with Gate(
                bank.tools, [*policies.get(kind, []), limit("*", 999, window="1m")], tmp_path / f"{size}.db"
            ) as gate:
                start, handled = next(counter), await gate.handle(response, user="u", conversation="c")
                if kind == "approved":
                    for each in handled.waiting:
                        await gate.approve(each.id, by=APPROVER)
                    handled = await gate.handle(response, user="u", conversation="c")
                assert handled.calls[-1].state == {"waiting": "waiting", "queued": "proposed"}.get(kind, "done")
                return next(counter) - start
        finally:
            sys.setprofile(None)
            threading.setprofile(None)

    assert await work(160) < 4.4 * await work(40)


def test_a_reply_with_too_many_calls_is_refused_whole(sqlite_gates, bank):
    gate, calls = sqlite_gates(bank.tools, [allow("*")]), [("pay", {"invoice": number}) for number in range(1001)]
    with pytest.raises(ModelError, match="1,001 calls, and one may hold 1,000"):
        gate.handle_sync(reply(*calls), user="u", conversation="c")
    agent = Agent(ScriptedModel([call(*each) for each in calls], "Sorry."), gate, budget=Budget(calls=9999))
    run = agent.run_sync("Go", user="u")
    assert (run.status, run.calls, bank.effects) == ("failed", [], []) and "1,001 calls" in run.reason
    assert agent.resume_sync(run.id).text == "Sorry."


def test_a_reply_may_call_a_great_many_different_tools(gates):
    tools = [Tool.from_schema(f"write_{n}", "Write.", {"type": "object"}, lambda *_: True) for n in range(110)]
    handled = gates(tools).handle_sync(reply(*((each.name, {}) for each in tools)), user="u", conversation="c")
    assert len(handled.waiting) == 110


def test_the_largest_reply_fits_in_one_transaction(gates, bank):
    gate = gates([tool(bank.pay.function, name="pay", key=["invoice"])])
    handled = gate.handle_sync(reply(*(("pay", {"invoice": n}) for n in range(1000))), user="u", conversation="c")
    assert len(handled.waiting) == 1000
