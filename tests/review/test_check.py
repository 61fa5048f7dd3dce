"""For each finding: a planted fault that it catches, and the nearest sound case, of which it says nothing."""

import json
from collections import Counter
from contextlib import nullcontext
from typing import Any

import pytest
from pydantic import BaseModel
from servers import shared

from benchmarks.check import review
from callgate import ConfigError, Gate, Tool, allow, ask, deny, limit, quota, tool
from callgate.review import check
from callgate.review.findings import CODES

GUIDED = "Refund an order. Use when goods came back, not for a complaint."
PROPERTIES = {"cents": {"type": "integer", "minimum": 0}, "kind": {"type": "string", "enum": ["full", "part"]}}
SHORT = {"type": "string", "maxLength": 50}


def made(name="refund_order", description=GUIDED, optional=None, bind=None, facts=None, **more):
    properties = PROPERTIES | more
    schema = {"type": "object", "properties": properties | (optional or {}), "required": list(properties)}
    return Tool.from_schema(name, description, schema, print, bind=bind or {}, facts=facts)


class Line(BaseModel):
    sku: str


class Order(BaseModel):
    id: int
    lines: list[Line]
    parent: "Order | None"
    extra: dict[str, Any]


def returning(kind, path):
    def get_order():
        pass

    get_order.__doc__, get_order.__annotations__ = GUIDED, {"return": kind}
    return tool(get_order, trusted_fields=[path])


def many(count):
    return [made(f"get_thing{n}", f"Use for case{n}, not for other{n}.") for n in range(count)]


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def codes(tools=None, *policy, **options):
    try:
        gate = Gate(tools or [made()], list(policy), ":memory:")
    except ConfigError as error:
        return [found.code for found in check(error, **options)]
    with gate:
        return [found.code for found in check(gate, **options)]


CASES = {
    "unknown-tool": ([None, allow("refund_ordr")], [None, allow("refund_*")]),
    "unknown-argument": ([None, ask("*", "args.cent > 5")], [None, ask("*", "args.cents > 5")]),
    "no-facts": ([None, deny("*", "facts.paid")], [[made(facts=print)], deny("*", "facts.paid")]),
    "absent-facts": (
        [[made(facts=print), *many(1)], deny("*", "facts.paid")],
        [[made(facts=print), *many(1)], deny("*", "has(facts.paid) && facts.paid")],
    ),
    "unknown-field": ([[returning(Order, "lines.*.skew")]], [[returning(Order, "lines.*.sku")]]),
    "free-text": (
        [[made(note=SHORT)], allow("*", after_untrusted="grounded")],
        [[made(note=SHORT, order=SHORT)], allow("*", after_untrusted="grounded", ungrounded="note")],
    ),
    "wrong-type": ([None, ask("*", 'args.cents > "5"')], [None, limit("*", 5, sum="args.cents")]),
    "unknown-value": ([None, ask("*", 'args.kind == "Full"')], [None, ask("*", 'args.kind in ["full"]')]),
    "dead-rule": (
        [None, deny("*", "args.cents > 100"), ask("*", "args.cents >= 500")],
        [None, deny("*", "args.cents > 500"), ask("*", "args.cents >= 500")],
    ),
    "overridden-rule": (
        [None, deny("*"), allow("*", "args.cents < 5")],
        [None, deny("*", "args.cents > 5"), allow("*")],
    ),
    "overridden-quota": (
        [None, quota(10, window="1d"), quota(10, "tenant", window="7d")],
        [None, quota(10, window="1d"), quota(11, "tenant", window="7d")],
    ),
    "no-window": ([None, quota(10)], [None, quota(10, window="30d")]),
    "absent-argument": (
        [[made(optional={"note": SHORT})], ask("*", 'args.note == "x"')],
        [[made(optional={"note": SHORT})], ask("*", 'has(args.note) && args.note == "x"')],
    ),
    "after-untrusted": ([None, allow("*", after_untrusted=True)], [None, allow("*")]),
    "identity-argument": ([[made(customer_id=SHORT)]], [[made(customer_id=SHORT, bind={"customer_id": "user.id"})]]),
    "idempotency-argument": ([[made(idempotencyKey=SHORT)]], [[made(sortKey=SHORT)]]),
    "no-description": ([[made(description="")]], [[made()]]),
    "should-be-enum": ([[made(priority=SHORT)]], [[made(title=SHORT | {"description": "Such as 'a' or 'b'."})]]),
    "near-duplicate": (
        [[made("get_order"), made("fetch_order", "Use for history, not for refunds.")]],
        [[made("get_order"), made("get_invoice", "Use for bills, not for parcels.")]],
    ),
    "large-catalogue": ([many(129)], [many(20)]),
    "large-definition": ([[made(description=GUIDED + " word" * 900)]], [[made(description=GUIDED + " word" * 90)]]),
    "name-form": ([[made("customers")]], [[made("crm_listCustomers")]]),
    "no-guidance": ([[made(description="Refunds.")]], [[made(description="반품했을 때 쓰고, 불만에는 쓰지 마세요.")]]),
    "unbounded": ([[made(note={"type": "string"})]], [[made(day={"type": "string", "format": "date"})]]),
    "open-object": (
        [[made(address=closed(city=SHORT) | {"additionalProperties": True})]],
        [[made(to=closed(a=SHORT))]],
    ),
    "not-strict": ([[made(labels={"type": "object", "additionalProperties": SHORT})]], [[made(to=closed(a=SHORT))]]),
}


