"""Reduce a JSON Schema to what it means, so that rewording or reordering it, or renaming a model, changes nothing."""

from collections.abc import Callable
from typing import Any

from callgate import pointers
from callgate.jsontext import digest, dumps
from callgate.schema_rewrite import rewrite
from callgate.tools.schema_walk import Json, members

_WORDING = {"title", "description", "examples", "example", "externalDocs", "$comment", "discriminator"}
_DEFINITIONS = {"$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"}
_SCHEMAS |= {"additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", *_DEFINITIONS}
_SCHEMA_SETS = {"allOf", "anyOf", "oneOf"}
_VALUE_SETS = {"required", "enum", "type"}
_MAX_ROUNDS = 32


def meaning_of(root: Json) -> list[str]:
    """Return a digest of the schema and of each part that it refers to.

    A reference stands for the digest of its target. References may form a cycle, so the digests are computed in rounds,
    each from those of the round before, until a round tells no more parts apart.
    """
    ignored = _WORDING if _uses_anchors(root) else _WORDING | _DEFINITIONS | {"components"}
    parts: list[tuple[str, Any]] = [("#", root)]
    digests = {"#": ""}

    def follow(reference: str) -> str:
        if reference not in digests:
            if (target := pointers.resolve(reference, root)) is None:
                return reference
            parts.append((reference, target))
            digests[reference] = ""
        return digests[reference]

    for _ in range(_MAX_ROUNDS):
        new = {reference: digest(_reduce(part, ignored, follow)) for reference, part in parts}  # `parts` may grow.
        if len(set(new.values())) == len(set(digests.values())):
            break
        digests = new
    return [new["#"], *sorted(set(new.values()))]


def in_one_order(schema: Json) -> Json:
    """Return a schema, word for word, with its lists of names and of values sorted. Their order means nothing."""

    def sort(node: Json, root: Json) -> None:
        lists = [node.get(keyword) for keyword in _VALUE_SETS]
        for each in (*lists, *members(node, "dependentRequired").values(), *members(node, "dependencies").values()):
            if isinstance(each, list):
                each.sort(key=dumps)

    return rewrite(schema, sort)


def _reduce(node: Any, ignored: set[str], follow: Callable[[str], str]) -> Any:
    if isinstance(node, list):
        return [_reduce(item, ignored, follow) for item in node]
    if not isinstance(node, dict):
        return node
    reduced = {}
    for key, value in node.items():
        if key in ignored or (key == "required" and not value):
            continue
        if key == "$ref" and isinstance(value, str):
            value = follow(value)
        elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            value = {name: _unordered(_reduce(inner, ignored, follow)) for name, inner in value.items()}
        elif key == "dependentRequired" and isinstance(value, dict):
            value = {name: _unordered(names) for name, names in value.items()}
        elif key in _SCHEMAS or key in _SCHEMA_SETS:
            value = _reduce(value, ignored, follow)
        reduced[key] = _unordered(value) if key in _SCHEMA_SETS or key in _VALUE_SETS else value
    return reduced


def _unordered(value: Any) -> Any:
    return sorted(map(digest, value)) if isinstance(value, list) else value


def _uses_anchors(node: Any) -> bool:
    """Tell whether a definition may be reached in another way than by a JSON pointer from the root."""
    if isinstance(node, dict):
        has_anchor = not node.keys().isdisjoint({"$anchor", "$dynamicAnchor", "$dynamicRef", "$id"})
        return has_anchor or any(map(_uses_anchors, node.values()))
    return isinstance(node, list) and any(map(_uses_anchors, node))
