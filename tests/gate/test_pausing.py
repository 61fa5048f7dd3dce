"""An operator pauses a tool. The model is scripted."""

import pytest
from gate.payments import ANN, Payments, events, pay
from gate.rig import reply, states

from callgate import Agent, ConfigError, Conflict, NotPermitted, User, allow, ask, settings
from callgate.testing import ScriptedModel, call

POLICY = [settings(staff="support"), allow("*"), ask("pay", "args.cents > 100", approvers="finance")]
STAFF, IN_A = User("sam", ["support"]), User("amy", ["approver"], "a")


def test_new_calls_are_skipped_and_the_others_run_after_the_pause(gates):
    desk = Payments()
    gate, other_process = gates(desk.tools, POLICY), gates([])
    agent = Agent(ScriptedModel([call("pay", vendor="acme", cents=900), call("file", number=1)], "Paid."), gate)
    run, done = agent.run_sync("Pay.", user="u"), pay(gate, 1, ref="r")
    other_process.pause_sync(["pay", "f*"], ANN, "The bank is down.")

    for cents in (2, 200):
        skipped = pay(gate, cents)
        assert (skipped.state, skipped.rule) == ("skipped", "paused") and "The bank is down." in skipped.output
    assert pay(gate, 1, ref="r") == done
    assert gate.approve_sync(run.waiting[0].id, ANN).state == "approved"
    assert states(agent.resume_sync(run.id)) == ["approved", "proposed"]
    recorded = len(events(gate))
    agent.recover_sync()
    assert len(events(gate)) == recorded and len(desk.paid) == 1
    assert [each.outcome for each in events(gate, kind="held")] == ["paused"]

    other_process.unpause_sync("*", ANN)
    assert [states(each) for each in agent.recover_sync()] == [["done", "done"]] and pay(gate, 2).state == "done"
    pauses = [(each.outcome, each.tool, each.approver) for each in events(gate, kind="pause")]
    assert sorted(pauses) == [(what, tools, "ann") for what in ("paused", "unpaused") for tools in ("f*", "pay")]


def test_an_approved_call_runs_after_the_pause_while_a_later_one_still_waits(sqlite_gates):
    gate = sqlite_gates(Payments().tools, POLICY)
    agent = Agent(ScriptedModel([call("pay", vendor="acme", cents=cents) for cents in (900, 800)]), gate)
    run = agent.run_sync("Pay.", user="u")
    gate.pause_sync("pay", ANN)
    gate.approve_sync(run.waiting[0].id, ANN)
    assert states(agent.resume_sync(run.id)) == ["approved", "waiting"]
    gate.unpause_sync("pay", ANN)
    assert states(agent.resume_sync(run.id)) == ["done", "waiting"]


def test_an_own_loop_comes_back_to_a_held_call_and_can_talk_on_meanwhile(sqlite_gates):
    gate = sqlite_gates(Payments().tools, POLICY)

    def handle(reply_id):
        return gate.handle_sync(
            reply(("pay", {"vendor": "acme", "cents": 900}), id=reply_id), user="u", conversation="c"
        )

    gate.approve_sync(handle("first").waiting[0].id, ANN)
    gate.pause_sync("pay", ANN)
    with pytest.raises(Conflict, match="stays approved"):
        handle("first")
    assert states(handle("later")) == ["approved"]
    gate.unpause_sync("pay", ANN)
    assert states(handle("first")) == ["done"]


def test_a_pause_holds_for_its_tenant_or_for_all(gates):
    gate, amounts = gates(Payments().tools, POLICY), iter(range(100))

    def paused():
        return [pay(gate, next(amounts), User("u", tenant=tenant)).state == "skipped" for tenant in ("a", "b", None)]

    gate.pause_sync("pay", IN_A)
    assert paused() == [True, False, False]
    gate.pause_sync("pay", STAFF)
    gate.unpause_sync("pay", IN_A)
    assert paused() == [True, True, True]
    for tools in ("pay", "*"):
        with pytest.raises(NotPermitted, match="all tenants"):
            gate.unpause_sync(tools, IN_A)
    gate.unpause_sync("pay", STAFF)
    gate.pause_sync("pay", ANN)
    assert paused() == [False, False, True]


def test_a_pause_that_would_not_do_what_it_says_is_refused(sqlite_gates):
    gate = sqlite_gates(Payments().tools, POLICY)
    for change in (gate.pause_sync, gate.unpause_sync):
        with pytest.raises(ConfigError, match="Did you mean 'pay'"):
            change(["file", "pya"], ANN)
    gate.unpause_sync("pay", ANN)
    assert events(gate) == []
    gate.pause_sync("*", ANN)
    with pytest.raises(Conflict, match="as a whole"):
        gate.unpause_sync("pay", ANN)
