"""Any annotation that Pydantic knows, as JSON Schema."""

import inspect
import typing
from typing import Any

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from callgate.errors import ConfigError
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
