"""Have Pydantic write the JSON Schema of a function's arguments, or of its result."""

import typing
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from pydantic import Secret, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from callgate.tools.fields import core_fields, shown_name
from callgate.tools.schema_walk import Json

_IS_MODEL = "callgate:model"
_LOCAL_TIME = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?$"


def arguments_schema(model: type) -> tuple[Json, set[str]]:
    """Return the schema of a model, and the names in its `$defs` that stand for a `BaseModel`."""
    schema = _json_schema(model, _ArgumentsGenerator, "validation")
    models = {name for name, node in schema.get("$defs", {}).items() if _IS_MODEL in node}
    _remove_marks(schema)
    return schema, models


def result_schema(annotation: Any) -> Json:
    """Return the schema of a return annotation. One that Pydantic can't describe allows any value."""
    try:
        return _json_schema(annotation, _ResultGenerator, "serialization")
    except Exception:  # The tool still works. Its results are only untrusted.
        return {}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        # A title only repeats the field's name, and costs tokens in every request.
        return False


class _ResultGenerator(_Generator):
    def decimal_schema(self, schema: Any) -> Json:
        # The format lets a `Decimal` result be told from free text.
        return {"type": "string", "format": "decimal", "pattern": r"^-?[0-9.]+(E[+-]?[0-9]+)?$"}


class _ArgumentsGenerator(_Generator):
    def datetime_schema(self, schema: Any) -> Json:
        if schema.get("tz_constraint") == "naive":  # The format "date-time" demands an offset.
            return {"type": "string", "pattern": _LOCAL_TIME, "examples": ["2030-01-31T09:00:00"]}
        return super().datetime_schema(schema)

    def model_schema(self, schema: Any) -> Json:
        hints = {name: field.rebuild_annotation() for name, field in schema["cls"].model_fields.items()}
        described = _annotate(super().model_schema(schema), schema, hints)
        return described | {_IS_MODEL: True} if "properties" in described else described

    def dataclass_schema(self, schema: Any) -> Json:
        return _annotate(super().dataclass_schema(schema), schema, _hints(schema["cls"]))

    def typed_dict_schema(self, schema: Any) -> Json:
        return _annotate(super().typed_dict_schema(schema), schema, _hints(schema.get("cls")))


def _json_schema(annotation: Any, generator: type[GenerateJsonSchema], mode: JsonSchemaMode) -> Json:
    schema = TypeAdapter(annotation).json_schema(schema_generator=generator, mode=mode)
    if "$ref" in schema:  # A recursive model's root is a reference, which providers refuse.
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    for node in [schema, *schema.get("$defs", {}).values()]:
        node.pop("title", None)
        if "properties" in node:
            # Pydantic would silently drop an unknown property, so the schema refuses it first.
            node.setdefault("additionalProperties", False)
    return schema


def _remove_marks(node: Any) -> None:
    if isinstance(node, dict):
        node.pop(_IS_MODEL, None)
    for inner in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _remove_marks(inner)


def _hints(owner: Any) -> Json:
    with suppress(NameError, TypeError):  # Pydantic may have found a postponed annotation in a frame that is gone.
        return typing.get_type_hints(owner, include_extras=True)
    return {}


def _annotate(described: Json, schema: Json, hints: Json) -> Json:
    """Add what Pydantic leaves out of an object's schema: a plain string in `Annotated`, and a `Secret[...]`."""
    for name, field in core_fields(schema).items() if "properties" in described else ():
        node = described["properties"].get(shown_name(name, field, schema.get("config", {})), {})
        for part in _parts(hints.get(name)):
            if typing.get_origin(part) is Annotated:
                texts = [getattr(each, "documentation", each) for each in part.__metadata__]  # `Doc` has the attribute.
                if text := " ".join(each for each in texts if isinstance(each, str)):
                    node.setdefault("description", text)
            elif isinstance(origin := typing.get_origin(part) or part, type) and issubclass(origin, Secret):
                node["writeOnly"] = True
    return described


def _parts(annotation: Any, aliases: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yield an annotation and those inside it, the outer ones first. `aliases` are the type aliases on the way."""
    yield annotation
    if type(annotation).__name__ == "TypeAliasType" and annotation not in aliases:
        yield from _parts(annotation.__value__, (*aliases, annotation))
    for inner in typing.get_args(annotation):
        yield from _parts(inner, aliases)
