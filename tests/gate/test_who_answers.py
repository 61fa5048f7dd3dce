"""Several approvers, the user's own confirmation, staff, and limits that ask. The model is scripted."""

import pytest
from gate.payments import ANN, BOB, CY, LEGAL, Payments, events, pay
from people import APPROVER

from callgate import (
    Agent,
    ConfigError,
    Conflict,
    NotFound,
    NotPermitted,
    Tool,
    User,
    allow,
    ask,
    confirm,
    limit,
    settings,
    tool,
)
from callgate.testing import ScriptedModel, call


def test_two_different_people_must_approve(gates):
    desk = Payments()
    gate = gates(desk.tools, [ask("pay", approvers="finance", count=2)])
    agent = Agent(ScriptedModel(call("pay", vendor="acme", cents=900), "Paid."), gate)
    run = agent.run_sync("Pay Acme.", user=User("u", ["finance"]))
    (waiting,) = run.waiting

    half = gates([]).approve_sync(waiting.id, ANN, "Checked.")
    assert (half.state, half.approver) == ("waiting", None)
    assert gate.pending_sync(ANN) == [] and gate.pending_sync(BOB) == [half]
    for again in (ANN, User(" ANN", ["finance"])):
        with pytest.raises(Conflict, match="already"):
            gate.approve_sync(waiting.id, again)
    with pytest.raises(NotPermitted):
        gate.approve_sync(waiting.id, User("u", ["finance"]))
    assert agent.resume_sync(run.id).status == "waiting" and desk.paid == []

    whole = gate.approve_sync(waiting.id, BOB)
    assert whole.state == "approved"
    assert [(each.by, each.reason) for each in whole.approvals] == [("ann", "Checked."), ("bob", None)]
    assert whole.asked_at <= whole.approvals[0].time <= whole.approvals[1].time
    assert list(whole.as_dict()["approvals"][0]) == ["by", "time", "reason"]
    assert agent.resume_sync(run.id).text == "Paid." and len(desk.paid) == 1
    answers = [(each.kind, each.outcome, each.approver) for each in events(gate) if each.cause == "answer"]
    assert answers == [("approval", "given", "ann"), ("call", "approved", "bob")]


def test_each_ask_is_met_by_its_own_roles_and_one_no_rejects(sqlite_gates):
    gate = sqlite_gates(Payments().tools, [ask("pay", approvers="finance"), ask("pay", approvers="legal")])
    first = pay(gate, 1)
    assert [gate.approve_sync(first.id, by).state for by in (ANN, BOB)] == ["waiting", "waiting"]
    assert gate.pending_sync(CY) == [] and len(gate.pending_sync(LEGAL)) == 1
    assert gate.approve_sync(first.id, LEGAL).state == "approved" and pay(gate, 1).state == "done"
    assert gate.approve_sync(pay(gate, 2).id, User("both", ["legal", "finance"])).state == "approved"

    third = gate.approve_sync(pay(gate, 3).id, ANN)
    rejected = gate.reject_sync(third.id, LEGAL, "We can't pay this.", note="Suspected fraud.")
    assert rejected.state == "rejected" and "can't pay" in rejected.output and "fraud" not in str(rejected.as_dict())
    assert [(each.approver, each.reason) for each in events(gate, kind="note")] == [("lee", "Suspected fraud.")]


def test_a_count_that_was_raised_meanwhile_asks_again(sqlite_gates):
    desk = Payments()
    before, after = (sqlite_gates(desk.tools, [ask("pay", approvers="finance", count=count)]) for count in (1, 2))
    before.approve_sync(pay(before).id, ANN)
    again = pay(after)
    assert (again.state, again.approvals, again.asks[0].count) == ("waiting", [], 2)


def test_only_the_user_confirms_and_an_ask_still_needs_its_approver(gates):
    desk, user = Payments(), User("u", tenant="t")
    policy = [settings(staff="finance"), confirm("pay"), ask("pay", "args.cents > 100", approvers="finance")]
    gate = gates(desk.tools, policy)
    small = pay(gate, 50, user)
    assert small.asks[0].confirm and "user must confirm" in small.output
    for other in (User("v", ["approver", "finance"], "t"), User("U", tenant="t"), User("u", ["finance"])):
        assert gate.pending_sync(other) == []
        for answer in (gate.approve_sync, gate.reject_sync):
            with pytest.raises(NotPermitted, match="Only the user"):
                answer(small.id, other)
    assert gate.pending_sync(user) == [small] and gate.approve_sync(small.id, user).state == "approved"
    assert pay(gate, 50, user).state == "done"

    large = gate.approve_sync(pay(gate, 500, user).id, ANN)
    assert large.state == "waiting" and gate.approve_sync(large.id, user).approver == "ann"
    other_way = gate.approve_sync(pay(gate, 600, User("u", ["finance"], "t")).id, User("u", ["finance"], "t"))
    assert other_way.state == "waiting" and "user must confirm" not in other_way.output


