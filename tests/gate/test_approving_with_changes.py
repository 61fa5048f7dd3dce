"""An approver corrects a call. The model is scripted."""

import json

import pytest
from gate.payments import ANN, BOB, CY, Payments, events, pay
from gate.rig import reply, states
from people import APPROVER

from callgate import Agent, ConfigError, Conflict, NotPermitted, User, allow, ask, confirm, deny, tool
from callgate.testing import ScriptedModel, call

ASK = [allow("*"), ask("pay", "args.cents > 100", approvers="finance")]
PAY, FILE = ("pay", {"vendor": "acme", "cents": 900}), ("file", {"number": 1})


@pytest.mark.parametrize("api", ["responses", "chat", "anthropic"])
def test_the_changed_call_runs_in_the_first_ones_place_and_the_model_is_told(gates, api):
    desk = Payments(key=["vendor"])
    gate = gates(desk.tools, ASK)
    model = ScriptedModel([call(*PAY), call(*FILE)], call(*PAY), "Paid.", api=api)
    agent = Agent(model, gate)
    run = agent.run_sync("Pay Acme.", user="u")
    (first,) = run.waiting

    new = gate.approve_sync(first.id, ANN, "It is 500.", arguments={"cents": 500})
    assert (new.state, new.replaces, new.arguments["cents"], new.run_id) == ("approved", first.id, 500, run.id)
    assert [(each.name, each.before, each.after) for each in new.changes] == [("args.cents", 900, 500)]
    replaced = gate.get_call_sync(first.id)
    assert (replaced.state, replaced.replaced_by, replaced.repeats) == ("replaced", new.id, None)
    with pytest.raises(Conflict, match="replaced"):
        gate.approve_sync(first.id, BOB)

    (done,) = agent.recover_sync()
    assert states(done) == ["replaced", "done", "done", "repeat"] and model.refused == []
    assert desk.paid == [("acme", 500, "DEacme1"), ("filed", 1)]
    assert json.dumps('in place of yours: {"cents":500}')[1:-1] in json.dumps(model.requests[1])


def test_a_model_that_has_talked_on_hears_of_it_later(sqlite_gates):
    desk = Payments()
    model = ScriptedModel(call(*PAY), "Not yet.", "Paid 500.")
    agent = Agent(model, sqlite_gates(desk.tools, ASK))
    run = agent.run_sync("Pay Acme.", user="u", conversation="c")
    agent.run_sync("Any news?", user="u", conversation="c")
    agent.gate.approve_sync(run.waiting[0].id, ANN, arguments={"cents": 500})
    assert agent.resume_sync(run.id).text == "Paid 500." and model.refused == []
    assert json.dumps(model.requests[-1]).count("A person changed this call") == 1


@pytest.mark.parametrize("again", [{"ref": "r"}, {}, {"cents": 400}])
def test_a_direct_caller_gets_the_last_call_of_a_chain(gates, again):
    desk = Payments()
    gate = gates(desk.tools, [ask("pay", approvers="finance", count=2)])
    first = gate.approve_sync(pay(gate, ref="r").id, CY)
    second = gate.approve_sync(first.id, ANN, arguments={"cents": 500})
    assert (second.state, [each.by for each in second.approvals]) == ("waiting", ["ann"])
    assert pay(gate).repeats == second.id and pay(gate, ref="r").id == second.id
    third = gate.approve_sync(second.id, BOB, arguments={"cents": 400})
    assert gate.pending_sync() == [third] and gate.approve_sync(third.id, ANN).state == "approved"
    done = pay(gate, **again)
    assert (done.id, done.state, desk.paid) == (third.id, "done", [("acme", 400, "DEacme1")])
    assert pay(gate, ref="r").id == third.id and len(desk.paid) == 1


