"""Schemas as other tools write them: OpenAPI's forms, JavaScript's patterns, and names that a provider forbids."""

import json
import re

import jsonschema_rs
import pytest
from exchanges import APIS
from pydantic import BaseModel, Field, field_validator

from callgate import Agent, ConfigError, Gate, Tool, User, allow, deny, limit, tool
from callgate.models import why_not_strict
from callgate.testing import ScriptedModel, call
from callgate.tools.schema import compile_schema
from callgate.tools.schema_meaning import in_one_order

TEXT, NUMBER, FREE = {"type": "string"}, {"type": "integer"}, {"type": "object"}


def obj(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def echo(schema, kind=Tool, **options):
    return kind("echo", "Echo.", schema, lambda arguments, ctx: arguments, trusted=True, **options)


@pytest.fixture
def gate_of():
    made = []

    def make(one, *policy):
        made.append(Gate([one], [allow("*"), *policy], "sqlite://"))
        return made[-1]

    yield make
    for gate in made:
        gate.close()


def send(gate, arguments):
    return gate.call_sync("echo", arguments, user="u1")


def offered(gate, api):
    (one,) = gate.definitions(api)
    one = one.get("function", one)
    return one.get("parameters", one.get("input_schema")), one.get("strict", False)


class Remote(Tool):
    """A tool that is sent its arguments as an MCP server is."""

    fills_defaults = False


PAGE = obj(
    ["id"],
    id=NUMBER,
    private={"type": "boolean", "default": False},
    copies={**NUMBER, "default": 5},
    blocks={"type": "array", "items": obj(text=TEXT, style={**TEXT, "default": "plain"})},
)


def test_a_server_gets_no_default_and_no_null_that_stands_for_an_absent_property(gate_of):
    gate = gate_of(echo(PAGE, Remote))
    assert offered(gate, "responses")[1]
    strict = {"id": 7, "private": None, "copies": None, "blocks": [{"text": "a", "style": None}]}
    assert send(gate, strict).result == {"id": 7, "blocks": [{"text": "a"}]}
    assert send(gate, {"id": 7, "private": False}).result == {"id": 7, "private": False}
    assert send(gate_of(echo(PAGE)), {"id": 7}).result == {"id": 7, "private": False, "copies": 5}


def test_leaving_a_default_out_gets_past_no_rule_limit_or_key(gate_of):
    denying = gate_of(echo(PAGE, Remote), deny("echo", when="has(args.private) && !args.private"))
    assert send(denying, {"id": 7}).state == "denied"
    limited = gate_of(echo(PAGE, Remote), limit("echo", 8, sum="args.copies"))
    assert [send(limited, {"id": n}).state for n in (1, 2)] == ["done", "denied"]
    keyed = gate_of(echo(PAGE, Remote, key=["id", "copies"]))
    assert [send(keyed, {"id": 7, **more}).state for more in ({"copies": 5}, {})] == ["done", "repeat"]


def test_strict_mode_never_makes_a_model_send_a_server_a_null(gate_of):
    schema = obj(patch=obj(owner={"type": ["string", "null"], "default": None}))
    assert offered(gate_of(echo(schema)), "responses")[1]
    gate = gate_of(echo(schema, Remote))
    assert not offered(gate, "responses")[1] and offered(gate, "anthropic")[1]
    assert [send(gate, {"patch": patch}).result["patch"] for patch in ({}, {"owner": None})] == [{}, {"owner": None}]


def test_a_union_is_not_strict_where_another_alternative_would_take_a_null():
    def union(first, second):
        return why_not_strict(obj(["by"], by={"anyOf": [first, second]}), "responses")

    assert "union" in union(obj(id=NUMBER), obj(name=TEXT))
    assert union(obj(["id"], id=NUMBER, a=TEXT), obj(["name"], name=TEXT, b=TEXT)) is None
    assert union(*({**each, "additionalProperties": False} for each in (obj(id=NUMBER), obj(name=TEXT)))) is None


PARTS = {
    "$defs": {"text": TEXT, "maybe": {**TEXT, "nullable": True}},
    "components": {"maybe": {**TEXT, "nullable": True}},
}
NULLABLE = [
    {**TEXT, "nullable": True},
    {**TEXT, "x-nullable": True},
    {**TEXT, "nullable": True, "default": None},
    {**TEXT, "enum": ["a"], "nullable": True},
    {"const": "a", "nullable": True},
    {"$ref": "#/$defs/text", "nullable": True},
    {"$ref": "#/$defs/maybe", "default": None},
    {"$ref": "#/components/maybe"},
    {"allOf": [{"$ref": "#/$defs/text"}], "nullable": True},
    {"allOf": [{"$ref": "#/$defs/text"}, {"nullable": True}]},
    {"anyOf": [TEXT, {"type": "boolean"}], "nullable": True},
    {"oneOf": [{"$ref": "#/$defs/maybe"}, {"type": "boolean", "nullable": True}]},
]


@pytest.mark.parametrize("form", NULLABLE, ids=json.dumps)
def test_a_nullable_property_gets_its_null_and_is_offered_so(gate_of, form):
    schema = {**obj(a=form, inner=obj(["a"], a=form), many={"type": "array", "items": form}), **PARTS}
    nulls = {"a": None, "inner": {"a": None}, "many": ["a", None]}
    gate = gate_of(echo(schema))
    assert [send(gate, each).result for each in (nulls, {}, {"a": 1})] == [nulls, {}, None]
    assert compile_schema({**schema, "$schema": "http://json-schema.org/draft-07/schema#"}).is_valid(nulls)
    assert not offered(gate, "responses")[1]
    for api in APIS:
        wire = offered(gate, api)[0]
        assert jsonschema_rs.is_valid(wire, nulls) and not jsonschema_rs.is_valid(wire, {"a": 1})
        assert "nullable" not in json.dumps(wire)


def test_a_nullable_object_keeps_its_defaults_its_secrets_and_the_references_into_it(gate_of):
    box = {**obj(pin={**TEXT, "writeOnly": True}), "allOf": [obj(size={**NUMBER, "default": 3})], "nullable": True}
    gate = gate_of(echo(obj(box=box, other={"$ref": "#/properties/box/properties/pin"})))
    assert send(gate, {"box": {"pin": "1234"}}).arguments == {"box": {"pin": "1234", "size": 3}}
    assert "1234" not in str(send(gate, {"box": {"pin": "1234"}}).masked_arguments)
    assert send(gate, {"other": 1}).state == "invalid"


def test_a_nullable_key_still_needs_a_value(gate_of):
    gate = gate_of(echo(obj(["id"], id={**TEXT, "nullable": True}), key=["id"]))
    assert [send(gate, {"id": each}).state for each in ("a", None)] == ["done", "invalid"]


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-04/schema#"}])
def test_the_forms_of_older_drafts_are_enforced_and_offered_in_todays_form(gate_of, draft):
    count = {**NUMBER, "minimum": 1, "exclusiveMinimum": True, "required": True}
    pair = {"type": "array", "items": [TEXT], "additionalItems": False}
    gate = gate_of(echo({"type": "object", "properties": {"n": count, "pair": pair}, **draft}))
    tried = [{"n": 2, "pair": ["a"]}, {"n": 1}, {}, {"n": 2, "pair": [1]}, {"n": 2, "pair": ["a", "b"]}]
    assert [send(gate, each).state for each in tried] == ["done"] + ["invalid"] * 4
    wire = jsonschema_rs.Draft202012Validator(offered(gate, "anthropic")[0])
    assert [wire.is_valid(each) for each in tried] == [True] + [False] * 4


def test_an_approval_holds_when_the_lists_of_a_schema_come_in_another_order(tmp_path):
    def schema(order):
        why = {"type": ["string", "null"][::order], "enum": ["fixed", "spam"][::order]}
        return {**obj(["id", "why"][::order], id=NUMBER, why=why), "dependentRequired": {"id": ["id", "why"][::order]}}

    model = ScriptedModel(call("echo", id=7, why="fixed"), "That is all.")
    with Gate([echo(schema(1))], ledger=tmp_path / "a.db") as gate:
        run = Agent(model, gate).run_sync("Close ticket 7", user="u1")
        gate.approve_sync(run.waiting[0].id, by=User("lead", roles=["approver"]))
    with Gate([echo(schema(-1))], ledger=tmp_path / "a.db") as gate:
        assert [each.state for each in Agent(model, gate).resume_sync(run.id).calls] == ["done"]
    assert in_one_order(schema(1)) == in_one_order(schema(-1)) != schema(-1)


ODD_NAMES = ["$top", "top", "filter[status]", "filter(status)", "", "이름", "x" * 65, "x" * 66, "a\n"]


@pytest.mark.parametrize("api", APIS)
def test_property_names_are_mapped_both_ways_at_any_depth(gate_of, api):
    inner = obj(ODD_NAMES, **dict.fromkeys(ODD_NAMES, NUMBER))
    schema = obj(**{"$rows": {"type": "array", "items": inner}, "same": {"$ref": "#/properties/$rows/items"}})
    gate = gate_of(echo(schema), deny("echo", when="args.same['$top'] > 0"))
    wire, is_strict = offered(gate, api)
    rows, same = wire["properties"]
    row = wire["properties"][same]
    names = row.get("anyOf", [row])[0]["required"]
    assert is_strict and same == "same" and all(re.fullmatch(r"[\w.-]{1,64}", n, re.ASCII) for n in [rows, *names])

    sent, meant = ({name: number for number, name in enumerate(each)} for each in (names, ODD_NAMES))
    calls = call("echo", **{rows: [sent], same: sent}), call("echo", same=sent | {names[0]: 1})
    done, denied = Agent(ScriptedModel(*calls, "Done.", api=api), gate).run_sync("Go", user="u1").calls
    assert done.result == done.arguments == {"$rows": [meant], "same": meant}
    assert denied.state == "denied"


def test_a_refusal_names_a_property_as_its_caller_knows_it(gate_of):
    gate = gate_of(echo(obj(["$top", ""], **{"$top": NUMBER, "": TEXT}), key=["$top"]))
    top, empty = offered(gate, "chat")[0]["properties"]
    reason = send(gate, {top: "x", top[:-1]: 1}).reason
    assert f"{top}: must be" in reason and f"{empty}: is required" in reason and f"Did you mean {top!r}" in reason
    assert "$top: must be" in send(gate, {"$top": "x", "": ""}).reason
    assert "twice" in send(gate, {top: 1, "$top": 2, empty: ""}).reason
    assert [send(gate, {name: 1, empty: ""}).state for name in (top, "$top")] == ["done", "repeat"]


def test_a_wire_name_never_takes_another_propertys_place(gate_of):
    (taken,) = offered(gate_of(echo(obj(**{"$top": NUMBER}))), "chat")[0]["properties"]
    gate = gate_of(echo(obj(**{"$top": NUMBER, taken: NUMBER})))
    top, other = offered(gate, "chat")[0]["properties"]
    assert send(gate, {top: 1, other: 2}).result == {"$top": 1, taken: 2}


def test_a_secret_stays_masked_under_its_wire_name(gate_of):
    gate = gate_of(echo(obj(n=NUMBER, auth=obj(**{"$x": {**TEXT, "writeOnly": True}}))))
    (name,) = offered(gate, "anthropic")[0]["properties"]["auth"]["properties"]
    for n in (1, "wrong"):
        assert "hunter2" not in str(send(gate, {"n": n, "auth": {name: "hunter2"}}).masked_arguments)


def test_a_functions_own_validator_is_quoted_under_the_wire_name(gate_of):
    class Query(BaseModel):
        top: int = Field(alias="$top")

        @field_validator("top")
        @classmethod
        def is_even(cls, value):
            if value % 2:
                raise ValueError("must be even")
            return value

    @tool(name="echo")
    def first(query: Query) -> int:
        return query.top

    gate = gate_of(first)
    (top,) = offered(gate, "anthropic")[0]["properties"]
    assert send(gate, {top: 2}).result == 2 and f"{top}: must be even" in send(gate, {top: 3}).reason


EMAIL = r"^(?!\.)(?!.*\.\.)[\w.+-]+@[a-z0-9.-]+\.[a-z]{2,}$"
PATTERNS = [
    (EMAIL, "a.b@example.com", "a..b@example.com"),
    (r"^[\w-]+(\.[\w-]+)*\@[\w-.]+$", "a.b@example.com", "a..b@example.com"),
    (r"^(?!x)\w\d$", "a1", "é1"),
    (r"^(?!x)a$", "a", "a\n"),
    (r"^(?<q>['\"])?a\k<q>$", "a", "'a\""),
    (r"^(a|b)\1$", "aa", "ab"),
    (r"^{a}[^]x{,2}$", "{a}\nx{,2}", "{a}\nx"),
    (r"^\<\e\101\>$", "<eA>", "eA"),
    (r"^[^\ud800-\udfff]+$", "가", "😀"),
    (r"^(?=\p{Lu})[^]]+$", "Éa", "éa"),
    (r"\Aa\Z", "a", "ab"),
]


@pytest.mark.parametrize(("pattern", "good", "bad"), PATTERNS)
def test_javascripts_patterns_are_enforced_here_and_sent_to_no_provider(gate_of, pattern, good, bad):
    text = {**TEXT, "pattern": pattern}
    by_name = {**FREE, "patternProperties": {pattern: NUMBER}, "additionalProperties": False}
    forms = {"text": text, "names": {**FREE, "propertyNames": text}, "map": by_name, "no": {"not": text}}
    gate = gate_of(echo({**obj(**forms), "anyOf": [obj(text=text)]}))
    right = {"text": good, "names": {good: 1}, "map": {good: 1}, "no": bad}
    assert send(gate, right).result == right
    for wrong in ({"text": bad}, {"names": {bad: 1}}, {"map": {bad: 1}}, {"map": {good: "x"}}, {"no": good}):
        assert send(gate, wrong).state == "invalid", wrong
    assert pattern in send(gate, {"text": bad}).reason
    for api in ("responses", "anthropic"):
        wire = offered(gate, api)[0]
        assert "pattern" not in json.dumps(wire) and jsonschema_rs.is_valid(wire, right)


def test_data_that_looks_like_a_pattern_is_offered_as_it_is(gate_of):
    schema = obj(pattern={**FREE, "default": {"pattern": "(?!x)", "nullable": True}}, id={"pattern": r"^[a-z\-]+\d$"})
    assert offered(gate_of(echo(schema)), "anthropic")[0] == schema


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"not": {"pattern": "^(?:(?=.*$).)*$"}}, "a" * 300_000),
        ({"items": {"pattern": r"^(?=a)(a|aa)+\1$"}}, ["a" * 60 + "!"] * 2000),
        ({"patternProperties": {"(?=.*x)a": False}}, {"a" * 300_000: 1}),
    ],
    ids=["under not", "many texts", "a name"],
)
def test_a_pattern_that_runs_out_of_time_refuses_the_call(gate_of, monkeypatch, schema, value):
    monkeypatch.setattr("callgate.tools.validator._MATCHING_SECONDS", 0.01)
    assert "pattern in time" in send(gate_of(echo(obj(a=schema))), {"a": value}).reason


