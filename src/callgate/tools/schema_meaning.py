"""Reduce a JSON Schema to what it means, so that rewording or reordering it changes nothing."""

from typing import Any

from callgate import pointers
from callgate.jsontext import digest
from callgate.tools.schema_walk import Json

_WORDING = {"title", "description", "examples", "$comment"}
_DEFINITIONS = {"$defs", "definitions"}
_ONE_SCHEMA = {"items", "additionalProperties", "additionalItems", "unevaluatedProperties", "unevaluatedItems"}
_ONE_SCHEMA |= {"propertyNames", "contains", "contentSchema", "not", "if", "then", "else"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "dependentSchemas", *_DEFINITIONS}
_SCHEMA_SETS = {"allOf", "anyOf", "oneOf"}
_VALUE_SETS = {"required", "enum", "type"}


def meaning_of(root: Json) -> list[Any]:
    """Return the schema without its wording, and then each schema that it refers to, whatever that is named."""
    targets: dict[str, int] = {"#": 0}
    found: list[Any] = [root]

    def number(reference: str) -> int | str:
        if reference not in targets:
            if (target := pointers.resolve(reference, root)) is None:
                return reference
            targets[reference] = len(found)
            found.append(target)
        return targets[reference]

    def reduce(node: Any) -> Any:
        if isinstance(node, list):
            return [reduce(item) for item in node]
        if not isinstance(node, dict):
            return node
        kept = sorted(node.keys() - _WORDING - {"discriminator"} - (_DEFINITIONS if has_only_pointers else set()))
        return {key: reduce_keyword(key, node[key]) for key in kept if key != "required" or node[key]}

    def reduce_keyword(key: str, value: Any) -> Any:
        if key == "$ref" and isinstance(value, str):
            return number(value)
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            return {name: reduce(value[name]) for name in sorted(value)}
        if key in _SCHEMA_SETS | _VALUE_SETS and isinstance(value, list):
            return sorted(map(digest, reduce(value) if key in _SCHEMA_SETS else value))
        return reduce(value) if key in _ONE_SCHEMA or key == "prefixItems" else value

    has_only_pointers = not _uses_anchors(root)
    return [reduce(node) for node in found]  # `found` grows meanwhile.


def _uses_anchors(node: Any) -> bool:
    """Tell whether a definition may be reached in another way than by a JSON pointer from the root."""
    if isinstance(node, dict):
        return not node.keys().isdisjoint({"$anchor", "$dynamicAnchor", "$id"}) or any(
            map(_uses_anchors, node.values())
        )
    return isinstance(node, list) and any(map(_uses_anchors, node))
