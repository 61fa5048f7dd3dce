"""Make a tool of a Python function. Pydantic turns its annotations into a schema, and JSON into its arguments."""

import copy
import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

import docstring_parser
from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from pydantic_core import to_jsonable_python

from callgate.errors import ConfigError
from callgate.forks import cached_property
from callgate.jsontext import dumps, loads
from callgate.tools import refusals, results
from callgate.tools.arguments import int_if_whole, printable
from callgate.tools.schema_walk import Json
from callgate.tools.tool import Arguments, Context, Options, Tool

P = ParamSpec("P")
R = TypeVar("R")

_SECTIONS_FOR_THE_MODEL = ("examples", "example", "notes", "note", "warnings", "warning", "returns")


class FunctionTool(Tool, Generic[P, R]):
    """A tool that can still be called like the function that it was made from."""

    def __init__(self, function: Callable[P, R], name: str | None, scope: Json, options: Options) -> None:
        inner = function.func if isinstance(function, functools.partial) else function
        name = name or getattr(inner, "__name__", type(inner).__name__)
        self.function: Callable[..., R] = function
        try:
            hints = _type_hints(inner, scope)
            self._read_signature(hints)
            description, parameter_descriptions = _read_docstring(inspect.getdoc(inner))
        except (ConfigError, NameError, PydanticUserError, TypeError) as error:
            raise ConfigError(f"Tool {name!r} can't be described: {str(error).splitlines()[0]}") from None
        parameters = self._arguments_model.schema
        model_description = parameters.pop("description", "")
        for parameter, schema in parameters["properties"].items():
            if parameter_descriptions.get(parameter):
                schema.setdefault("description", parameter_descriptions[parameter])
        super().__init__(name, description or model_description, parameters, self._invoke, **options)
        named = {*self.key, *self.exclusive, *self.from_deps}
        if renamed := min(self._arguments_model.names_unlike_values() & named, default=None):
            raise ConfigError(
                f"Tool {name!r}: {renamed!r} is in `key`, `exclusive` or `bind`, so make its validation_alias an alias."
            )
        self.is_async = inspect.iscoroutinefunction(function)
        self.has_validators = _calls_python(self._arguments_model.core_schema)
        self.return_type = hints.get("return", Any)
        functools.update_wrapper(self, inner, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        """Bind a tool that was made from a method to its instance."""
        if instance is None or not self.needs_instance:
            return self
        bound = copy.copy(self)
        bound.function = functools.partial(self.function, instance)
        bound.handler, bound.needs_instance = bound._invoke, False
        return bound

    def trusts(self, result: str | None) -> bool:
        if self.trusted is not None or self._text_free_validator is None:
            return bool(self.trusted)
        # Python doesn't enforce a return annotation, so the result is checked against it.
        return result is None or bool(self._text_free_validator.is_valid(loads(result)))

    def result_schema(self) -> Json:
        return _result_schema(self.return_type)

    @cached_property
    def _text_free_validator(self) -> Any:
        """Build the validator at the first result, so that tools that are never called don't slow the start."""
        return results.text_free_validator(self.result_schema())

    def _read_signature(self, hints: Json) -> None:
        """Sort the function's parameters into `self`, those that get the context, and those that the model fills."""
        preset = self.function.keywords if isinstance(self.function, functools.partial) else {}
        parameters = [p for p in inspect.signature(self.function).parameters.values() if p.name not in preset]
        self.needs_instance = bool(parameters) and parameters[0].name == "self"
        self._parameters = parameters[1:] if self.needs_instance else parameters
        for parameter in self._parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise ConfigError(f"{parameter} has no schema. Name each parameter, or use Tool.from_schema.")
            if parameter.name not in hints:
                raise ConfigError(f"parameter {parameter.name!r} has no annotation. Give it a type.")
        self._context_names = [p.name for p in self._parameters if hints[p.name] in (Context, Context | None)]
        exposed = [p for p in self._parameters if p.name not in self._context_names]
        self._arguments_model = _ArgumentsModel(exposed, hints)
        self.arguments_type = self._arguments_model.model

    def _convert(self, values: Json) -> Arguments:
        if self.schema.has_untagged_recursion:
            self.schema.refuse_if_too_costly(
                values, "{} is too deeply nested for a type with alternatives", beyond_one_pass=True
            )
        try:
            payload = self._arguments_model.validate(values)
        except ValidationError as error:
            raise refusals.refuse(self._describe_faults(error, values)) from None
        return Arguments(to_json_value(payload), payload, values)

    def _describe_faults(self, error: ValidationError, values: Json) -> Iterator[str]:
        secrets = self.schema.secrets
        for detail in error.errors(include_url=False, include_context=False):
            rule = printable(secrets.scrub(detail["msg"].removeprefix("Value error, "), values), 240)
            yield refusals.describe_fault(detail["loc"], rule, to_json_value(detail["input"]), secrets)

    def _invoke(self, payload: BaseModel, ctx: Context) -> Any:
        named = dict.fromkeys(self._context_names, ctx) | self._arguments_model.as_keywords(payload)
        positional = [named.pop(p.name) for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
        return self.function(*positional, **named)


@overload
def tool(function: Callable[P, R], /, *, name: str | None = None, **options: Unpack[Options]) -> FunctionTool[P, R]: ...
@overload
def tool(*, name: str | None = None, **options: Unpack[Options]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Any = None, /, *, name: str | None = None, **options: Unpack[Options]) -> Any:
    """Make a tool of a function. The schema comes from its annotations, and the descriptions from its docstring.

    A tool is a write unless it says `effect="read"`.
    """
    # Postponed annotations may name a class that is local to the caller.
    scope = dict(sys._getframe(1).f_locals)

    def decorate(function: Callable[P, R]) -> FunctionTool[P, R]:
        if not callable(function):
            raise ConfigError('@tool takes its options by keyword, as in @tool(effect="read").')
        return FunctionTool(function, name, scope, options)

    return decorate if function is None else decorate(function)


def _type_hints(function: Callable[..., Any], scope: Json) -> Json:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError("it is a generator. Return a list instead.")
    annotated = function if inspect.isroutine(function) else type(function).__call__
    return typing.get_type_hints(annotated, localns=scope, include_extras=True)


def _read_docstring(text: str | None) -> tuple[str, dict[str, str | None]]:
    """Return the tool's description and each parameter's description."""
    # A single line is all description, even if it looks like a section.
    if not text or "\n" not in text:
        return text or "", {}
    parsed = docstring_parser.parse(text)
    sections = [
        f"{section.args[0].capitalize()}: {section.description}"
        for section in parsed.meta
        if section.args[0] in _SECTIONS_FOR_THE_MODEL
    ]
    description = "\n\n".join([(parsed.description or "").strip(), *sections]).strip()
    return description, {p.arg_name: p.description for p in parsed.params}


class _ArgumentsModel:
    """A function's parameters as one Pydantic model. If the only parameter is itself a model, that one is used."""

    def __init__(self, parameters: list[inspect.Parameter], hints: Json) -> None:
        self._sole_parameter: str | None = None
        # The fields are numbered and aliased, because Pydantic forbids names such as `schema`, `copy` and `_id`.
        self._names = {f"#{index}": parameter.name for index, parameter in enumerate(parameters)}
        if len(parameters) == 1 and _is_object_model(hints[parameters[0].name]):
            self._sole_parameter = parameters[0].name
            self.model: type[BaseModel] = hints[self._sole_parameter]
        else:
            fields: Json = {
                field: (hints[p.name], ... if p.default is p.empty else p.default)
                for field, p in zip(self._names, parameters, strict=True)
            }
            # Nested dataclasses and typed dicts inherit this config, and their fields keep their own names.
            config = ConfigDict(alias_generator=lambda field: self._names.get(field, field))
            self.model = create_model("Arguments", __config__=config, **fields)
        self.schema, self.core_schema = _json_schema(self.model, "validation"), self.model.__pydantic_core_schema__

    def validate(self, values: Json) -> BaseModel:
        """Build the model from JSON values, or raise Pydantic's `ValidationError`."""
        return self.model.model_validate_json(dumps(values))

    def names_unlike_values(self) -> set[str]:
        """Return the schema's properties that the validated values have under another name."""
        stored = {field.alias or name for name, field in self.model.model_fields.items()}
        return set(self.schema["properties"]) - stored

    def as_keywords(self, payload: BaseModel) -> Json:
        """Return the function's keyword arguments for a validated model."""
        if self._sole_parameter:
            return {self._sole_parameter: payload}
        return {name: getattr(payload, field) for field, name in self._names.items()}


def _calls_python(node: Any) -> bool:
    """Tell whether validating against one of Pydantic's core schemas calls a validator, a factory or a hook."""
    if not isinstance(node, dict):
        return isinstance(node, list | tuple) and any(map(_calls_python, node))
    if node.get("function") or node.get("default_factory") or node.get("post_init") or node.get("custom_init"):
        return True
    return any(_calls_python(inner) for key, inner in node.items() if key != "serialization")


def _is_object_model(annotation: Any) -> bool:
    is_class = inspect.isclass(annotation) and typing.get_origin(annotation) is None
    return is_class and issubclass(annotation, BaseModel) and not annotation.__pydantic_root_model__


class _SchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        # A title only repeats the field's name, and costs tokens in every request.
        return False

    def decimal_schema(self, schema: Any) -> Json:
        # The format lets a `Decimal` result be told from free text.
        if self.mode == "serialization":
            return {"type": "string", "format": "decimal", "pattern": r"^-?[0-9.]+(E[+-]?[0-9]+)?$"}
        return super().decimal_schema(schema)


def _json_schema(annotation: Any, mode: JsonSchemaMode) -> Json:
    schema = TypeAdapter(annotation).json_schema(schema_generator=_SchemaGenerator, mode=mode)
    if "$ref" in schema:  # A recursive model's root is a reference, which providers refuse.
        schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
    for node in [schema, *schema.get("$defs", {}).values()]:
        node.pop("title", None)
        if "properties" in node:
            # Pydantic would silently drop an unknown property, so the schema refuses it first.
            node.setdefault("additionalProperties", False)
    return schema


def _result_schema(annotation: Any) -> Json:
    """Return the schema of a return annotation. One that Pydantic can't describe allows any value."""
    try:
        return _json_schema(annotation, "serialization")
    except Exception:  # The tool still works. Its results are only untrusted.
        return {}


def to_json_value(value: Any) -> Any:
    """Convert validated arguments back to JSON values, so that policy sees what the function will get.

    Custom serialisers don't run, because one could hide a field from policy.
    """
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return int_if_whole(value)
    if isinstance(value, Decimal):
        return _decimal_to_json(value)
    if isinstance(value, BaseModel):
        return _model_to_json(value)
    if dataclasses.is_dataclass(value):
        return {field.name: to_json_value(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(to_json_value(key)): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(to_json_value, value), key=dumps)
    if hasattr(value, "get_secret_value"):
        return to_json_value(value.get_secret_value())
    return to_jsonable_python(value, fallback=lambda other: type(other).__name__)


def _decimal_to_json(number: Decimal) -> int | float | str:
    """Return a decimal as a number if a float holds it exactly, and else as its digits."""
    if Decimal(repr(float(number))) == number:
        return int_if_whole(float(number))
    digits = str(number)
    return digits.rstrip("0").rstrip(".") if "." in digits and "E" not in digits else digits


def _model_to_json(model: BaseModel) -> Any:
    if model.__pydantic_root_model__:
        return to_json_value(vars(model)["root"])
    values = to_json_value(model.model_extra or {})
    for name, field in type(model).model_fields.items():
        # A default such as `uuid4` or `now` differs each time, and would hide that a call is a repeat.
        if name in model.model_fields_set or _has_constant_default(field):
            values[field.alias or name] = to_json_value(getattr(model, name))
    return values


def _has_constant_default(field: FieldInfo) -> bool:
    return field.default_factory is None or isinstance(field.default_factory, type)
