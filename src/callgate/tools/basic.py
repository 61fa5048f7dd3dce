"""Parameters of JSON's own types. They need Pydantic's engine alone, not its far slower import and model building."""

import math
import typing
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple

from pydantic_core import CoreSchema, SchemaValidator, core_schema

from callgate.tools.outline import Json

Fields = Mapping[str, tuple[Any, Any]]
"""Each parameter's annotation and default, which is `...` where it has none."""

_SCALARS: list[tuple[type, str, CoreSchema]] = [
    (str, "string", core_schema.str_schema()),
    (int, "integer", core_schema.int_schema()),
    (float, "number", core_schema.float_schema()),
    (bool, "boolean", core_schema.bool_schema()),
    (NoneType, "null", core_schema.none_schema()),
]


class Described(NamedTuple):
    schema: Json
    core: CoreSchema


def describe(annotation: Any) -> Described | None:
    """As Pydantic would; None for any but a scalar, a choice of strings, and lists and optionals of those."""
    for kind, name, core in _SCALARS:
        if annotation is kind:
            return Described({"type": name}, core)
    origin, parts = typing.get_origin(annotation), list(typing.get_args(annotation))
    if origin is Literal and {type(part) for part in parts} == {str}:
        choice = {"enum": parts} if len(parts) > 1 else {"const": parts[0]}
        return Described({**choice, "type": "string"}, core_schema.literal_schema(parts))
    if origin is list and len(parts) == 1 and (item := describe(parts[0])):
        return Described({"items": item.schema, "type": "array"}, core_schema.list_schema(item.core))
    if origin in (typing.Union, UnionType) and len(parts) == 2 and NoneType in parts:
        if inner := describe(parts[parts[0] is NoneType]):
            return Described({"anyOf": [inner.schema, {"type": "null"}]}, core_schema.nullable_schema(inner.core))
    return None


class BasicParameters(NamedTuple):
    schema: Json
    validator: SchemaValidator

    @classmethod
    def of(cls, fields: Fields) -> "BasicParameters | None":
        properties, checks = {}, {}
        for name, (annotation, default) in fields.items():
            if not (described := describe(annotation)):
                return None
            schema, core = described
            if default is not ...:
                if not _is_scalar(default):
                    return None
                schema = schema | {"default": default}
                core = core_schema.with_default_schema(core, default=default)
            properties[name], checks[name] = schema, core_schema.typed_dict_field(core, required=default is ...)
        required = [name for name, (_, default) in fields.items() if default is ...]
        root = {"properties": properties, **({"required": required} if required else {})}
        validator = SchemaValidator(core_schema.typed_dict_schema(checks))
        return cls(root | {"type": "object", "additionalProperties": False}, validator)

    def validate(self, text: str) -> Any:
        return self.validator.validate_json(text)

    def by_name(self, payload: Json) -> Json:
        return payload


def _is_scalar(value: Any) -> bool:
    return type(value) in (str, int, bool, NoneType) or (type(value) is float and math.isfinite(value))
