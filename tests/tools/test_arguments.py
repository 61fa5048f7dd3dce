"""Promise 1: only valid calls run, and their arguments arrive unchanged."""

import json
from collections import Counter
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from servers import shared

from callgate import Agent, Budget, ConfigError, Gate, Tool, User, limit, tool
from callgate.testing import ScriptedModel
from callgate.tools.schema import compile_schema

ROOMY = [limit("*", 10**9, window="1m")]


def echo(schema, name="echo", **options):
    return Tool.from_schema(name, "Echo.", schema, lambda arguments, ctx: arguments, effect="read", **options)


def obj(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


@pytest.fixture
def send():
    def send(schema, arguments, user="u", **options):
        with Gate([echo(schema, **options)], ledger="sqlite://") as gate:
            return gate.call_sync("echo", arguments, user=user)

    return send


def nested(levels):
    return '{"a":' * levels + "1" + "}" * levels


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ("{", "not valid JSON"),
        ("null", "got null"),
        ("[]", "got an array"),
        ('{"a":1,"a":2}', "duplicate key"),
        ('{"a":NaN}', "not valid JSON"),
        ('{"a":1e999}', "finite"),
        pytest.param(f'{{"a":[-1{"0" * 400}]}}', "finite", id="400 digits"),
        ('{"a":"\\ud800"}', "not valid JSON"),
        ('{"a":"\ud800"}', "not valid JSON"),
        ('{"a":"x\\u0000y"}', "U+0000"),
        ('{"a":["\\u001b[2J"]}', "a[0]: holds a control character"),
        ('{"\\u009b":1}', "U+009B"),
        pytest.param(nested(65), "64 levels", id="deep"),
        pytest.param(nested(5000), "64 levels", id="deeper"),
        pytest.param('{"a":"' + "x" * 999_993 + '"}', "1,000,000 bytes", id="large"),
        pytest.param('{"a":"' + "가" * 340_000 + '"}', "1,000,000 bytes", id="large in bytes"),
        pytest.param({"a": "x" * 1_000_000}, "1,000,000 bytes", id="large dict"),
        ({"a": float("nan")}, "finite"),
        ({"a": "\udc80"}, "lone surrogate"),
        ({"a": {1: 2}}, "not a string"),
        ({"a": {1, 2}}, "not a JSON value"),
        (None, "got null"),
    ],
)
def test_what_is_not_strict_json_is_refused(send, arguments, word):
    call = send({}, arguments)
    assert call.state == "invalid" and word in call.output and len(call.output) < 400


def test_a_dict_that_holds_itself_is_refused(send):
    loop = {}
    loop["a"] = loop
    assert "64 levels" in send({}, loop).reason


@pytest.mark.parametrize(
    "text", ["", " ", nested(64), '{"a":"' + "x" * 999_992 + '"}', '{"a":"tab\\t\\r\\n"}'], ids=lambda t: t[:9]
)
def test_input_at_a_limit_runs(send, text):
    call = send({}, text)
    assert (call.state, call.arguments) == ("done", json.loads(text.strip() or "{}"))


@pytest.mark.parametrize(
    ("value", "state"), [("36", "done"), ("36.0", "done"), ('"36"', "invalid"), ("true", "invalid")]
)
def test_integers(send, value, state):
    call = send(obj(n={"type": "integer"}), f'{{"n":{value}}}')
    assert call.state == state and (state == "invalid" or call.output == '{"n":36}')


def test_a_refusal_names_each_field_its_rule_and_what_came(send):
    schema = obj(
        ["query"],
        query={"type": "string"},
        page={"type": "integer", "minimum": 1},
        category={"anyOf": [{"enum": ["home", "food"]}, {"type": "null"}]},
        price={"anyOf": [{"type": "integer"}, {"type": "null"}]},
        mail={"type": "string", "format": "email"},
    )
    reason = send(schema, {"page": -1, "category": "toys", "price": {"$ne": None}, "mail": "x", "qery": "a"}).reason
    for part in (
        "query: is required",
        "page: is less than the minimum of 1 (got -1)",
        'category: must be one of ["home","food"] (got "toys")',
        'price: must be of type integer or null (got {"$ne":null})',
        'mail: is not a "email" (got "x")',
        "qery: is not a known field. Did you mean 'query'?",
    ):
        assert part in reason


def test_a_refusal_stays_short(send):
    call = send(obj(a={"type": "array", "items": {"type": "integer"}}), {"a": ["x" * 500] * 1000})
    assert call.state == "invalid" and len(call.output) < 5000 and "and more" in call.output


