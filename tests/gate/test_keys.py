"""Business keys: what a second caller hears, and a write that succeeds after its key was freed."""

import threading

import pytest
from gate.rig import reply, states, until
from people import APPROVER

from callgate import Agent, Context, ToolError, allow, ask, tool
from callgate.gate.gate import runtime_of
from callgate.ledger import audit
from callgate.review import explain
from callgate.testing import ScriptedModel, call

ANYTHING = [allow("*", after_untrusted=True)]
SEAT = {"seat": "3A"}


@tool(key=["seat"])
def book(ctx: Context, seat: str, meal: str = "any") -> str:
    """Book a seat."""
    return f"Passport of {ctx.user.id}"


def test_another_user_hears_only_that_the_key_is_taken(gates):
    gate = gates([book], ANYTHING)
    first = gate.call_sync("book", SEAT, user="ann")
    model = ScriptedModel(call("book", SEAT), lambda asked: asked.results[0])
    run = Agent(model, gate).run_sync("Book 3A", user="bob")
    handled = gate.handle_sync(reply(("book", SEAT)), user="bob", conversation="c")
    direct = gate.call_sync("book", SEAT, user="bob")

    assert run.text == "Error: this call did not happen. Its key (seat) is taken."
    for made in (direct, *run.calls, *handled.calls):
        assert (made.state, made.result, made.repeats, made.output) == ("repeat", None, None, run.text)
    seen = str([run.as_dict(), handled.items, direct.as_dict(), explain(gate, "book", SEAT, user="bob")])
    assert "Passport" not in seen and first.id not in seen
    assert gate.call_sync("book", SEAT, user="ann", conversation="later").result == "Passport of ann"


def test_an_approved_call_learns_nothing_of_the_user_who_took_its_key(gates):
    gate = gates([book], [ask("book")])
    for user in ("ann", "bob"):
        gate.approve_sync(gate.call_sync("book", SEAT, user=user).id, by=APPROVER)
    gate.call_sync("book", SEAT, user="ann")
    late = gate.call_sync("book", SEAT, user="bob")
    assert (late.state, late.reason) == ("denied", "Its key (seat) is taken.")


@pytest.mark.parametrize(("policy", "first"), [(ANYTHING, "done"), ([ask("book")], "waiting")])
def test_a_key_with_other_arguments_is_an_error_that_says_it_did_not_happen(gates, policy, first):
    uses = [{"type": "tool_use", "id": meal, "name": "book", "input": SEAT | {"meal": meal}} for meal in "ab"]
    response = {"type": "message", "role": "assistant", "content": uses, "stop_reason": "tool_use"}
    handled = gates([book], policy).handle_sync(response, user="ann", conversation="c")
    told = handled.items[-1]["content"][1]
    assert (states(handled), handled.calls[1].result, told["is_error"]) == ([first, "repeat"], None, True)
    assert "did not happen" in told["content"] and "other arguments" in told["content"]
    assert "Passport" not in told["content"]


class Refunds:
    """The first refund hangs until it is told to go on."""

    def __init__(self, gates, second=None):
        self.go, self.alerts, self.attempts, self.second = threading.Event(), [], 0, second
        self.gate = gates([tool(self.refund, key=["order"], timeout=0.05)], ANYTHING, on_alert=self.alerts.append)

    def refund(self, order: int) -> int:
        self.attempts += 1
        if (attempt := self.attempts) == 1:
            self.go.wait(30)
        elif self.second:
            raise self.second
        return attempt

    def call(self):
        return self.gate.call_sync("refund", {"order": 1}, user="u")

    def finish_first(self):
        self.go.set()
        until(lambda: self.alerts)


def test_a_late_success_takes_its_key_back_and_raises_an_alert(gates):
    shop = Refunds(gates)
    first = shop.gate.resolve_sync(shop.call().id, by=APPROVER, happened=False)
    shop.finish_first()
    after = shop.gate.get_call_sync(first.id)
    assert (first.state, after.state, after.result, after.output) == ("failed", "done", 1, "1")
    assert (shop.call().repeats, shop.attempts) == (first.id, 1)
    (alert,) = shop.alerts
    assert (alert["outcome"], alert["call_id"]) == ("late_success", first.id) and "key again" in alert["reason"]
    assert audit.verify(runtime_of(shop.gate).ledger).problems == []


@pytest.mark.parametrize(("error", "state"), [(None, "done"), (OSError(), "unknown"), (ToolError(), "failed")])
def test_a_late_success_after_a_second_call_has_run(gates, error, state):
    shop = Refunds(gates, error)
    first = shop.gate.resolve_sync(shop.call().id, by=APPROVER, happened=False)
    second = shop.call()
    shop.finish_first()
    assert (shop.gate.get_call_sync(first.id).state, second.state) == ("done", state)
    assert (second.id in shop.alerts[0]["reason"]) == (state != "failed")
    if state == "unknown":  # The first call holds the key even when the second gives it up.
        shop.gate.resolve_sync(second.id, by=APPROVER, happened=False)
    assert (shop.call().state, shop.attempts) == ("repeat", 2)


def test_the_model_hears_of_a_late_success(gates):
    shop = Refunds(gates)
    agent = Agent(ScriptedModel(call("refund", order=1), "Unknown.", "It failed.", "It went through."), shop.gate)
    (first,) = agent.run_sync("Refund", user="u", conversation="c").calls
    shop.gate.resolve_sync(first.id, by=APPROVER, happened=False)
    agent.run_sync("Well?", user="u", conversation="c")
    shop.finish_first()
    agent.run_sync("Well?", user="u", conversation="c")
    failed, done = [each["text"] for each in shop.gate.history_sync("c", "u") if each["role"] == "note"]
    assert '"state":"failed"' in failed and '"state":"done"' in done
