"""Python annotations as JSON Schema, and validated Python values as plain JSON again."""

import dataclasses
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import to_jsonable_python

from callgate.jsontext import dumps
from callgate.tools import outline
from callgate.tools.arguments import whole
from callgate.tools.outline import Json

_TEXTLESS_FORMATS = {"date", "date-time", "time", "duration", "uuid"}


class _Untitled(GenerateJsonSchema):
    """A title made from a field's name says nothing, and costs tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: Any) -> Json:
        if self.mode == "serialization":
            return {"type": "string", "format": "decimal", "pattern": r"^-?[0-9.]+(E[+-]?[0-9]+)?$"}
        return super().decimal_schema(schema)


def schema_of(annotation: Any, mode: JsonSchemaMode = "validation") -> Json:
    schema = TypeAdapter(annotation).json_schema(schema_generator=_Untitled, mode=mode)
    if "$ref" in schema:  # A recursive model: providers want the root spelt out.
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    for node in [schema, *schema.get("$defs", {}).values()]:
        node.pop("title", None)
        if "properties" in node:
            # Pydantic would drop an unknown property; we refuse it.
            node.setdefault("additionalProperties", False)
    return schema


def loosen_formats(schema: Json) -> Json:
    """Hold dates and the like to their characters alone: a datetime with no zone is no RFC 3339, and no text."""
    for node in outline.descendants(schema, schema):
        if node.get("format") in _TEXTLESS_FORMATS:
            del node["format"]
            node["pattern"] = "^[-+:.0-9a-fTZPYMWDHS]{1,40}$"
    return schema


def admits_text(schema: Json) -> bool:
    return any(_is_text(node) for node in outline.descendants(schema, schema))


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


def plain(value: Any) -> Any:
    """What the function will get, as JSON. No custom serialiser runs, so none hides a field from policy."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return whole(value)
    if isinstance(value, Decimal):
        return whole(float(value)) if Decimal(repr(float(value))) == value else _digits(value)
    if isinstance(value, BaseModel):
        if value.__pydantic_root_model__:
            return plain(vars(value)["root"])
        given, extra = value.model_fields_set, value.model_extra
        named = {
            key: plain(getattr(value, name)) for name, key, fixed in _fields(type(value)) if fixed or name in given
        }
        return plain(extra) | named if extra else named
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=dumps)
    if hasattr(value, "get_secret_value"):
        return plain(value.get_secret_value())
    return to_jsonable_python(value, fallback=lambda other: type(other).__name__)


def _digits(number: Decimal) -> str:
    digits = str(number)
    return digits.rstrip("0").rstrip(".") if "." in digits and "E" not in digits else digits


@lru_cache(maxsize=4096)
def _fields(model: Any) -> list[tuple[str, str, bool]]:
    return [(name, field.alias or name, _has_fixed_default(field)) for name, field in model.model_fields.items()]


def _has_fixed_default(field: FieldInfo) -> bool:
    """A default such as `uuid4` or `now` differs each time, and would hide that a call is a repeat."""
    return field.default_factory is None or isinstance(field.default_factory, type)
