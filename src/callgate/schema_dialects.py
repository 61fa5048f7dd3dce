"""Translate the forms of OpenAPI 3.0 and of older drafts, which JSON Schema 2020-12 ignores or refuses."""

import re
from typing import Any

from callgate import pointers
from callgate.jsontext import dumps
from callgate.schema_rewrite import Json, rewrite

_NULLABLE = ("nullable", "x-nullable")
_UNIONS = ("allOf", "anyOf", "oneOf")
_COMBINATORS = {"$ref", *_UNIONS, "not", "if"}
_BESIDE_A_UNION = {"title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"}
_BESIDE_A_UNION |= {"$defs", "definitions", "$id", "$anchor"}
_OLDER_FORM = re.compile(r'nullable":|"(?:exclusiveM..imum|required)":(?:true|false)|"items":\[')


def translate(schema: Json, *, keep_draft: bool = False) -> Json:
    """Return a schema with its older forms translated, or the same object if it has none.

    With `keep_draft`, a schema that declares an older draft stays valid in that draft.
    """
    if not _OLDER_FORM.search(dumps(schema)):
        return schema
    draft = str(schema.get("$schema", "")) if keep_draft else ""

    def change(node: Json, root: Json) -> None:
        if node is root and not keep_draft:
            root.pop("$schema", None)
        _lift_required(node)
        if "draft-04" not in draft:
            _translate_bounds(node)
        if "draft-0" not in draft and "2019-09" not in draft:
            _translate_tuple(node)

    return rewrite(rewrite(rewrite(schema, change), _mark_nullable), _translate_nullable)


def is_nullable(node: Any, root: Json) -> bool:
    """Tell whether a schema says `nullable: true`, or is made of one that does."""
    todo, seen = [node], set[int]()
    while todo:
        if not isinstance(node := todo.pop(), dict) or id(node) in seen:
            continue
        seen.add(id(node))
        if (said := _says_nullable(node)) is None:
            todo.append(pointers.resolve(node.get("$ref"), root))
            todo += [each for key in _UNIONS if isinstance(node.get(key), list) for each in node[key]]
        elif said:
            return True
    return False


def _says_nullable(node: Json) -> bool | None:
    said = [node[key] in (True, "true") for key in _NULLABLE if isinstance(node.get(key), bool | str)]
    return any(said) if said else None


def _mark_nullable(node: Json, root: Json) -> None:
    """Mark a schema whose parts are nullable, where the whole would refuse null, as a `oneOf` of two such does."""
    if is_nullable(node, root):
        if node.get("default", "") is None:
            del node["default"]  # Filling it in would clear a field that the model left alone.
        if node.keys() & {"type", "enum", "allOf", "oneOf"}:
            node["nullable"] = True


def _translate_nullable(node: Json, root: Json) -> None:
    if (said := _says_nullable(node)) is None:
        return
    for key in _NULLABLE:
        node.pop(key, None)
    if not said or node is root:
        return
    if node.keys() & _COMBINATORS:
        inner = {key: node.pop(key) for key in list(node) if key not in _BESIDE_A_UNION}
        is_union = inner.keys() == {"anyOf"} and isinstance(inner["anyOf"], list)
        node["anyOf"] = [*(inner["anyOf"] if is_union else [inner]), {"type": "null"}]
        return
    if "const" in node and "enum" not in node:
        node["enum"] = [node.pop("const")]
    if isinstance(node.get("type"), str):
        node["type"] = [node["type"]]
    for keyword, null in (("type", "null"), ("enum", None)):
        if isinstance(node.get(keyword), list) and null not in node[keyword]:
            node[keyword].append(null)


def _lift_required(node: Json) -> None:
    """Move each `required: true` from a property into the list of its object."""
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties, listed = node.get("properties"), node.get("required", [])
    if isinstance(properties, dict) and isinstance(listed, list):
        names = [
            name for name, inner in properties.items() if isinstance(inner, dict) and inner.get("required") is True
        ]
        if names:
            node["required"] = [*listed, *(name for name in names if name not in listed)]


def _translate_bounds(node: Json) -> None:
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)


def _translate_tuple(node: Json) -> None:
    if isinstance(node.get("items"), list) and "prefixItems" not in node:
        if first_items := node.pop("items"):
            node["prefixItems"] = first_items
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
