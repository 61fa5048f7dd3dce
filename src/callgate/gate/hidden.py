"""Give a dataclass one attribute that is no field, for a value that may hold secrets.

Whatever serialises a dataclass reads its fields, as FastAPI, Pydantic, Flask, orjson and `asdict` do, and so leaves the
value out. A copy and a pickle keep it.
"""

from collections.abc import Callable
from dataclasses import InitVar
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import Field

T = TypeVar("T")

if TYPE_CHECKING:  # To a type checker, an InitVar is no attribute.
    Hidden = Annotated[T, "hidden"]
else:

    class Hidden:
        def __class_getitem__(cls, kind):
            return InitVar[Annotated[kind, Field(exclude=True)]]


class HasHidden:
    """The base of a dataclass that has one `Hidden` argument."""

    __slots__ = ("_hidden",)
    __match_args__: tuple[str, ...]

    def __post_init__(self, hidden: Any) -> None:
        object.__setattr__(self, "_hidden", hidden)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), attrgetter(*self.__match_args__)(self)


def hides(name: str) -> Callable[[type[T]], type[T]]:
    """Make the `Hidden` argument readable by its name."""

    def add_attribute(cls: type[T]) -> type[T]:
        setattr(cls, name, property(attrgetter("_hidden")))
        vars(cls)["__dataclass_fields__"][name].default = None  # With a default, `replace` keeps an InitVar's value.
        return cls

    return add_attribute
