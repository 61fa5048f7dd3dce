"""`@tool`: a Python function as a tool."""

import copy
import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, Unpack, overload

from pydantic_core import ValidationError

from callgate.errors import ConfigError
from callgate.jsontext import dumps, loads
from callgate.tools import refusals, textless
from callgate.tools.arguments import printable
from callgate.tools.basic import BasicParameters, Fields
from callgate.tools.outline import Json
from callgate.tools.plain import plain
from callgate.tools.tool import Arguments, Context, Options, Tool

P = ParamSpec("P")
R = TypeVar("R")


class _Exposed(Protocol):
    """The parameters that the model fills."""

    @property
    def schema(self) -> Json: ...

    def validate(self, text: str) -> Any:
        """The handler's payload. Raises Pydantic's `ValidationError`."""

    def by_name(self, payload: Any) -> Json: ...


class FunctionTool(Tool, Generic[P, R]):
    """A tool that can still be called as the function that it was made from."""

    def __init__(self, function: Callable[P, R], name: str | None, scope: Json, options: Options) -> None:
        inner = function.func if isinstance(function, functools.partial) else function
        name = name or getattr(inner, "__name__", type(inner).__name__)
        self.function: Callable[..., R] = function
        try:
            hints = self._read_signature(inner, scope)
            description, described = _read_docstring(inspect.getdoc(inner))
        except (ConfigError, NameError, TypeError) as error:
            raise ConfigError(f"Tool {name!r} can't be described: {str(error).splitlines()[0]}") from None
        parameters = self._exposed.schema
        model_description = parameters.pop("description", "")
        for parameter, schema in parameters["properties"].items():
            if described.get(parameter):
                schema.setdefault("description", described[parameter])
        super().__init__(name, description or model_description, parameters, self._invoke, **options)
        self.is_async = inspect.iscoroutinefunction(function)
        self._textless = textless.validator_for(hints.get("return", Any))
        functools.update_wrapper(self, inner, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        if instance is None or not self.needs_instance:
            return self
        bound = copy.copy(self)
        bound.function = functools.partial(self.function, instance)
        bound.handler, bound.needs_instance = bound._invoke, False
        return bound

    def trusts(self, result: str | None) -> bool:
        if self.trusted is not None or self._textless is None:
            return bool(self.trusted)
        # An annotation is a claim, so hold the result to it.
        return result is None or bool(self._textless.is_valid(loads(result)))

    def _read_signature(self, inner: Callable[..., Any], scope: Json) -> Json:
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise ConfigError("it is a generator. Return a list instead.")
        annotated = inner if inspect.isroutine(inner) else type(inner).__call__
        hints = typing.get_type_hints(annotated, localns=scope, include_extras=True)
        fixed = self.function.keywords if isinstance(self.function, functools.partial) else {}
        found = [p for p in inspect.signature(self.function).parameters.values() if p.name not in fixed]
        self.needs_instance = bool(found) and found[0].name == "self"
        self._parameters = found[self.needs_instance :]
        for parameter in self._parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise ConfigError(f"{parameter} has no schema. Name each parameter, or use Tool.from_schema.")
            if parameter.name not in hints:
                raise ConfigError(f"parameter {parameter.name!r} has no annotation. Give it a type.")
        self._contexts = [p.name for p in self._parameters if hints[p.name] in (Context, Context | None)]
        exposed = [p for p in self._parameters if p.name not in self._contexts]
        self._exposed = _expose({p.name: (hints[p.name], ... if p.default is p.empty else p.default) for p in exposed})
        return hints

    def _convert(self, values: Json) -> Arguments:
        if self.schema.has_untagged_recursion:
            self.schema.refuse_excess(
                values, "{} is too deeply nested for a type with alternatives", beyond_one_pass=True
            )
        try:
            payload = self._exposed.validate(dumps(values))
        except ValidationError as error:
            raise refusals.refuse(self._faults(error, values)) from None
        return Arguments(plain(payload), payload)

    def _faults(self, error: ValidationError, values: Json) -> Iterator[str]:
        secrets = self.schema.secrets
        for detail in error.errors(include_url=False, include_context=False):
            rule = printable(secrets.scrub(detail["msg"].removeprefix("Value error, "), values), 240)
            yield refusals.fault(detail["loc"], rule, plain(detail["input"]), secrets)

    def _invoke(self, payload: Any, ctx: Context) -> Any:
        named = dict.fromkeys(self._contexts, ctx) | self._exposed.by_name(payload)
        positional = [named.pop(p.name) for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
        return self.function(*positional, **named)


@overload
def tool(function: Callable[P, R], /, *, name: str | None = None, **options: Unpack[Options]) -> FunctionTool[P, R]: ...
@overload
def tool(*, name: str | None = None, **options: Unpack[Options]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Any = None, /, *, name: str | None = None, **options: Unpack[Options]) -> Any:
    """Make a tool of a function: the schema from its annotations, the descriptions from its docstring.

    A tool is a write unless it says `effect="read"`.
    """
    # Postponed annotations may name a class that is local to the caller.
    scope = dict(sys._getframe(1).f_locals)

    def decorate(function: Callable[P, R]) -> FunctionTool[P, R]:
        if not callable(function):
            raise ConfigError('@tool takes its options by keyword, as in @tool(effect="read").')
        return FunctionTool(function, name, scope, options)

    return decorate if function is None else decorate(function)


def _expose(fields: Fields) -> _Exposed:
    if basic := BasicParameters.of(fields):
        return basic
    from callgate.tools.typed import TypedParameters

    return TypedParameters(fields)


def _read_docstring(text: str | None) -> tuple[str, dict[str, str | None]]:
    """The description, and that of each parameter."""
    if not text or "\n" not in text:
        return text or "", {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    # Sections such as "Note" or "Examples" are advice for the model too.
    kept = [f"{m.args[0].capitalize()}: {m.description}" for m in parsed.meta if m.args[0] in _ADVICE]
    description = "\n\n".join([(parsed.description or "").strip(), *kept]).strip()
    return description, {p.arg_name: p.description for p in parsed.params}


_ADVICE = ("examples", "example", "notes", "note", "warnings", "warning", "returns")
