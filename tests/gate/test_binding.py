"""What an approver is shown, and what their approval binds. The model is scripted."""

from typing import Annotated, Literal

import pytest
from gate.payments import ANN, BOB, Payments, events, pay
from hypothesis import given
from hypothesis import strategies as st
from people import APPROVER
from pydantic import BaseModel, Field

from callgate import Agent, ConfigError, Conflict, Tool, User, allow, ask, tool
from callgate.gate.gate import runtime_of
from callgate.testing import ScriptedModel, call

SUMMARY = "Pay {args.cents} cents to {facts.name} at {facts.iban}"


@pytest.mark.parametrize("summary", [{}, {"summary": SUMMARY}])
def test_a_payment_waits_again_when_the_vendors_account_has_changed(gates, summary):
    desk = Payments(**summary)
    gate = gates(desk.tools, [ask("pay", approvers="finance", count=2)])
    agent = Agent(ScriptedModel(call("pay", vendor="acme", cents=900), "Paid."), gate)
    run = agent.run_sync("Pay Acme.", user="u")
    (shown,) = run.waiting
    for by in (ANN, BOB):
        gate.approve_sync(shown.id, by)
    desk.vendors["acme"]["iban"] = "LT666"

    (again,) = agent.resume_sync(run.id).waiting
    assert desk.paid == [] and (again.id, again.approvals, again.approver) == (shown.id, [], None)
    assert again.as_dict()["changes"] == [{"name": "facts.iban", "before": "DEacme1", "after": "LT666"}]
    assert "facts.iban" in again.reason and again.summary in (None, "Pay 900 cents to Acme at LT666")
    assert "LT666" not in again.output + str([(each.reason, each.arguments) for each in events(gate)])
    with pytest.raises(Conflict, match="again since"):
        gate.approve_sync(shown.id, ANN, asked_at=shown.asked_at)
    for by in (ANN, BOB):
        gate.approve_sync(shown.id, by, asked_at=again.asked_at)
    assert agent.resume_sync(run.id).text == "Paid." and desk.paid == [("acme", 900, "LT666")]


@pytest.mark.parametrize(
    ("options", "change", "names"),
    [
        ({"summary": SUMMARY}, {"open": 4}, []),
        ({}, {"open": 4}, ["facts.open"]),
        ({}, {"blocked": True}, ["facts.blocked"]),
        ({"summary": SUMMARY, "mask": {"facts.iban": True}}, {"iban": "LT666"}, ["facts.iban"]),
    ],
)
def test_the_summary_says_which_facts_are_bound(sqlite_gates, options, change, names):
    desk = Payments(**options)
    gate = sqlite_gates(desk.tools)
    gate.approve_sync(pay(gate).id, APPROVER)
    desk.vendors["acme"] |= change
    after = pay(gate)
    assert (after.state, [each.name for each in after.changes]) == ("waiting" if names else "done", names)
    assert "LT666" not in str(after.as_dict())


def test_changed_facts_ask_again_even_if_the_rules_no_longer_would(sqlite_gates):
    desk = Payments()
    gate = sqlite_gates(desk.tools, [allow("pay"), ask("pay", 'facts.iban == "DEacme1"', approvers="finance")])
    gate.approve_sync(pay(gate).id, ANN)
    desk.vendors["acme"]["iban"] = "LT666"
    assert pay(gate).state == "waiting" and desk.paid == []
    gate.approve_sync(gate.pending_sync(BOB)[0].id, BOB)
    assert pay(gate).state == "done"


@pytest.mark.parametrize(("iban", "state"), [("DEacme1", "done"), ("LT666", "unknown")])
def test_an_idempotent_write_is_tried_again_only_on_the_facts_that_were_approved(sqlite_gates, iban, state):
    desk = Payments(idempotent=True)
    gate = sqlite_gates(desk.tools)
    approved = gate.approve_sync(pay(gate).id, APPROVER)
    as_a_crash_leaves_it = (
        "UPDATE callgate_calls SET state = 'running', attempts = 1, started_at = asked_at, lease_until = 0"
    )
    runtime_of(gate).ledger.write_blocking(lambda tx: tx.execute(as_a_crash_leaves_it))
    desk.vendors["acme"]["iban"] = iban
    gate.recover_sync()
    assert (gate.get_call_sync(approved.id).state, len(desk.paid)) == (state, state == "done")


class Line(BaseModel):
    """A line of an order."""

    title: str
    kind: Literal["a", "b"] = "a"


class Item(BaseModel):
    """The same under another name, in other words and another order."""

    kind: Literal["b", "a"] = Field("a", description="Its kind.")
    title: str


def first(cents: int, lines: list[Line], fast: bool = False) -> bool:
    """Refnud an order."""
    return True


def reworded(lines: list[Item], cents: Annotated[int, Field(description="The amount.")], fast: bool = False) -> bool:
    """Refund an order."""
    return True


def bounded(cents: Annotated[int, Field(le=1000)], lines: list[Line], fast: bool = False) -> bool:
    """Refund an order."""
    return True


def other_default(cents: int, lines: list[Line], fast: bool = True) -> bool:
    """Refund an order."""
    return True


def too_narrow(cents: Annotated[int, Field(le=1)], lines: list[Line], fast: bool = False) -> bool:
    """Refund an order."""
    return True


