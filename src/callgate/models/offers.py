"""Write tool definitions for a provider. A tool is strict if strict mode keeps the meaning of its schema."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from callgate.jsontext import dumps
from callgate.models.payload import as_object, as_objects
from callgate.models.strict import MAX_OPTIONAL_PARAMETERS, MAX_UNION_PARAMETERS, grammar_cost, strict_schema
from callgate.models.subschemas import NotStrict, flatten, with_note
from callgate.models.wire import Definition, Item

_MAX_STRICT_TOOLS = 20
_FORBIDDEN_AT_TOP_LEVEL = ("anyOf", "oneOf", "allOf", "not", "enum", "const")
_DATA_KEYWORDS = ("const", "enum", "default", "examples")


def openai_function(tool: Definition) -> Item:
    """Write a tool's definition for Responses and Chat Completions."""
    try:
        parameters, strict = strict_schema(tool.parameters, "responses"), True
    except NotStrict:
        parameters, strict = loose_schema(tool.parameters), False
        _add_missing_items(parameters)
    return {"name": tool.name, "description": tool.description, "parameters": parameters, "strict": strict}


def anthropic_tools(tools: Sequence[Definition]) -> list[Item]:
    """Write the tool definitions for Anthropic. Its strict mode has caps per request, so earlier tools go first."""
    definitions = []
    tools_left, optional_left, unions_left = _MAX_STRICT_TOOLS, MAX_OPTIONAL_PARAMETERS, MAX_UNION_PARAMETERS
    for tool in tools:
        definition: Item = {"name": tool.name, "description": tool.description}
        with suppress(NotStrict):
            schema = strict_schema(tool.parameters, "anthropic")
            optional, unions = grammar_cost(schema)
            if tools_left and optional <= optional_left and unions <= unions_left:
                tools_left -= 1
                optional_left -= optional
                unions_left -= unions
                definition.update(input_schema=schema, strict=True)
        if "strict" not in definition:
            definition["input_schema"] = loose_schema(tool.parameters)
        definitions.append(definition)
    return definitions


def loose_schema(schema: Item) -> Item:
    """Rewrite a schema so that its top level is a plain object. Providers require that even without `strict`."""
    root = deepcopy(as_object(schema))
    top = dict(root)
    if "$ref" in root or "allOf" in root:
        kept: Item = {key: root[key] for key in ("$schema", "$defs", "definitions") if key in root}
        top = {**_flatten_if_possible(root, root), **kept}
    moved = {key: top.pop(key) for key in _FORBIDDEN_AT_TOP_LEVEL if key in top}

    alternatives: dict[str, list[Any]] = {}
    for branch in (branch for key in ("anyOf", "oneOf", "allOf") for branch in as_objects(moved.get(key))):
        for name, child in as_object(_flatten_if_possible(branch, root).get("properties")).items():
            if child not in alternatives.setdefault(name, []):
                alternatives[name].append(child)
    lifted = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in alternatives.items()}
    top.update(type="object", properties={**lifted, **as_object(top.get("properties"))})
    return with_note(top, f"The arguments must also match {dumps(moved)}" if moved else "")


def _flatten_if_possible(schema: Item, root: Item) -> Item:
    try:
        return flatten(schema, root, "")[0]
    except NotStrict:
        return dict(schema)


def _add_missing_items(schema: Any) -> None:
    """Add an empty `items` to each array schema that has none. OpenAI requires it, and it changes no meaning."""
    if isinstance(schema, list):
        for each in schema:
            _add_missing_items(each)
    elif isinstance(schema, dict):
        kind = schema.get("type")
        if kind == "array" or (isinstance(kind, list) and "array" in kind):
            schema.setdefault("items", {})
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions"):
                _add_missing_items(list(as_object(value).values()))
            elif key not in _DATA_KEYWORDS:
                _add_missing_items(value)
