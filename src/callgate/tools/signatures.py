"""Read the parameters, annotations and docstring of any callable, through partials, methods and decorators."""

import functools
import inspect
import typing
from collections.abc import Iterable
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

from callgate.tools.schema_walk import Json

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def name_of(function: Any) -> str:
    """Return the name of a function, or of the class of an object that can be called."""
    for layer in _layers(function):
        if hasattr(layer, "__name__") or _is_object(layer):
            return str(getattr(layer, "__name__", type(layer).__name__))
    return type(function).__name__


def docstrings_of(function: Any) -> list[str]:
    """Return a function's docstring. An object that can be called has its class's and that of `__call__`."""
    for layer in _layers(function):
        if _is_object(layer):
            texts = [layer.__doc__, layer.__call__.__doc__]
            made_up = f"{type(layer).__name__}("  # A dataclass with no docstring gets its signature for one.
            return [inspect.cleandoc(text) for text in texts if text and not text.startswith(made_up)]
        if (text := inspect.getdoc(layer)) and layer.__doc__ != functools.partial.__doc__:
            return [text]
    return []


def is_async(function: Any) -> bool:
    """Tell whether the first code that a call reaches is a coroutine function."""
    return inspect.iscoroutinefunction(next(filter(inspect.isfunction, _called(function)), function))


def is_generator(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def parameters_of(function: Any) -> list[Parameter]:
    """Return the parameters that a caller has to fill. Those that a partial or a method has filled are left out."""
    inner = _next_layer(function)
    if isinstance(function, functools.partial):
        return [p for p in _after(parameters_of(inner), len(function.args)) if p.name not in function.keywords]
    if inspect.ismethod(function):
        return _after(parameters_of(inner), 1)
    if inner is None or getattr(function, "__signature__", None):
        return list(inspect.signature(function).parameters.values())
    wrapped = parameters_of(inner)
    if inspect.isfunction(function):
        own = inspect.signature(function, follow_wrapped=False).parameters.values()
        if not any(p.kind in VARIADIC for p in own):  # A wrapper that names its parameters takes no others.
            by_name = {p.name: p for p in wrapped}
            return [by_name.get(p.name, p) for p in own if p.name in by_name or p.default is p.empty]
    return wrapped


def hints_of(function: Any, names: Iterable[str], scope: Json) -> Json:
    """Evaluate the annotations of these parameters only. The others may name types that don't exist at run time."""
    hints: Json = {}
    wanted = set(names)
    for layer in filter(inspect.isfunction, _layers(function)):
        found = {name: hint for name, hint in layer.__annotations__.items() if name in wanted}
        holder = SimpleNamespace(__annotations__=found, __type_params__=getattr(layer, "__type_params__", ()))
        *_, innermost = filter(inspect.isfunction, _layers(layer))  # `wraps` copies annotations from its module.
        hints |= typing.get_type_hints(holder, innermost.__globals__, scope, include_extras=True)
        wanted -= found.keys()
    return hints


def _layers(function: Any) -> Iterable[Any]:
    while function is not None:
        yield function
        function = _next_layer(function)


def _called(function: Any) -> Iterable[Any]:
    """Yield the layers as a call goes through them. A decorator that is an object runs its own `__call__` first."""
    for layer in _layers(function):
        is_decorator = hasattr(layer, "__wrapped__") and not isinstance(layer, functools.partial | staticmethod)
        yield type(layer).__call__ if is_decorator and not inspect.isroutine(layer) else layer


def _next_layer(function: Any) -> Any:
    """Return what a callable passes its call on to, or None."""
    if isinstance(function, functools.partial):
        return function.func
    if inspect.ismethod(function):
        return function.__func__
    return function.__call__ if _is_object(function) else getattr(function, "__wrapped__", None)


def _is_object(function: Any) -> bool:
    """Tell whether this is an instance of a class with `__call__`, and no decorator."""
    is_special = isinstance(function, functools.partial | type) or inspect.isroutine(function)
    return not is_special and not hasattr(function, "__wrapped__")


def _after(parameters: list[Parameter], count: int) -> list[Parameter]:
    """Return the parameters that are left when `count` values have been given by position."""
    return [p for index, p in enumerate(parameters) if index >= count or p.kind not in _POSITIONAL]
