"""Checks a request body against the official SDKs' own parameter types.

Pydantic is not enough for this: it ignores unknown keys and checks iterables lazily.
"""

import collections.abc
import types
import typing
from functools import cache
from importlib import import_module

from typing_extensions import get_type_hints, is_typeddict


class _Later:
    """A module that takes seconds to import, which only the workers that use it should pay."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, name):
        if name.startswith(("_", "pytest")):
            raise AttributeError(name)
        return getattr(import_module(self._name), name)


openai, anthropic = _Later("openai"), _Later("anthropic")
PARAMETERS = {
    "responses": ("openai.types.responses.response_create_params", "ResponseCreateParams"),
    "chat": ("openai.types.chat.completion_create_params", "CompletionCreateParams"),
    "anthropic": ("anthropic.types.message_create_params", "MessageCreateParams"),
}
# What servers put in a turn and want back, though the SDKs' request types don't list it.
VENDOR_KEYS = {"reasoning_content", "reasoning_details", "extra_content", "annotations"}


def check_request(api, body):
    """Raise AssertionError, with the place, unless the body fits the SDK's type."""
    module, name = PARAMETERS[api]
    kind = getattr(import_module(module), name + ("Streaming" if body.get("stream") else "NonStreaming"))
    fault = _fault(body, kind, "body")
    assert fault is None, fault


@cache
def _fields(kind):
    return get_type_hints(kind, include_extras=True)


def _wrapper(kind):
    return getattr(typing.get_origin(kind), "_name", None)


def _fault(value, kind, path):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in (object, typing.Any):
        return None
    if hasattr(kind, "__value__"):
        return _fault(value, kind.__value__, path)
    if origin is typing.Annotated or _wrapper(kind) in ("Required", "NotRequired"):
        return _fault(value, arguments[0], path)
    if origin in (typing.Union, types.UnionType):
        return _union_fault(value, arguments, path)
    if is_typeddict(kind):
        return _object_fault(value, _fields(kind), path)
    if origin is typing.Literal:
        fits = any(value == each and type(value) is type(each) for each in arguments)
    elif origin in (dict, collections.abc.Mapping):
        if isinstance(value, dict):
            return _first(_fault(each, arguments[1], f"{path}.{key}") for key, each in value.items())
        fits = False
    elif origin is not None:
        if isinstance(value, list):
            return _first(_fault(each, arguments[0], f"{path}[{n}]") for n, each in enumerate(value))
        fits = False
    else:
        fits = type(value) is kind or (kind is float and type(value) is int)
    return None if fits else f"{path}: {value!r:.80} is not {kind!r:.120}"


def _union_fault(value, kinds, path):
    faults = []
    for kind in kinds:
        faults.append(_fault(value, kind, path))
        if faults[-1] is None:
            return None
    telling = [fault for fault in faults if not fault.startswith((f"{path}.type:", f"{path}.role:"))]
    return max(telling or faults, key=lambda fault: len(fault.partition(":")[0]))


def _object_fault(value, fields, path):
    if not isinstance(value, dict):
        return f"{path}: {value!r:.80} is not an object"
    for key in sorted(value, key=lambda key: key not in ("type", "role")):
        if key in fields:
            if fault := _fault(value[key], fields[key], f"{path}.{key}"):
                return fault
        elif key not in VENDOR_KEYS:
            return f"{path}.{key}: unknown key"
    missing = [key for key, kind in fields.items() if _wrapper(kind) == "Required" and key not in value]
    return f"{path}: {missing} missing" if missing else None


def _first(faults):
    return next(filter(None, faults), None)
