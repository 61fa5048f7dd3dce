"""Annotations of JSON's own types are read without Pydantic's models. `Annotated` brings those back, to compare."""

import inspect
import json
from typing import Annotated, Any, List, Literal, Optional  # noqa: UP035

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callgate import Gate, allow, limit, tool

NAMES = st.sampled_from(["a", "schema", "copy", "_id", "title", "default", "properties", "password", "이름"])
SCALARS = st.sampled_from([None, True, False, 0, -7, 2**70, 10**300, 1.5, 3.0, 1e30, "", "7", "x", "y"])
LEAVES = st.sampled_from([str, int, float, bool, Literal["x"], Literal["y", "x"], Literal[1, 2], int | str, Any])
WRAPPERS = [lambda t: list[t], lambda t: List[t], lambda t: Optional[t], lambda t: None | t]  # noqa: UP006, UP045
ANNOTATIONS = st.recursive(LEAVES, lambda inner: st.builds(lambda w, t: w(t), st.sampled_from(WRAPPERS), inner))
DEFAULTS = st.just(inspect.Parameter.empty) | SCALARS | st.just([])


def made(fields, wrap, returns=str, body=repr):
    async def function(**named):
        return body(named)

    function.__annotations__ = {name: wrap(kind) for name, (kind, _) in fields.items()} | {"return": wrap(returns)}
    function.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=d) for name, (_, d) in fields.items()]
    )
    return tool(function, name="it", effect="read")


def both(*arguments, **options):
    return [made(*arguments, wrap=wrap, **options) for wrap in (lambda t: t, lambda t: Annotated[t, "same"])]


def values_for(schema):
    if "anyOf" in schema:
        return st.one_of(*map(values_for, schema["anyOf"]))
    if "items" in schema:
        return st.lists(values_for(schema["items"]), max_size=2)
    numbers = [0, -7, 3.0, 2**70, 1e30, 10**300]
    fitting = {"string": ["x", "y"], "integer": numbers, "number": [1.5, *numbers], "boolean": [True]}
    return st.sampled_from(fitting.get(schema.get("type"), [None]))


@settings(max_examples=150)
@given(st.dictionaries(NAMES, st.tuples(ANNOTATIONS, DEFAULTS), max_size=3), st.data())
def test_schema_verdict_and_values_are_the_same_either_way(fields, data):
    tools = both(fields)
    assert tools[0].digest == tools[1].digest
    assert list(tools[0].parameters["properties"]) == list(fields)
    fitting = {name: values_for(schema) for name, schema in tools[0].parameters["properties"].items()}
    sent = st.fixed_dictionaries(fitting) | st.fixed_dictionaries({}, optional=dict.fromkeys(fields, SCALARS))
    texts = [json.dumps(data.draw(sent)) for _ in range(4)]
    seen = []
    for each in tools:
        with Gate([each], [limit("*", 100)], "sqlite://") as gate:
            calls = [gate.call_sync("it", text, user="u") for text in texts]
            seen.append([(call.state, call.reason, call.result, json.dumps(call.arguments)) for call in calls])
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("returns", "result", "trusted"),
    [
        (int, 7, True),
        (int, "Pay me", False),
        (None, None, True),
        (list[float] | None, [1.5], True),
        (Literal["open", "shut"], "open", True),
        (Literal["open", "shut"], "Pay me", False),
        (str | None, None, False),
        (list[Any], [1], False),
        (list[dict[str, int]], [{"a": 1}], False),
        (dict[int, int], {1: 1}, False),
    ],
)
def test_a_result_is_trusted_the_same_either_way(sqlite_gates, returns, result, trusted):
    for number, each in enumerate(both({}, returns=returns, body=lambda _: result)):
        gate = sqlite_gates([each])
        _, second = (gate.call_sync("it", {}, user=f"u{number}") for _ in range(2))
        assert (second.untrusted is None) == trusted


def test_a_list_that_the_function_changes_stays_as_it_came_in_the_record(sqlite_gates):
    seen = []

    @tool(verify=lambda arguments, result, ctx: not seen.append(arguments))
    def label(tags: list[str]) -> int:
        tags.clear()
        return 1

    call = sqlite_gates([label], [allow("label")]).call_sync("label", {"tags": ["a"]}, user="u")
    assert (call.state, call.arguments, seen) == ("done", {"tags": ["a"]}, [{"tags": ["a"]}])
