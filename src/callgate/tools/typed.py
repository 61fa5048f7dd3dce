"""Any annotation that Pydantic knows as JSON Schema, and validated Python values as plain JSON again."""

import dataclasses
import inspect
import typing
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import to_jsonable_python

from callgate.errors import ConfigError
from callgate.jsontext import dumps
from callgate.tools.arguments import whole
from callgate.tools.basic import Fields
from callgate.tools.outline import Json


class TypedParameters:
    """A function's parameters as one model. A lone parameter that is a model stands for them all."""

    def __init__(self, fields: Fields) -> None:
        annotations = [annotation for annotation, _ in fields.values()]
        own = _model_in(annotations[0]) if len(fields) == 1 else None
        self._flattened = next(iter(fields)) if own else None
        # Numbered fields, since a parameter may be called `schema`, `copy` or `_id`.
        self._names = {f"p{index}": name for index, name in enumerate(fields)}
        numbered: Json = {field: fields[name] for field, name in self._names.items()}
        config = ConfigDict(alias_generator=self._names.__getitem__)
        try:
            self._model: type[BaseModel] = own or create_model("Arguments", __config__=config, **numbered)
            self.schema = _schema_of(self._model, "validation")
        except PydanticUserError as error:
            raise ConfigError(str(error)) from None

    def validate(self, text: str) -> BaseModel:
        return self._model.model_validate_json(text)

    def as_json(self, payload: BaseModel) -> Any:
        return plain(payload)

    def by_name(self, payload: BaseModel) -> Json:
        if self._flattened:
            return {self._flattened: payload}
        return {name: getattr(payload, field) for field, name in self._names.items()}


def result_schema(annotation: Any) -> Json | None:
    try:
        return _schema_of(annotation, "serialization")
    except PydanticUserError:
        return None


def _model_in(annotation: Any) -> type[BaseModel] | None:
    is_class = inspect.isclass(annotation) and typing.get_origin(annotation) is None
    is_model = is_class and issubclass(annotation, BaseModel) and not annotation.__pydantic_root_model__
    return annotation if is_model else None


class _Untitled(GenerateJsonSchema):
    """A title made from a field's name says nothing, and costs tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: Any) -> Json:
        if self.mode == "serialization":
            return {"type": "string", "format": "decimal", "pattern": r"^-?[0-9.]+(E[+-]?[0-9]+)?$"}
        return super().decimal_schema(schema)


def _schema_of(annotation: Any, mode: JsonSchemaMode) -> Json:
    schema = TypeAdapter(annotation).json_schema(schema_generator=_Untitled, mode=mode)
    if "$ref" in schema:  # A recursive model: providers want the root spelt out.
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    for node in [schema, *schema.get("$defs", {}).values()]:
        node.pop("title", None)
        if "properties" in node:
            # Pydantic would drop an unknown property; we refuse it.
            node.setdefault("additionalProperties", False)
    return schema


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