@pytest.mark.parametrize(
    ("schema", "state"),
    [
        (obj(a={}), "invalid"),
        ({"allOf": [obj(a={})]}, "invalid"),
        ({"$ref": "#/$defs/x", "$defs": {"x": obj(a={})}}, "invalid"),
        ({"allOf": [obj(a={}), obj(b={})]}, "done"),
        ({**obj(a={}), "additionalProperties": True}, "done"),
        ({**obj(a={}), "additionalProperties": {"type": "integer"}}, "done"),
        ({**obj(a={}), "patternProperties": {"^b": {}}}, "done"),
        ({**obj(a={}), "patternProperties": {"^c": {}}}, "invalid"),
        (obj(), "done"),
    ],
)
def test_top_level_properties_that_a_schema_does_not_name(send, schema, state):
    assert send(schema, {"a": 1, "b": 2}).state == state


def test_null_means_absent_only_for_an_optional_property_that_cannot_be_null(send):
    text = {"type": "string"}
    inner = {"anyOf": [{"$ref": "#/$defs/inner"}, {"type": "null"}]}
    schema = {
        **obj(["q"], q=text, n={"type": "integer", "default": 10}, lang={"type": ["string", "null"]}, inner=inner),
        "$defs": {"inner": obj(x=text, labels={"type": "object", "additionalProperties": text})},
    }
    given = {"q": "x", "n": None, "lang": None, "inner": {"x": None}}
    assert send(schema, given).result == {"q": "x", "n": 10, "lang": None, "inner": {}}
    assert given["n"] is None
    assert "q: must be of type string (got null)" in send(schema, {"q": None}).reason
    assert send(schema, {"q": "x", "n": "null"}).state == "invalid"
    assert send(schema, {"q": "x", "inner": {"labels": {"team": None}}}).state == "invalid"


def test_a_default_that_its_own_schema_refuses_is_left_out(send):
    schema = obj(a={"type": "integer", "default": "none"}, b={"type": "array", "items": obj(c={"default": 1})})
    assert send(schema, {"b": [{}]}).result == {"b": [{"c": 1}]}


def test_an_older_draft_is_read_as_declared(send):
    properties = obj(["n"], n={"minimum": 1, "exclusiveMinimum": True})
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", **properties}
    assert [send(schema, {"n": n}).state for n in (1, 2)] == ["invalid", "done"]


@pytest.mark.parametrize("pattern", ["^(a+)+$", r"^(?=a)(a+)+\1$"])
def test_no_pattern_can_be_made_to_hang(send, pattern):
    assert send(obj(s={"pattern": pattern}), {"s": "a" * 5000 + "!"}).state == "invalid"


@pytest.mark.parametrize(
    "schema", [{"type": "objekt"}, {"type": "array"}, obj(a={"pattern": "("}), obj(a={"$ref": "other.json"}), [], None]
)
def test_a_broken_schema_fails_when_it_is_defined(schema):
    with pytest.raises(ConfigError, match="Tool 'echo'"):
        echo(schema)


def test_a_bound_property_is_hidden_filled_and_never_the_models(send):
    schema = {**obj(["email"], email={"type": "string"}), "additionalProperties": True}
    bind, user = {"email": "user.email"}, User("u", email="u@example.com")
    assert "email" not in json.dumps(echo(schema, bind=bind).parameters)
    assert send(schema, {}, user, bind=bind).result == {"email": "u@example.com"}
    assert send(schema, {"email": "boss@example.com"}, user, bind=bind).state == "invalid"
    assert "user.email" in send(schema, {}, "u", bind=bind).reason


_TEXT = st.text(st.characters(exclude_categories=["Cs", "Cc"]))
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner),
    max_leaves=8,
)


def test_any_valid_value_arrives_unchanged_and_any_text_gets_a_verdict(gates):
    gate = gates([echo({})], ROOMY)

    @settings(max_examples=60)
    @given(st.dictionaries(_TEXT, _JSON, max_size=3), st.text(st.characters()), st.text(st.characters()))
    def check(value, text, name):
        assert gate.call_sync("echo", json.dumps(value), user="u").result == value
        call = gate.call_sync(name or "echo", f'{{"a":"{text}"}}', user="u")
        assert call.state in ("done", "invalid") and gate.get_call_sync(call.id).output.encode()

    check()


