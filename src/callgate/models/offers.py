"""Tools as a provider is offered them: strict where that keeps their meaning, else as they are."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from callgate.jsontext import dumps
from callgate.models.payload import as_object, as_objects
from callgate.models.strict import grammar_cost, strict_schema
from callgate.models.subschemas import NotStrict, flattened, with_note
from callgate.models.wire import Definition, Item

_NOT_AT_THE_TOP = ("anyOf", "oneOf", "allOf", "not", "enum", "const")
_DATA = ("const", "enum", "default", "examples")


def openai_function(tool: Definition) -> Item:
    try:
        parameters, strict = strict_schema(tool.parameters, "responses"), True
    except NotStrict:
        parameters, strict = loose_schema(tool.parameters), False
        _give_arrays_items(parameters)
    return {"name": tool.name, "description": tool.description, "parameters": parameters, "strict": strict}


def anthropic_tools(tools: Sequence[Definition]) -> list[Item]:
    """Anthropic's caps are for a whole request, so earlier tools get `strict` first."""
    offered = []
    room = (20, 24, 16)  # tools, optional parameters, union-typed parameters
    for tool in tools:
        offer: Item = {"name": tool.name, "description": tool.description}
        with suppress(NotStrict):
            schema = strict_schema(tool.parameters, "anthropic")
            optional, unions = grammar_cost(schema)
            left = (room[0] - 1, room[1] - optional, room[2] - unions)
            if min(left) >= 0:
                room = left
                offer.update(input_schema=schema, strict=True)
        if "strict" not in offer:
            offer["input_schema"] = loose_schema(tool.parameters)
        offered.append(offer)
    return offered


def loose_schema(schema: Item) -> Item:
    """Even without `strict`, the top level has to be a plain object."""
    root = deepcopy(as_object(schema))
    top = dict(root)
    if "$ref" in root or "allOf" in root:
        kept: Item = {key: root[key] for key in ("$schema", "$defs", "definitions") if key in root}
        top = {**_flat_if_possible(root, root), **kept}
    moved = {key: top.pop(key) for key in _NOT_AT_THE_TOP if key in top}

    alternatives: dict[str, list[Any]] = {}
    for branch in (branch for key in ("anyOf", "oneOf", "allOf") for branch in as_objects(moved.get(key))):
        for name, child in as_object(_flat_if_possible(branch, root).get("properties")).items():
            if child not in alternatives.setdefault(name, []):
                alternatives[name].append(child)
    lifted = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in alternatives.items()}
    top.update(type="object", properties={**lifted, **as_object(top.get("properties"))})
    return with_note(top, f"The arguments must also match {dumps(moved)}" if moved else "")


def _flat_if_possible(schema: Item, root: Item) -> Item:
    try:
        return flattened(schema, root, "")[0]
    except NotStrict:
        return dict(schema)


def _give_arrays_items(schema: Any) -> None:
    """OpenAI refuses an array without `items`, strict or not. An empty one changes nothing."""
    if isinstance(schema, list):
        for each in schema:
            _give_arrays_items(each)
    elif isinstance(schema, dict):
        kind = schema.get("type")
        if kind == "array" or (isinstance(kind, list) and "array" in kind):
            schema.setdefault("items", {})
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions"):
                _give_arrays_items(list(as_object(value).values()))
            elif key not in _DATA:
                _give_arrays_items(value)
