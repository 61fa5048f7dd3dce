"""Check the tables of users' files with Pydantic, and describe the first fault in the words of the file."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import Any, ClassVar, TypeVar, cast

from pydantic import BaseModel, ConfigDict, PlainValidator, TypeAdapter, ValidationError, WrapValidator, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from callgate.errors import ConfigError, unknown_key

T = TypeVar("T")

_EXPECTED = {
    "string_type": "text in quotes",
    "bool_type": "true or false, without quotes",
    "int_type": "a whole number",
    "float_type": "a number",
    "list_type": "a list",
    "dict_type": "a table",
    "model_type": "a table",
}


class Table(BaseModel):
    """A table that converts no value to another type, and refuses a key that it doesn't know."""

    model_config = ConfigDict(strict=True, frozen=True, arbitrary_types_allowed=True, defer_build=True)
    misplaced_keys: ClassVar[dict[str, str]] = {}
    """The message for each key that people write here and that belongs elsewhere."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        if isinstance(given, dict) and (fault := key_fault(given, known, cls.misplaced_keys)):
            raise ValueError(fault)
        return given


def key_fault(keys: Iterable[str], known: Collection[str], misplaced: Mapping[str, str]) -> str | None:
    """Return the message for the first key that isn't known, if there is one."""
    return next((misplaced.get(key) or unknown_key(key, known) for key in keys if key not in known), None)


def read_by(read: Callable[[str, Any], Any]) -> PlainValidator:
    """Annotate a field that `read(key, value)` converts, or refuses with a `ConfigError`."""
    return PlainValidator(lambda value, info: read(info.field_name, value))


def must_be(expected: str) -> WrapValidator:
    """Annotate a field with the words that say what it must be, whichever of its checks fails."""

    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(value)
        except ValidationError:
            raise PydanticCustomError("must_be", expected) from None

    return WrapValidator(validate)


def read_table(kind: type[T], table: Any, *, quote_values: bool = False) -> T:
    """Make a `Table` or a dataclass from a table. A wrong value may be a secret, so it is quoted only on request."""
    try:
        return cast(T, _adapter(cast(type, kind)).validate_python(table))
    except ValidationError as error:
        raise ConfigError(describe_fault(error.errors()[0], quote_values=quote_values)) from None


def describe_fault(fault: ErrorDetails, *, quote_values: bool = False) -> str:
    """Say where a fault is, as in "case 2, calls 1, tool", and what is wrong there."""
    place = "".join(f" {part + 1}" if isinstance(part, int) else f", {part}" for part in fault["loc"][:6])
    place, message = place.removeprefix(", "), fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"{place} is missing."
    if expected := message if fault["type"] == "must_be" else _EXPECTED.get(fault["type"]):
        return f"{place} must be {expected}" + (f", not {fault['input']!r}." if quote_values else ".")
    return (f"{place}: " if place else "") + message + "." * (message[-1] not in ".?")


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    """Build a validator at its first use, so that a program pays for no table that it doesn't read."""
    return TypeAdapter(kind)
