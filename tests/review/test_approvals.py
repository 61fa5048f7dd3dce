"""`explain`, `replay`, `check` and evaluations, on calls that several people answer, change or pause."""

import itertools

import pytest

from callgate import Agent, User, allow, ask, confirm, deny, evals, limit, tool
from callgate.review import Replay, check, explain
from callgate.testing import ScriptedModel, call

KIM, LEE = User("kim", ["finance"]), User("lee", ["finance"])
ASKS = [
    ask("pay_vendor", "args.cents > 100", approvers="finance", name="one"),
    ask("pay_vendor", "args.cents > 1000 || facts.risk > 5", approvers="finance", count=2, name="two"),
    confirm("pay_vendor", "args.cents == 77"),
]
POLICY = [allow("*"), *ASKS, deny("*", "args.cents > 9000"), limit("*", 2, over="ask", approvers="finance")]


@pytest.fixture
def vendor():
    return {"bank": "ACC-1", "risk": 0}


@pytest.fixture
def pay(vendor):
    @tool(facts=lambda arguments, ctx: dict(vendor), summary="Pay {args.cents} to {facts.bank}")
    def pay_vendor(cents: int) -> int:
        """Pay the vendor. Use when an invoice is due, not to refund."""
        return cents

    return pay_vendor


def test_each_verdict_is_foreseen_and_an_unchanged_policy_changes_nothing(gates, pay, vendor, pass_time):
    gate, decisions = gates([pay], POLICY), {"done": "allow", "waiting": "ask"}

    def make(cents, user, state):
        pass_time(1)
        explained = explain(gate, "pay_vendor", {"cents": cents}, user=user)
        made = gate.call_sync("pay_vendor", {"cents": cents}, user=user)
        assert (made.state, explained.decision) == (state, decisions.get(state, state))
        assert (explained.summary, explained.changes) == (made.summary, made.changes)
        return made

    def approve(made, *people, **options):
        return [gate.approve_sync(made.id, person, **options) for person in people][-1]

    def changes(*policy):
        return [(each.arguments["cents"], each.was, each.now) for each in Replay(gate, list(policy))]

    approve(make(77, "confirms", "waiting"), "confirms")
    make(77, "confirms", "done")
    approve(make(2000, "two", "waiting"), KIM, LEE)
    make(2000, "two", "done")
    approve(make(2001, "two", "waiting"), KIM)

    make(1, "limited", "done")
    early = approve(make(200, "limited", "waiting"), KIM)
    make(2, "limited", "done")
    approve(make(200, "limited", "waiting"), KIM)
    assert make(200, "limited", "done").id == early.id

    approve(make(300, "again", "waiting"), KIM)
    for change, people in (({"bank": "ACC-2"}, [KIM]), ({"bank": "ACC-3"}, [LEE]), ({"risk": 9}, [KIM, LEE])):
        vendor.update(change)
        approve(make(300, "again", "waiting"), *people)
    make(300, "again", "done")
    vendor.update(risk=0)

    larger = approve(make(400, "changed", "waiting"), KIM, arguments={"cents": 4000})
    assert gate.call_sync("pay_vendor", {"cents": 400}, user="changed").state == "repeat"
    approve(larger, LEE)
    assert make(400, "changed", "done").arguments == {"cents": 4000}
    approve(make(500, "changed", "waiting"), KIM, arguments={"cents": 50})
    make(500, "changed", "done")
    assert approve(make(600, "denied", "waiting"), KIM, arguments={"cents": 9999}).state == "denied"

    approve(make(700, "paused", "waiting"), KIM)
    gate.pause_sync("pay_vendor", "ops", "Audit.")
    make(3, "paused", "skipped")
    make(700, "paused", "approved")
    assert "Audit." in explain(gate, "pay_vendor", {"cents": 700}, user="paused").reason
    gate.unpause_sync("pay_vendor", "ops")
    make(700, "paused", "done")

    replay = Replay(gate)
    assert (list(replay), replay.unjudged, check(gate)) == ([], {"paused": 1}, [])
    assert changes(*POLICY, deny("*", "args.cents == 4000"))[0] == (4000, "ask", "deny")
    assert changes(*POLICY, ask("*", "args.cents == 2000", approvers="finance", count=3)) == [(2000, "approved", "ask")]
    assert changes(*POLICY, confirm("*", "args.cents == 700")) == [(700, "approved", "ask")]
    assert (400, "ask", "allow") in changes(allow("*"))


def test_an_evaluation_answers_as_everybody_and_gives_up_on_a_call_that_keeps_asking(sqlite_gates, pay, tmp_path):
    def trial(gate):
        model = ScriptedModel(lambda asked: "Paid." if asked.results else call("pay_vendor", cents=2000), repeat=True)
        return evals.evaluate_sync(Agent(model, gate), tmp_path / "cases.toml", repeats=1).results[0].trials[0]

    case = '[[case]]\nname = "a"\nmessage = "Pay"\ncalls = [{ tool = "pay_vendor" }]\napprove = true'
    (tmp_path / "cases.toml").write_text(case)
    done = trial(sqlite_gates([pay], [*ASKS, confirm("*"), limit("*", 0, over="ask", approvers="risk", count=3)]))
    assert (done.passed, done.text) == (True, "Paid.")

    ticks = itertools.count()
    pay.facts = lambda arguments, ctx: {"bank": next(ticks), "risk": 0}
    endless = trial(sqlite_gates([pay], ASKS))
    assert not endless.passed and "kept asking again" in endless.problem and "facts.bank" in endless.problem
