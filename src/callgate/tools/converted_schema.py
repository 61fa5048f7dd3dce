"""Describe a function's arguments as they are after Pydantic has converted them, which is how policy sees them."""

from typing import Any
from weakref import WeakKeyDictionary

from pydantic.json_schema import GenerateJsonSchema

from callgate.jsontext import dumps
from callgate.tools.fields import core_fields, shown_name
from callgate.tools.function import FunctionTool
from callgate.tools.schema_walk import Json
from callgate.tools.tool import Tool

_KNOWN: WeakKeyDictionary[Tool, Json] = WeakKeyDictionary()


class _Generator(GenerateJsonSchema):
    """Allows any value where the application's own validator has the last word on a field."""

    def function_after_schema(self, schema: Any) -> Json:
        inner = schema["schema"]
        while inner["type"].startswith("function-") and "schema" in inner:
            inner = inner["schema"]
        # A validator of a whole model nearly always only compares its fields.
        return self.generate_inner(schema["schema"]) if inner["type"] == "model" else {}

    def function_wrap_schema(self, schema: Any) -> Json:
        return self.function_after_schema(schema)

    def function_before_schema(self, schema: Any) -> Json:
        return self.generate_inner(schema["schema"])

    def function_plain_schema(self, schema: Any) -> Json:
        return {}

    def json_schema(self, schema: Any) -> Json:
        return self.generate_inner(schema["schema"]) if "schema" in schema else {}

    def model_schema(self, schema: Any) -> Json:
        described = super().model_schema(schema)
        if "properties" not in described:
            return described
        # Policy also sees a field that the schema skips.
        names = [shown_name(name, field, schema.get("config", {})) for name, field in core_fields(schema).items()]
        properties = {name: {} for name in names} | described["properties"]
        return {"additionalProperties": False, **described, "properties": properties}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Json:
        return {}


def converted_schema(tool: Tool) -> Json:
    """Return the JSON Schema of the values that a tool's validated arguments can hold."""
    if not isinstance(tool, FunctionTool):
        return tool.schema.source
    if tool not in _KNOWN:
        # Making a schema takes a while, and most tools' arguments stay as they came.
        text = dumps(tool.schema.source)
        may_differ = tool.has_validators or '"contentSchema"' in text or text.count('"properties"') > 1
        model = tool.arguments_type
        _KNOWN[tool] = model.model_json_schema(schema_generator=_Generator) if may_differ else tool.schema.source
    return _KNOWN[tool]
