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
from callgate.patterns import is_portable
from callgate.schema_dialects import translate
from callgate.schema_rewrite import rewrite, subschemas

_MAX_STRICT_TOOLS = 20
_FORBIDDEN_AT_TOP_LEVEL = ("anyOf", "oneOf", "allOf", "not", "enum", "const")


def openai_function(tool: Definition) -> Item:
    """Write a tool's definition for Responses and Chat Completions."""
    try:
        parameters, strict = strict_schema(tool.parameters, "responses"), True
    except NotStrict:
        parameters, strict = rewrite(loose_schema(tool.parameters), _add_missing_items), False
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
    """Rewrite a schema as providers require even without `strict`: a plain object, with patterns that they compile."""
    root = translate(as_object(schema))
    root = rewrite(root, _drop_refused_patterns) if any(map(_has_refused_pattern, subschemas(root))) else deepcopy(root)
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


def _drop_refused_patterns(node: Item, root: Item) -> None:
    """Remove the patterns for which a provider would refuse the request, so that the schema allows no less."""
    if _may_lose_a_pattern(node.get("not")):
        del node["not"]
    if _may_lose_a_pattern(node.get("if")):
        for keyword in ("if", "then", "else"):
            node.pop(keyword, None)
    if "anyOf" not in node and _may_lose_a_pattern(node.get("oneOf")):
        node["anyOf"] = node.pop("oneOf")
    if isinstance(node.get("pattern"), str) and not is_portable(node["pattern"]):
        del node["pattern"]
    named = as_object(node.get("patternProperties"))
    if others := [named.pop(pattern) for pattern in list(named) if not is_portable(pattern)]:
        for keyword in node.keys() & {"additionalProperties", "unevaluatedProperties"}:
            node[keyword] = {"anyOf": [each for each in (*others, node[keyword]) if each is not False] or [False]}
        if not named:
            del node["patternProperties"]


def _has_refused_pattern(node: Item) -> bool:
    found = [node.get("pattern"), *as_object(node.get("patternProperties"))]
    return any(isinstance(pattern, str) and not is_portable(pattern) for pattern in found)


def _may_lose_a_pattern(schema: Any) -> bool:
    return any("$ref" in node or _has_refused_pattern(node) for node in subschemas(schema))


def _add_missing_items(node: Item, root: Item) -> None:
    """Add an empty `items` to an array schema that has none. OpenAI requires it, and it changes no meaning."""
    kind = node.get("type")
    if kind == "array" or (isinstance(kind, list) and "array" in kind):
        node.setdefault("items", {})
