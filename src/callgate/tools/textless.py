"""Return annotations that admit no free text, so that a result can't carry an order."""

import typing
from typing import Any

from callgate.tools import basic, outline
from callgate.tools.outline import Json
from callgate.tools.schema import compile_schema

_TEXTLESS_FORMATS = {"date", "date-time", "time", "duration", "uuid"}


def validator_for(annotation: Any) -> Any:
    """A validator of results, or None where the annotation admits text."""
    if _is_plainly_text(annotation):
        return None
    if described := basic.describe(annotation):
        schema: Json | None = described.schema
    else:
        from callgate.tools import typed

        schema = typed.result_schema(annotation)
    if schema is None or any(_is_text(node) for node in outline.descendants(schema, schema)):
        return None
    return compile_schema(_loosen_formats(schema))


def _is_plainly_text(annotation: Any) -> bool:
    """The usual annotations, which aren't worth Pydantic's import."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is list and parts:
        return _is_plainly_text(parts[0])
    return (origin or annotation) in (Any, str, dict, list)


def _loosen_formats(schema: Json) -> Json:
    """Hold dates and the like to their characters alone: a datetime with no zone is no RFC 3339, and no text."""
    for node in outline.descendants(schema, schema):
        if node.get("format") in _TEXTLESS_FORMATS:
            del node["format"]
            node["pattern"] = "^[-+:.0-9a-fTZPYMWDHS]{1,40}$"
    return schema


def _is_text(node: Json) -> bool:
    if any(keyword in node for keyword in ("enum", "const", "$ref", "anyOf", "oneOf", "allOf")):
        return False
    match node.get("type"):
        case "string":
            return node.get("format") not in (*_TEXTLESS_FORMATS, "decimal")
        case "object":  # A map's keys are text.
            return node.get("additionalProperties") is not False
        case "array":
            return not isinstance(node.get("items"), dict) and "prefixItems" not in node
        case kind:
            return kind is None