@pytest.mark.parametrize("file", ["required.json", "formats.json"])
def test_the_json_schema_test_suite(file):
    wrong, count = [], 0
    for group in json.loads(shared(f"data/jsonschema-suite/{file}").read_text(encoding="utf-8")):
        validator = compile_schema(group["schema"])
        for case in group["tests"]:
            count += 1
            if validator.is_valid(case["data"]) != case["valid"]:
                wrong.append((group["file"], case["description"]))
    # We assert formats, where the draft's default merely notes them.
    assert count > 400 and [case for case in wrong if "only an annotation" not in case[1]] == []


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def test_real_calls_through_a_gate():
    cases = [json.loads(line) for line in shared("data/calls/calls.jsonl").read_text(encoding="utf-8").splitlines()]
    tools = [echo(case["tool"]["parameters"], f"t{number}") for number, case in enumerate(cases)]
    verdicts = Counter()
    with Gate(tools, ROOMY, "sqlite://") as gate:
        for number, case in enumerate(cases):
            call = gate.call_sync(f"t{number}", json.dumps(case["arguments"]), user=f"u{number}")
            ran = call.state == "done"
            if ran == case["valid"]:
                verdicts["same"] += 1
            elif ran:
                assert compile_schema(case["tool"]["parameters"]).is_valid(without_nulls(case["arguments"])), case["id"]
                verdicts["null as absent"] += 1
            else:
                assert any(w in call.reason for w in ("not a known field", 'is not a "', "control character")), call
                verdicts["stricter by design"] += 1
    assert verdicts["same"] > 0.9 * len(cases), verdicts


class AllOf(BaseModel):
    op: Literal["and"]
    terms: "list[AllOf | AnyOf | int]"


class AnyOf(BaseModel):
    op: Literal["or"]
    terms: "list[AllOf | AnyOf | int]"


class Tree(BaseModel):
    terms: "list[Tree]"


class Not(BaseModel):
    op: Literal["not"]
    terms: "list[Annotated[Not | Or, Field(discriminator='op')]]"


class Or(Not):
    op: Literal["or"]


def nested(levels, leaf):
    return {"op": "or", "terms": [nested(levels - 1, leaf)]} if levels else leaf


@pytest.mark.parametrize("shared_base", [False, True])
def test_a_recursive_union_cannot_take_all_memory(send, shared_base):
    terms = obj(terms={"type": "array", "items": {"$ref": "#/$defs/term"}})
    base = {"$ref": "#/$defs/base"} if shared_base else terms
    options = [{"type": "object", "allOf": [obj(op={"const": op}), base]} for op in ("and", "or")]
    schema = obj(where={"$ref": "#/$defs/term"})
    schema["$defs"] = {"base": terms, "term": {"anyOf": [*options, {"type": "integer"}]}}
    assert send(schema, {"where": nested(30, 1)}).state == "done"
    assert "where.terms[0].terms[0]: must be of type" in send(schema, {"where": nested(2, "x")}).reason
    for costly in (nested(30, "x"), nested(9, "x" * 900_000), nested(9, [0] * 100_000)):
        assert "where is too large or too deeply nested to say where" in send(schema, {"where": costly}).reason


def test_nor_can_it_as_a_pydantic_type(sqlite_gates):
    @tool(effect="read")
    def search(where: AllOf | AnyOf, tree: Tree | None = None) -> int:
        """Search."""
        return 1

    gate = sqlite_gates([search])
    wide = {"terms": [{"terms": [{"terms": []}] * 100}] * 100}
    assert gate.call_sync("search", {"where": nested(8, 1), "tree": wide}, user="u").state == "done"
    assert "where is too deeply nested" in gate.call_sync("search", {"where": nested(30, 1)}, user="u").reason
    model = ScriptedModel(json.dumps(nested(30, 1)), json.dumps(nested(1, 1)))
    run = Agent(model, gate, budget=Budget(steps=2), output=AnyOf).run_sync("Filter", user="u")
    assert run.output == AnyOf(op="or", terms=[1])


def test_a_tagged_union_may_be_as_deep_as_any_value(sqlite_gates):
    @tool(effect="read")
    def search(where: Or) -> int:
        """Search."""
        return 1

    deep = nested(28, {"op": "not", "terms": []})
    assert sqlite_gates([search]).call_sync("search", deep, user="u").state == "done"


def test_a_flood_of_wrong_items_is_refused_briefly(send):
    schema = obj(ids={"type": "array", "items": {"minimum": 5}})
    assert "ids[0]: is less than" in send(schema, {"ids": [1] * 10_000}).reason
    assert "ids is too large" in send(schema, {"ids": [1] * 300_000}).reason