@pytest.mark.parametrize("pattern", ["(?=a)((a{1000}){1000}){1000}", "(?=a)" + r"\S" * 1000, "(" * 5000, "[a"], ids=len)
def test_a_pattern_that_cannot_be_compiled_is_refused_when_the_tool_is_defined(pattern):
    with pytest.raises(ConfigError, match=r"the pattern .* can't be used"):
        echo(obj(a={"pattern": pattern}))


@pytest.mark.parametrize(
    "listed", [{"enum": ["a\nb"]}, {"const": '5" disk'}, {"enum": [f"{n:060}" for n in range(251)]}], ids=len
)
def test_values_that_openai_refuses_in_strict_mode_are_offered_without_it(gate_of, listed):
    gate = gate_of(echo(obj(["a"], a={"type": "array", "items": listed})))
    assert not offered(gate, "chat")[1] and offered(gate, "anthropic")[1]


def test_anthropic_gets_an_enum_of_one_type_at_a_time_and_no_large_range(gate_of):
    schema = obj(a={"enum": ["x", None]}, b={**TEXT, "pattern": "^.{1,5000}$"})
    listed, long = offered(gate_of(echo(schema)), "anthropic")[0]["properties"].values()
    assert listed == {"anyOf": [{**TEXT, "enum": ["x"]}, {"type": "null", "enum": [None]}]}
    assert "pattern" not in long and "{1,5000}" in long["description"]


@pytest.mark.parametrize(
    ("form", "bare"), [("date-time", "2027-03-01T09:00:00"), ("date-time", "2027-03-01 09:00"), ("time", "09:00:00.5")]
)
def test_a_refusal_says_that_a_time_lacks_its_offset(gate_of, form, bare):
    gate = gate_of(echo(obj(at={"anyOf": [{**TEXT, "format": form}, {"type": "null"}]})))
    assert "offset is missing" in send(gate, {"at": bare}).reason
    reason = send(gate, {"at": "2027-13-01T25:00:00+01:00"}).reason
    assert "missing" not in reason and send(gate, {"at": re.search(r"like (\S+),", reason)[1]}).state == "done"
