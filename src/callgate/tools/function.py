"""Make a tool of a Python function. Pydantic turns its annotations into a schema, and JSON into its arguments."""

import copy
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, Unpack, overload

from pydantic import BaseModel, ConfigDict, PydanticUserError, ValidationError, create_model
from pydantic_core import SchemaError

from callgate.errors import ConfigError
from callgate.forks import cached_property
from callgate.jsontext import digest, dumps, loads
from callgate.tools import docstrings, fields, refusals, results, signatures, stored_defaults, type_schemas
from callgate.tools.arguments import printable
from callgate.tools.deferred import result_type
from callgate.tools.schema_walk import Json
from callgate.tools.tool import Arguments, Context, Options, Tool
from callgate.tools.values import Values, read_iterables, read_values, stable_values
from callgate.tools.values import to_json_value as to_json_value

P = ParamSpec("P")
R = TypeVar("R")


class FunctionTool(Tool, Generic[P, R]):
    """A tool that can still be called like the function that it was made from."""

    def __init__(self, function: Callable[P, R], name: str | None, scope: Json, options: Options) -> None:
        given: Any = function
        self.function: Callable[..., R] = given.__func__ if isinstance(given, classmethod | staticmethod) else given
        name = name or signatures.name_of(self.function)
        try:
            self._read_signature(given, scope)
        except (ConfigError, NameError, PydanticUserError, TypeError, ValueError) as error:
            raise ConfigError(f"Tool {name!r} can't be described: {str(error).splitlines()[0]}") from None
        except SchemaError as error:
            advice = ". Pydantic takes such a pattern as Field(pattern=re.compile(...))" * ("regex" in str(error))
            raise ConfigError(f"Tool {name!r} can't be described: {str(error).splitlines()[-1]}{advice}") from None
        model = self._arguments_model
        self._model_description = model.schema.pop("description", "")
        super().__init__(name, self._read_docstrings(), model.schema, self._invoke, **options)
        self.schema.secrets = self._names.extend(self.schema.secrets.with_python_names(model.python_names))
        self.is_async = signatures.is_async(self.function)
        self.has_decimals, self.has_factories = "decimal" in model.features, "default_factory" in model.features
        self.has_validators = model.has_hooks or self.has_factories
        inner = self.function.func if isinstance(self.function, functools.partial) else self.function
        functools.update_wrapper(self, inner, updated=())
        self.__wrapped__ = self.function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        """Bind a tool that was made from a method to its instance, or to its class."""
        receiver = owner if self._is_class_method else instance
        if receiver is None or not self.needs_instance:
            return self
        bound = copy.copy(self)
        bound.function = bound.__wrapped__ = functools.partial(self.function, receiver)
        bound.handler, bound.needs_instance = bound._invoke, False
        return bound

    @cached_property
    def parameters(self) -> Json:
        """Return the schema that the model sees. In it, null is no way to leave out a field of a Pydantic model."""
        return self._arguments_model.without_null_defaults(super().parameters)

    @cached_property
    def digest(self) -> str:
        """Hash the tool's definition as a ledger of format 1 has it. Later ones keep its `meaning`."""
        text = docstrings.description_in_format_1("\n\n".join(signatures.docstrings_of(self.function)))
        earlier = copy.copy(self)
        earlier.description = text or self._model_description
        return super(FunctionTool, earlier).digest

    def fingerprint(self, values: Json) -> str:
        """Hash a call's arguments without what factories made, since `uuid4` would hide that a call is a repeat."""
        plain = super().fingerprint(stable_values(values))
        if isinstance(values, Values) and (values.cleared or values.sent is not None):
            return digest([plain, sorted(map(dumps, values.cleared)), super().fingerprint(values.sent or {})])
        return plain

    def business_key(self, values: Json, tenant: str) -> str | None:
        return super().business_key(stable_values(values), tenant)

    def plain_key(self, values: Json, tenant: str) -> str | None:
        return super().plain_key(stable_values(values), tenant)

    def exclusive_key(self, values: Json, tenant: str) -> str | None:
        # A default counts where it is the very argument that `exclusive` names.
        return super().exclusive_key(values | stable_values(values), tenant)

    def with_stored_defaults(self, read: Arguments, stored: Json, *, is_changed: bool) -> Arguments:
        """Return a call's arguments with the defaults that factories made when it was stored.

        If the call has changed since, a default that is made from its other arguments is made anew.
        """
        if not (wanted := stored_defaults.differing(read.values, stored, with_derived=not is_changed)):
            return read
        return stored_defaults.restore(read, wanted, self._build, self._arguments_model.read)

    def trusts(self, result: str | None) -> bool:
        if self.trusted is not None or self._text_free_validator is None:
            return bool(self.trusted)
        # Python doesn't enforce a return annotation, so the result is checked against it.
        return result is None or bool(self._text_free_validator.is_valid(loads(result)))

    def result_schema(self) -> Json:
        return type_schemas.result_schema(self.return_type)

    @cached_property
    def _text_free_validator(self) -> Any:
        """Build the validator at the first result, so that tools that are never called don't slow the start."""
        return results.text_free_validator(self.result_schema())

    def _read_signature(self, given: Any, scope: Json) -> None:
        """Sort the parameters into `self` or `cls`, those that get the context, and those that the model fills."""
        if signatures.is_generator(self.function):
            raise ConfigError("it is a generator. Return a list instead.")
        parameters = signatures.parameters_of(self.function)
        first = parameters[0] if parameters and not isinstance(given, staticmethod) else None
        self._is_class_method = isinstance(given, classmethod) or bool(first and _takes_class(first))
        self.needs_instance = self._is_class_method or bool(first and first.name == "self")
        self._parameters = parameters[1:] if self.needs_instance else parameters
        hints = signatures.hints_of(self.function, ["return", *(p.name for p in self._parameters)], scope)
        for parameter in self._parameters:
            if parameter.kind in signatures.VARIADIC:
                raise ConfigError(f"{parameter} has no schema. Name each parameter, or use Tool.from_schema.")
            if parameter.name not in hints:
                raise ConfigError(f"parameter {parameter.name!r} has no annotation. Give it a type.")
        self._context_names = [p.name for p in self._parameters if _is_context(hints[p.name])]
        exposed = [p for p in self._parameters if p.name not in self._context_names]
        self._arguments_model = _ArgumentsModel(exposed, hints)
        self.arguments_type, self.return_type = self._arguments_model.model, result_type(hints.get("return", Any))

    def _read_docstrings(self) -> str:
        """Put the parameters' descriptions into their schema, and return the tool's own."""
        model, parts = self._arguments_model, []
        properties = model.schema["properties"]
        known = {*properties, *model.shown_names, *(p.name for p in self._parameters)}
        for text in reversed(signatures.docstrings_of(self.function)):
            description, described = docstrings.read_docstring(text, known)
            parts.append(description)
            for name, words in described.items():
                if words:
                    properties.get(model.shown_names.get(name, name), {}).setdefault("description", words)
        return "\n\n".join(filter(None, reversed(parts))) or self._model_description

    def _convert(self, values: Json) -> Arguments:
        if self.schema.has_untagged_recursion:
            self.schema.refuse_if_too_costly(
                values, "{} is too deeply nested for a type with alternatives", beyond_one_pass=True
            )
        payload = self._build(values)
        read = self._arguments_model.read(payload, values)
        if absent := [name for name in self.key if name not in stable_values(read)]:
            raise refusals.refuse(f"{name}: is required" for name in absent)
        return Arguments(read, payload, values)

    def _build(self, values: Json) -> BaseModel:
        try:
            payload = self.arguments_type.model_validate_json(dumps(values))
            return read_iterables(payload) if "generator" in self._arguments_model.features else payload
        except ValidationError as error:
            raise refusals.refuse(self._describe_faults(error, values)) from None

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
        if not callable(function) and not isinstance(function, classmethod):
            raise ConfigError(
                f"@tool takes a function or a method, not a {type(function).__name__}. "
                'It takes its options by keyword, as in @tool(effect="read").'
            )
        return FunctionTool(function, name, scope, options)

    return decorate if function is None else decorate(function)