@pytest.mark.parametrize("reply_id", ["first", "later"])
def test_an_own_loop_gets_its_result_under_the_models_id(gates, reply_id):
    desk = Payments()
    gate = gates(desk.tools, ASK)
    (first,) = gate.handle_sync(reply(PAY, FILE, id="first"), user="u", conversation="c").waiting
    gate.approve_sync(first.id, ANN, arguments={"cents": 500})
    for _ in range(2):
        handled = gate.handle_sync(reply(PAY, FILE, id=reply_id), user="u", conversation="c")
        assert states(handled) == ["done", "done"] and desk.paid == [("acme", 500, "DEacme1"), ("filed", 1)]
        assert handled.items[1]["tool_call_id"] == f"{reply_id}-0" and "500" in handled.items[1]["content"]


def test_a_change_while_the_write_before_it_runs_keeps_the_order(sqlite_gates):
    desk = Payments()

    @tool
    async def prepare() -> bool:
        """Prepare."""
        await gate.approve(run.waiting[1].id, ANN, arguments={"cents": 500})
        return True

    gate = sqlite_gates([prepare, *desk.tools], [*ASK, ask("prepare")])
    agent = Agent(model := ScriptedModel([call("prepare"), call(*PAY), call(*FILE)], "Done."), gate)
    run = agent.run_sync("Go.", user="u")
    gate.approve_sync(run.waiting[0].id, APPROVER)
    assert states(agent.resume_sync(run.id)) == ["done", "replaced", "done", "done"] and model.refused == []
    assert desk.paid == [("acme", 500, "DEacme1"), ("filed", 1)]


def test_the_new_call_is_decided_like_any_other(sqlite_gates):
    desk = Payments()
    rules = [deny("pay", "args.cents > 5000"), ask("pay", "args.cents > 2000", approvers="cfo")]
    gate = sqlite_gates(desk.tools, [*ASK, *rules, confirm("pay", 'args.memo != ""')])

    def changed(number, **arguments):
        return gate.approve_sync(pay(gate, 200 + number).id, ANN, arguments=arguments)

    assert changed(1, cents=9000).state == "denied"
    assert changed(2, cents=3000).state == "waiting" and len(gate.pending_sync(User("c", ["cfo"]))) == 1
    assert changed(3, memo="x").state == "waiting" and len(gate.pending_sync("u")) == 1
    assert changed(4, cents=50).state == "approved" and pay(gate, 204).result == 50
    assert changed(5, vendor="bolt").state == "approved" and pay(gate, 205).facts["iban"] == "DEbolt1"

    model = ScriptedModel([call(*PAY), call(*FILE)], "It was denied.")
    run = Agent(model, gate).run_sync("Pay.", user="v")
    gate.approve_sync(run.waiting[0].id, ANN, arguments={"cents": 9000})
    assert states(Agent(model, gate).resume_sync(run.id)) == ["replaced", "denied", "skipped"]


def test_a_change_does_not_approve_facts_that_nobody_saw(sqlite_gates):
    desk = Payments()
    gate = sqlite_gates(desk.tools, ASK)
    for cents in (500, 50):
        first = pay(gate, 900 + cents)
        desk.vendors["acme"]["iban"] = f"LT{cents}"
        new = gate.approve_sync(first.id, ANN, arguments={"cents": cents})
        assert (new.state, new.approvals) == ("waiting", [])
        assert [each.name for each in new.changes] == ["args.cents", "facts.iban"]
        assert gate.approve_sync(new.id, ANN).state == "approved"


@pytest.mark.parametrize("unseen", ["args.account", "asks", "summary"])
def test_nor_anything_else_that_would_have_made_the_first_call_ask_again(sqlite_gates, unseen):
    now = {"account": "DE02", "name": "Mia", "is_fraud": False}

    @tool(bind={"account": "user.account"}, facts=lambda arguments, ctx: now, summary="Pay {user.name}")
    def pay_out(account: str, memo: str) -> bool:
        """Pay out."""
        return True

    policy = [ask("pay_out"), ask("pay_out", "facts.is_fraud")]
    gate = sqlite_gates([pay_out], policy, load_user=lambda user: User(user.id, **now))
    first = gate.call_sync("pay_out", {"memo": "tpyo"}, user=User("u", **now))
    now |= {"args.account": {"account": "LT12"}, "asks": {"is_fraud": True}, "summary": {"name": "Eve"}}[unseen]
    new = gate.approve_sync(first.id, APPROVER, arguments={"memo": "typo"})
    assert (new.state, {each.name for each in new.changes}) == ("waiting", {"args.memo", unseen})


