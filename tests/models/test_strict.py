import copy
import json
import random
import re

import jsonschema_rs
import pytest
from exchanges import APIS, request, shared
from sdk_types import check_request

import callgate
from callgate.models import CODECS, why_not_strict, wire_names
from callgate.models.wire import Definition
from callgate.testing import ScriptedModel
from callgate.tools.property_names import PropertyNames

TEXT, NUMBER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
ABSENT = object()
IN_WORDS = re.compile(r"(minimum|maximum|Length|Items|pattern|format|dependentRequired): ")


def object_of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def offered(api, schema):
    (tool,) = CODECS[api].definitions([Definition("f", "", schema)])
    tool = tool.get("function", tool)
    return tool.get("parameters", tool.get("input_schema")), tool.get("strict", False)


def catalogue(name):
    tools = json.loads(shared(f"data/{name}/tools.json").read_text(encoding="utf-8"))
    return [
        Definition(f"{each.get('server', '')}{each['name']}", each["description"], schema)
        for each in tools
        if (schema := each.get("inputSchema", each.get("parameters"))) is not None
    ]


TREE = object_of(["name"], name=TEXT, children={"type": "array", "items": {"$ref": "#"}}, next={"$ref": "#"})
PETS = {
    **object_of(["pet"], pet={"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]}),
    "$defs": {
        "cat": object_of(["kind"], kind={"const": "cat"}, lives=NUMBER),
        "dog": object_of(["kind"], kind={"const": "dog"}, tricks={"type": "array", "items": TEXT}),
    },
}
FITTING = [
    object_of(["q"], q=TEXT, limit={**NUMBER, "default": 10}, lang={"anyOf": [TEXT, NULL], "default": None}),
    object_of(
        mode={"enum": ["a", "b"]},
        box=object_of(["w"], w=NUMBER, h=NUMBER),
        either={"type": ["string", "integer"]},
    ),
    {"allOf": [object_of(["a"], a=TEXT), object_of(b={"allOf": [NUMBER, {"minimum": 3}]})]},
    {"$ref": "#/definitions/a", "definitions": {"a": object_of(type=TEXT, default=NUMBER, **{"$ref": TEXT})}},
    object_of(["xs"], xs={"type": ["array", "null"], "items": object_of(n=NUMBER)}),
    object_of(),
    PETS,
]
UNFITTING = [
    (
        object_of(["labels"], labels={"type": "object", "additionalProperties": TEXT}),
        "'labels' is a free-form",
    ),
    ({"type": "object"}, "free-form"),
    ({**object_of(a=TEXT), "additionalProperties": True}, "free-form"),
    (object_of(value={}), "'value' has no type"),
    (object_of(xs={"type": "array"}), "'xs[]' has no type"),
    (object_of(pair={"type": "array", "prefixItems": [TEXT]}), "prefixItems"),
    ({"anyOf": [object_of(["a"], a=TEXT), object_of(["b"], b=NUMBER)]}, "top level"),
    (object_of(["missing"], a=TEXT), "doesn't describe"),
    (object_of(a={"$ref": "#/$defs/none"}), "leads nowhere"),
]


@pytest.mark.parametrize("api", APIS)
async def test_every_schema_is_accepted_by_the_fake_provider_and_left_unchanged(api):
    own = [*FITTING, TREE, *(schema for schema, _ in UNFITTING)]
    tools = [Definition(f"own{number}", "", schema) for number, schema in enumerate(own)]
    for name in ("mcp-tools", "routing/bfcl", "routing/metatool"):
        tools += catalogue(name)
    tools = [tool._replace(parameters=PropertyNames(tool.parameters).to_wire(tool.parameters)) for tool in tools]
    before = copy.deepcopy(tools)
    names = wire_names(tool.name for tool in tools)
    named = list({tool.name: tool._replace(name=names[tool.name]) for tool in tools}.values())
    model = ScriptedModel("Hi", api=api, repeat=True)
    # Anthropic's caps are for a request, so small ones let more of the tools be strict.
    size = 4 if api == "anthropic" else 128
    for start in range(0, len(named), size):
        await model.request(request(api, tools=named[start : start + size]))
    await model.request(request(api, tools=named[:128]))
    check_request(api, model.requests[-1])
    assert len(named) > 1500 and not model.refused and tools == before


def test_nine_in_ten_mcp_tools_are_strict_for_openai():
    strict = [offered("responses", tool.parameters)[1] for tool in catalogue("mcp-tools")]
    assert sum(strict) / len(strict) >= 0.9


@pytest.mark.parametrize("api", APIS)
def test_a_tool_is_strict_only_where_that_keeps_its_meaning(api):
    for schema in FITTING:
        assert offered(api, schema)[1] and why_not_strict(schema, api) is None
    for schema, reason in UNFITTING:
        assert not offered(api, schema)[1] and reason in why_not_strict(schema, api)
    assert offered(api, UNFITTING[0][0])[0] == UNFITTING[0][0]
    assert offered(api, TREE)[1] == (api != "anthropic")


@pytest.mark.parametrize("default", [{"default": 5}, {}])
def test_null_cannot_stand_for_absent_where_it_means_something_else(default):
    schema = object_of(limit={"type": ["integer", "null"], **default})
    assert "'limit' may be null or absent" in why_not_strict(schema, "responses")
    assert why_not_strict(schema, "anthropic") is None


def test_refused_constraints_reach_the_model_in_words():
    count = {**NUMBER, "description": "How many.", "minimum": 1, "default": 3}
    schema = object_of(n=count, s={**TEXT, "maxLength": 9, "pattern": "^(?!x)"})
    claude, gpt = (offered(api, schema)[0]["properties"] for api in ("anthropic", "chat"))
    assert claude["n"] == {**NUMBER, "description": "How many. (default: 3, minimum: 1)"}
    assert gpt["n"] == {"type": ["integer", "null"], "minimum": 1, "description": "How many. (default: 3)"}
    assert gpt["s"]["description"] == claude["s"]["description"] == '(pattern: "^(?!x)", maxLength: 9)'


def test_a_union_at_the_top_keeps_its_properties_and_its_rule():
    schema, _ = offered("anthropic", UNFITTING[6][0])
    assert schema["properties"] == {"a": TEXT, "b": NUMBER}
    assert "anyOf" not in schema and "anyOf" in schema["description"]


def test_references_that_multiply_are_given_up_on():
    parts = {f"d{n}": object_of(**{name: {"$ref": f"#/$defs/d{n + 1}"} for name in "abcdefgh"}) for n in range(8)}
    assert "5000" in why_not_strict({"$ref": "#/$defs/d0", "$defs": {**parts, "d8": TEXT}}, "chat")


def sample(schema, root, chance, depth=0):
    """A value that a strict schema allows, picked as constrained sampling might."""
    if "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    if "anyOf" in schema:
        branch = schema["anyOf"][-1] if depth > 4 else chance.choice(schema["anyOf"])
        return sample(branch, root, chance, depth)
    if "enum" in schema:
        return chance.choice(schema["enum"])
    kind = chance.choice(schema["type"]) if isinstance(schema["type"], list) else schema["type"]
    if kind == "object":
        names = [name for name in schema["properties"] if name in schema["required"] or chance.random() < 0.5]
        return {name: sample(schema["properties"][name], root, chance, depth + 1) for name in names}
    if kind == "array":
        return [sample(schema["items"], root, chance, depth + 1) for _ in range(schema.get("minItems", 1))]
    if kind in ("integer", "number"):
        return min(max(7, schema.get("minimum", 7)), schema.get("maximum", 10**9))
    return {"string": "abc", "boolean": chance.random() < 0.5, "null": None}[kind]


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole.get(key, ABSENT), each) for key, each in part.items())
    return len(whole) == len(part) and all(map(holds, whole, part)) if isinstance(part, list) else whole == part