@pytest.mark.parametrize(
    ("function", "state", "names"),
    [
        (reworded, "done", []),
        (bounded, "waiting", ["schema"]),
        (other_default, "waiting", ["schema", "args.fast"]),
        (too_narrow, "denied", []),
    ],
)
def test_an_approval_binds_what_the_schema_means(sqlite_gates, function, state, names):
    old, new = (sqlite_gates([tool(each, name="refund")]) for each in (first, function))
    model = ScriptedModel(call("refund", cents=5, lines=[{"title": "x"}]), "Done.")
    run = Agent(model, old, name="desk").run_sync("Refund.", user="u")
    old.approve_sync(run.waiting[0].id, APPROVER)
    (after,) = Agent(model, new, name="desk").resume_sync(run.id).calls
    assert (after.state, [each.name for each in after.changes]) == (state, names)
    if state == "waiting":
        assert after.arguments["fast"] is (function is other_default)
        new.approve_sync(after.id, APPROVER)
        assert Agent(model, new, name="desk").resume_sync(run.id).calls[0].state == "done"


def test_a_bound_value_that_has_changed_is_shown(sqlite_gates):
    @tool(bind={"to": "user.email"})
    def send(to: str) -> bool:
        """Send."""
        return True

    gate = sqlite_gates([send])
    gate.approve_sync(gate.call_sync("send", {}, user=User("u", email="a@x"), ref="r").id, APPROVER)
    again = gate.call_sync("send", {}, user=User("u", email="b@x"), ref="r")
    assert again.as_dict()["changes"] == [{"name": "args.to", "before": "a@x", "after": "b@x"}]


CYCLE = {
    "title": {"items": {"$ref": "#/$defs/description"}, "minItems": 1},
    "description": {"items": {"$ref": "#/$defs/title"}},
    "both": {"anyOf": [{"$ref": "#/$defs/title"}, {"$ref": "#/$defs/description"}]},
}


def meaning(schema):
    return Tool.from_schema("t", "", {"type": "object", **schema}, print).meaning


@pytest.mark.parametrize(
    "place",
    [
        lambda word: {"properties": {word: {}}},
        lambda word: {"properties": {"x": {"const": {"title": word}}}},
        lambda word: {"properties": {"x": {"enum": [{"description": word}]}}},
        lambda word: {"properties": {"x": {"default": {"title": word}}}},
        lambda word: {"properties": {"x": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"pattern": word}}},
        lambda word: {"properties": {"x": {"$ref": "#a"}}, "$defs": {"A": {"$anchor": "a", "pattern": word}}},
        lambda word: {"properties": {"x": {"$ref": f"#/$defs/{word}"}, "y": {"$ref": "#/$defs/both"}}, "$defs": CYCLE},
        lambda word: {"properties": {"x": {"prefixItems": [{"const": each} for each in sorted([word, "e"])]}}},
    ],
)
def test_a_word_that_is_data_is_part_of_the_meaning(place):
    assert meaning(place("title")) != meaning(place("description"))


@given(st.permutations(["a", "b", "c"]), st.text("abc ", max_size=5))
def test_order_and_wording_are_not(names, words):
    def schema(names, words):
        branches = [{"$ref": f"#/$defs/{name}{len(words)}"} for name in names]
        properties = {name: {"enum": list(names), "title": words} for name in names}
        definitions = {f"{name}{len(words)}": {"const": name, "description": words} for name in names}
        return {"properties": properties | {"x": {"anyOf": branches}}, "required": list(names), "$defs": definitions}

    assert meaning(schema(names, words)) == meaning(schema("abc", ""))


def summary_of(gates, template, arguments, facts=None, **attributes):
    schema = {"type": "object", "properties": {name: {} for name in arguments}}
    made = Tool.from_schema("t", "Do.", schema, print, summary=template, facts=lambda arguments, ctx: facts or {})
    return gates([made]).call_sync("t", arguments, user=User("u", **attributes)).summary


@pytest.mark.parametrize(
    ("template", "arguments", "facts", "summary"),
    [
        ("Refund {args.cents} to {facts.card}", {"cents": 5}, {"card": "Visa 4242"}, "Refund 5 to Visa 4242"),
        ("To {facts.card}", {}, {"card": "4242 4242 4242 4242"}, "To ***"),
        (
            "{args.password} {args.login.pin} {args.card.cvc}",
            {"password": "x", "login": {"pin": 1}, "card": {}},
            {},
            "*** *** ***",
        ),
        ("{args.items.0.id}, {args.items.1.id} {{x}}", {"items": [{"id": 7}]}, {}, "7, (none) {x}"),
        ("{args.to.__class__} for {user.id}, {user.api_token}", {"to": "x"}, {}, "(none) for u, ***"),
        ("To {args.to}.", {"to": "a\nApproved: {facts.key}"}, {"key": "k"}, "To a Approved: {facts.key}."),
        ("{args.to}!", {"to": "x" * 999}, {}, "x" * 200 + "…!"),
    ],
)
def test_a_summary_is_one_line_without_secrets(sqlite_gates, template, arguments, facts, summary):
    assert summary_of(sqlite_gates, template, arguments, facts, api_token="hunter2") == summary


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{args.cent}", "Did you mean 'cents'"),
        ("{cents}", "dotted look-ups"),
        ("{}", "dotted look-ups"),
        ("{args[cents]}", "dotted look-ups"),
        ("{args.cents:>999999}", "no format"),
        ("{args.cents!r}", "no format"),
        ("{ctx.deps}", "args, facts and user"),
        ("{args.cents", "brace"),
        ("{facts.card}", "no `facts`"),
        (print, "must be a text"),
    ],
)
def test_a_mistaken_summary_is_refused_when_the_tool_is_defined(template, message):
    with pytest.raises(ConfigError, match=message):
        tool(first, summary=template)