def test_an_approvers_call_is_no_repeat_of_what_another_was_before_its_change(sqlite_gates):
    desk = Payments()
    gate = sqlite_gates(desk.tools, [ask("file")])
    files = [("file", {"number": number}) for number in (1, 2)]
    one, two = gate.handle_sync(reply(*files), user="u", conversation="c").waiting
    for waiting, number in ((two, 3), (one, 2)):
        assert gate.approve_sync(waiting.id, APPROVER, arguments={"number": number}).state == "approved"
    gate.handle_sync(reply(*files, id="again"), user="u", conversation="c")
    assert desk.paid == [("filed", 2), ("filed", 3)]


def test_changes_that_cannot_be_used_leave_the_call_waiting(sqlite_gates):
    desk = Payments()
    gate = sqlite_gates(desk.tools, ASK)
    first = pay(gate)
    for answering, by, arguments, error, message in [
        (gate, ANN, {"cents": "many"}, ConfigError, "cents"),
        (gate, ANN, {"cent": 5}, ConfigError, "cent"),
        (gate, ANN, {"cents": float("nan")}, ConfigError, "still waits"),
        (gate, ANN, '{"cents": 5}', ConfigError, "must be a dict"),
        (gate, ANN, {"vendor": "nobody"}, Conflict, "facts could not be fetched"),
        (gate, APPROVER, {"cents": 5}, NotPermitted, "finance"),
        (sqlite_gates([]), ANN, {"cents": 5}, ConfigError, "no tool pay"),
    ]:
        with pytest.raises(error, match=message):
            answering.approve_sync(first.id, by, arguments=arguments)
    assert gate.pending_sync() == [first]
    assert gate.approve_sync(first.id, ANN, arguments=first.arguments).id == first.id


def test_what_the_approver_could_not_see_or_set_is_kept(sqlite_gates):
    got = []

    @tool(bind={"owner": "user.id"})
    def connect(owner: str, host: str, password: str, login: dict[str, str]) -> bool:
        """Connect."""
        got.append((owner, host, password, login))
        return True

    gate, arguments = sqlite_gates([connect]), {"host": "a", "password": "p1", "login": {"name": "n", "pin": "p2"}}
    first = gate.call_sync("connect", arguments, user="u")
    for changes in ({"owner": "v"}, {"login": {"name": "m", "pin": "***"}}):
        with pytest.raises(ConfigError):
            gate.approve_sync(first.id, APPROVER, arguments=changes)
    gate.approve_sync(first.id, APPROVER, arguments=first.masked_arguments | {"host": "b", "password": "p3"})
    done = gate.call_sync("connect", arguments, user="u")
    assert got == [("u", "b", "p3", {"name": "n", "pin": "p2"})] and "p3" not in str(done.as_dict())


def test_a_replaced_call_counts_toward_no_alert(sqlite_gates):
    gate = sqlite_gates(Payments().tools, [ask("pay", approvers="finance", count=2)])
    waiting = pay(gate)
    for cents in range(12):
        waiting = gate.approve_sync(waiting.id, ANN, arguments={"cents": cents})
    assert events(gate, kind="alert") == []
    assert [each.arguments["cents"] for each in gate.get_run_sync(waiting.run_id).calls] == [900, *range(12)]


def test_the_model_is_told_a_corrected_account_but_no_secret(sqlite_gates):
    @tool
    def set_bank(iban: str, pin: str) -> bool:
        """Store where payments go."""
        return True

    gate, arguments = sqlite_gates([set_bank]), {"iban": "FR76A", "pin": "1234"}
    gate.approve_sync(
        gate.call_sync("set_bank", arguments, user="u").id, APPROVER, arguments={"iban": "FR76B", "pin": "9876"}
    )
    assert '{"iban":"FR76B","pin":"***"}' in gate.call_sync("set_bank", arguments, user="u").output