@pytest.mark.parametrize("api", ["responses", "anthropic"])
async def test_generated_strict_arguments_mean_the_same_to_the_gate(api, tmp_path):
    chance, received = random.Random(2), []

    async def handler(arguments, ctx):
        received.append(arguments)

    schemas = [*FITTING, TREE] * 4 + [tool.parameters for tool in catalogue("mcp-tools")]
    schemas += [tool.parameters for tool in catalogue("routing/bfcl")[::8]]
    tools = [
        callgate.Tool.from_schema(f"t{number}", "A tool.", schema, handler, effect="read", outbound=False)
        for number, schema in enumerate(schemas)
        if why_not_strict(schema, api) is None
    ]
    with callgate.Gate(tools, ledger=f"sqlite:///{tmp_path}/ledger.db") as gate:
        for tool in tools:
            wire, _ = offered(api, tool.parameters)
            sent = sample(wire, wire, chance)
            if not jsonschema_rs.is_valid(wire, sent, validate_formats=True):
                continue  # the sampler doesn't write to patterns or formats
            meant = without_nulls(sent)
            done = await gate.call(tool.name, json.dumps(sent), user="u1")
            if done.state == "done":
                assert holds(received[-1], meant), (sent, received[-1])
            else:
                # Only a constraint that the provider couldn't be given may refuse what it allowed.
                assert not jsonschema_rs.is_valid(tool.parameters, meant, validate_formats=True), done.reason
                assert IN_WORDS.search(json.dumps(wire)), (tool.parameters, sent)
    assert len(received) > 0.9 * len(tools) > 400
