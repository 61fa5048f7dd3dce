"""Validated Python values as plain JSON again."""

import dataclasses
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from callgate.jsontext import dumps
from callgate.tools.arguments import whole

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo


def plain(value: Any) -> Any:
    """What the function will get, as JSON. No custom serialiser runs, so none hides a field from policy."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, float):
        return whole(value)
    if isinstance(value, Decimal):
        return whole(float(value)) if Decimal(repr(float(value))) == value else _digits(value)
    kind: Any = type(value)
    if hasattr(kind, "__pydantic_root_model__"):  # A `BaseModel`, told without importing that.
        if value.__pydantic_root_model__:
            return plain(vars(value)["root"])
        given, extra = value.model_fields_set, value.model_extra
        named = {key: plain(getattr(value, name)) for name, key, fixed in _fields(kind) if fixed or name in given}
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


def _has_fixed_default(field: "FieldInfo") -> bool:
    """A default such as `uuid4` or `now` differs each time, and would hide that a call is a repeat."""
    return field.default_factory is None or isinstance(field.default_factory, type)