def test_a_confirmation_meets_the_ask_about_untrusted_text_but_settles_no_unknown_call(sqlite_gates):
    @tool
    def send(text: str) -> bool:
        """Send."""
        raise OSError

    gate = sqlite_gates([send], [settings(approvers="lead"), allow("send"), confirm("send")])
    gate.mark_untrusted_sync(None, user="u")
    waiting = gate.call_sync("send", {"text": "x"}, user="u")
    assert gate.approve_sync(waiting.id, "u").state == "approved"
    assert gate.call_sync("send", {"text": "x"}, user="u").state == "unknown"
    assert gate.pending_sync("u") == []
    for by in ("u", APPROVER):
        with pytest.raises(NotPermitted):
            gate.resolve_sync(waiting.id, by, happened=False)
    assert gate.resolve_sync(waiting.id, User("kim", ["lead"]), happened=False).state == "failed"


def test_staff_answer_for_every_tenant_by_each_asks_roles(gates):
    gate = gates(Payments().tools, [settings(staff="support"), ask("pay", approvers="finance")])
    calls = [pay(gate, user=User("kim", tenant=tenant)) for tenant in ("a", "b", None)]
    staff = User("sam", ["support", "finance"])
    assert gate.pending_sync(staff) == calls
    assert gate.pending_sync(ANN) == calls[2:] and gate.pending_sync(User("sam", staff.roles, "b")) == calls[1:2]
    for by, error in [
        (ANN, NotFound),
        (User("sam", staff.roles, "b"), NotFound),
        (User("sue", ["support"]), NotPermitted),
        (User("kim", ["support"]), NotPermitted),
    ]:
        for answer in (gate.approve_sync, gate.reject_sync):
            with pytest.raises(error):
                answer(calls[0].id, by)
    gate.approve_sync(calls[0].id, staff)
    assert pay(gate, user=User("kim", tenant="a")).state == "done"


def test_a_call_past_a_limit_can_ask(gates):
    desk = Payments()
    soft = limit("pay", 1000, sum="args.cents", over="ask", approvers="finance", count=2, name="soft")
    gate = gates(desk.tools, [allow("pay"), soft, limit("pay", 2000, sum="args.cents", name="hard")])
    assert pay(gate, 900).state == "done"
    over, later = pay(gate, 800), pay(gate, 700)
    assert (over.state, over.rule) == ("waiting", "soft") and "1000" in over.reason
    assert pay(gate, 800).state == "repeat" and pay(gate, 5000).rule == "hard"
    for waiting in (over, later):
        assert [gate.approve_sync(waiting.id, by).state for by in (ANN, BOB)] == ["waiting", "approved"]
    assert [pay(gate, 800).state, pay(gate, 700).state] == ["done", "denied"]


def test_an_approval_does_not_cover_a_limit_that_was_passed_afterwards(sqlite_gates):
    policy = [allow("pay"), ask("pay", "args.cents > 5"), limit("pay", 1, over="ask", name="soft")]
    gate = sqlite_gates(Payments().tools, policy)
    gate.approve_sync(pay(gate, 9).id, APPROVER)
    assert pay(gate, 1).state == "done"
    again = pay(gate, 9)
    assert (again.state, [each.rule for each in again.asks]) == ("waiting", ["rule 2", "soft"])


def test_a_read_past_a_limit_runs_once_it_is_approved(sqlite_gates):
    look = Tool.from_schema("look", "Look.", {"type": "object"}, lambda arguments, ctx: 1, effect="read")
    gate = sqlite_gates([look], limit("look", 0, over="ask"))
    waiting = gate.approve_sync(gate.call_sync("look", {}, user="u").id, APPROVER)
    done = gate.call_sync("look", {}, user="u")
    assert (done.id, done.state) == (waiting.id, "done")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ask("pay", count=0), "whole number from 1"),
        (lambda: ask("pay", count=True), "whole number from 1"),
        (lambda: confirm("pay", approvers="lead"), 'approvers belongs on a rule with then = "ask"'),
        (lambda: allow("pay", count=2), "count belongs"),
        (lambda: limit("pay", 1, approvers="lead"), 'over = "ask"'),
        (lambda: limit("pay", 1, over="allow"), "deny, ask"),
        (lambda: settings(staff="*"), "names of roles"),
    ],
)
def test_a_mistaken_entry_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()