def _takes_class(first: inspect.Parameter) -> bool:
    """Tell whether a first parameter is that of a class method, where `@classmethod` may be yet to come."""
    return first.name == "cls" and (first.annotation is first.empty or "type[" in str(first.annotation).lower())


def _is_context(annotation: Any) -> bool:
    bare = annotation.__origin__ if typing.get_origin(annotation) is Annotated else annotation
    return bare in (Context, Context | None)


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
            annotated: Json = {
                field: (hints[p.name], ... if p.default is p.empty else p.default)
                for field, p in zip(self._names, parameters, strict=True)
            }
            # Nested dataclasses and typed dicts inherit this config, and their fields keep their own names.
            config = ConfigDict(alias_generator=lambda field: self._names.get(field, field))
            self.model = create_model("Arguments", __config__=config, **annotated)
        self.schema, self._model_names = type_schemas.arguments_schema(self.model)
        self.features = fields.features(self.model)
        self.has_hooks = not self.features.isdisjoint(fields.HOOKS)
        self._place = fields.Place.of(self.model)
        self.python_names = {(each.shown, self._names.get(each.name, each.name)) for each in self._place.all_fields()}
        """Each field's name in the schema and in Python, at any depth."""
        top = self._place.fields_of(self.model) or {}
        self.shown_names = {self._names.get(name, name): field.shown for name, field in top.items()}

    def read(self, payload: BaseModel, sent: Json) -> Json:
        """Return the JSON form of all that the function gets from a validated model."""
        is_users = self._sole_parameter is not None
        return read_values(payload, self._place, sent, is_users_model=is_users, has_hooks=self.has_hooks)

    def as_keywords(self, payload: BaseModel) -> Json:
        """Return the function's keyword arguments for a validated model."""
        if self._sole_parameter:
            return {self._sole_parameter: payload}
        return {name: getattr(payload, field) for field, name in self._names.items()}

    def without_null_defaults(self, source: Json) -> Json:
        """Copy the tool's schema without `"default": null` in the models that the function gets.

        Such a model knows which fields were left out, and a default would say that null does the same.
        """
        if not (self._sole_parameter or self._model_names):
            return source
        shown = copy.deepcopy(source)
        models = [node for name, node in shown.get("$defs", {}).items() if name in self._model_names]
        for model in [*models, shown] if self._sole_parameter else models:
            for node in model["properties"].values():
                if isinstance(node, dict) and node.get("default", ...) is None:
                    del node["default"]
        return shown


def _is_object_model(annotation: Any) -> bool:
    is_class = inspect.isclass(annotation) and typing.get_origin(annotation) is None
    return is_class and issubclass(annotation, BaseModel) and not annotation.__pydantic_root_model__