@pytest.mark.parametrize("code", CODES)
def test_each_finding_catches_its_fault_and_no_more(code):
    planted, sound = CASES[code]
    assert code in codes(*planted) and len(set(codes(*planted)) - {"open-object", "not-strict", code}) == 0
    assert codes(*sound) == []


@pytest.mark.parametrize(
    ("condition", "is_dead"),
    [
        ("args.cents < 0", True),
        ("args.cents > 5 && args.cents < 6", True),
        ('args.kind != "full" && args.kind != "part"', True),
        ("args.cents > 5 && args.cents < 7", False),
        ('args.cents < 0 || "vip" in user.roles', False),
    ],
)
def test_a_rule_is_called_dead_only_where_that_is_certain(condition, is_dead):
    assert codes(None, ask("*", condition)) == ["dead-rule"] * is_dead
    backstop = "overridden-rule" if condition == "args.cents < 0" else "dead-rule"
    assert codes(None, deny("*", condition)) == [backstop] * is_dead


@pytest.mark.parametrize("code", CODES)
def test_a_gate_refuses_exactly_what_check_calls_an_error(code):
    tools, *policy = CASES[code][0]
    with pytest.raises(ConfigError, match="rule ") if CODES[code][0] == "error" else nullcontext():
        Gate(tools or [made()], policy, ":memory:").close()


def test_every_error_is_listed_though_a_gate_stops_at_the_first():
    policy = [rule for code in CODES if CODES[code][0] == "error" for rule in CASES[code][0][1:]]
    assert codes(None, *policy) == [
        "unknown-tool",
        "unknown-argument",
        "no-facts",
        "wrong-type",
        "unknown-value",
        "dead-rule",
    ]


@pytest.mark.parametrize(
    ("kind", "path", "fault"),
    [
        *[(Order, path, None) for path in ("", "*", "parent.parent.id", "lines.0.sku", "extra.any.thing", "*.*.sku")],
        *[(kind, "a.b", None) for kind in (dict, Any, dict[str, dict[str, int]])],
        (Order, "lnes", "Did you mean 'lines'"),
        (Order, "lines.sku", "lines is a list"),
        (list[Order], "id", "the result is a list"),
        (Order | None, "id.value", "id is no object"),
        (dict[str, int], "a.b", "a is no object"),
        (str, "id", "the result is no object"),
    ],
)
def test_a_trusted_field_is_held_against_the_return_type(kind, path, fault):
    with Gate([returning(kind, path)], ledger=":memory:") as gate:
        assert [fault in found.message for found in check(gate) if found.code == "unknown-field"] == [True] * bool(
            fault
        )


@pytest.mark.parametrize(
    ("arguments", "is_free"),
    [
        ({"ticket_body": SHORT}, True),
        ({"words": {"type": "string", "maxLength": 2000}}, True),
        ({"lines": {"type": "array", "maxItems": 5, "items": closed(comment=SHORT)}}, True),
        ({"reason": {"enum": ["late", "broken"]}, "callback_url": {"type": "string", "maxLength": 2000}}, False),
    ],
)
def test_free_text_is_known_by_its_name_or_its_length(arguments, is_free):
    assert ("free-text" in codes([made(**arguments)], allow("*", after_untrusted="grounded"))) is is_free


def test_findings_are_silenced_by_code_and_place():
    tools = [made(note={"type": "string"}), made("customers", "Use for people, not for orders.", q={"type": "string"})]
    assert Counter(codes(tools)) == {"name-form": 1, "unbounded": 2}
    assert codes(tools, ignore=["unbounded:refund_order", "name-*"]) == ["unbounded"]
    assert codes(tools, allow("refund"), ignore=["*"]) == ["unknown-tool"]
    with pytest.raises(ConfigError, match="unbounded"):
        codes(tools, ignore=["unbound"])


def test_real_mcp_tools_get_no_error_and_few_warnings():
    path = shared("data/mcp-tools/tools.json")
    severities = Counter(found.severity for findings in review(path).values() for found in findings)
    assert severities["error"] == 0 and severities["warning"] < len(json.loads(path.read_bytes())) / 5
