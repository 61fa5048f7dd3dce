"""Any callable can be a tool, and what its author wrote about it reaches the model."""

import dataclasses
import functools
import types
from typing import Annotated, NotRequired

import pytest
from pydantic import BaseModel, Field, NaiveDatetime
from typing_extensions import Doc, TypedDict

from callgate import ConfigError, Context, Gate, tool

read = functools.partial(tool, effect="read")


def send(made, arguments):
    with Gate([made], ledger="sqlite://") as gate:
        return gate.call_sync(made.name, arguments, user="u")


def descriptions(schema):
    return {name: node.get("description") for name, node in schema["properties"].items()}


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def search(index: "OnlyForTypeCheckers", query: str) -> str:  # noqa: F821
    """Search the handbook.

    Args:
        query: What to look for.
    """
    return f"{index}:{query}"


@functools.wraps(search)
def supplied(query):
    return search("staff", query)


@dataclasses.dataclass
class Search:
    index: str

    async def __call__(self, query: str) -> str:
        return search(self.index, query)

    __call__.__doc__ = search.__doc__


class Handbook:
    index = "staff"

    def find(self: "Handbook", query: str) -> str:
        return search(self.index, query)

    def static(query: str) -> str:
        return search("staff", query)

    def of_class(cls, query: str) -> str:
        return search(cls.index, query)

    find.__doc__ = static.__doc__ = of_class.__doc__ = search.__doc__
    method, decorated = read(find), read(logged(find))
    over_class, under_class = read(classmethod(of_class)), classmethod(read(of_class))
    over_static, under_static = read(staticmethod(static)), staticmethod(read(static))
    plain_class, plain_decorated = classmethod(logged(of_class)), logged(find)


FORMS = {
    "partial": lambda: read(functools.partial(search, "staff")),
    "partial by keyword": lambda: read(functools.partial(search, index="staff")),
    "wrapped partial": lambda: read(functools.update_wrapper(functools.partial(search, "staff"), search)),
    "wrapped partial by keyword": lambda: read(functools.wraps(search)(functools.partial(search, index="staff"))),
    "decorated partial": lambda: read(logged(functools.partial(search, "staff"))),
    "partial of a decorated function": lambda: read(functools.partial(logged(search), "staff")),
    "partial of a method": lambda: read(functools.partial(Handbook.find, Handbook())),
    "wrapper that supplies a value": lambda: read(supplied),
    "cached": lambda: read(functools.cache(Handbook.static)),
    "object": lambda: read(Search("staff")),
    "partial of an object": lambda: read(functools.partial(Search("staff"))),
    "bound method": lambda: read(Handbook().plain_decorated),
    "bound class method": lambda: read(Handbook.plain_class),
    "tool of a tool": lambda: read(Handbook().method),
    **{name: functools.partial(getattr, Handbook(), name) for name in ("method", "decorated", "over_class")},
    **{
        f"{name} of the class": functools.partial(getattr, Handbook, name)
        for name in ("over_class", "over_static", "under_static")
    },
    "under_class": lambda: read(Handbook.under_class),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_kind_of_callable_is_described_and_runs(form):
    made = FORMS[form]()
    assert (made.description, descriptions(made.parameters)) == ("Search the handbook.", {"query": "What to look for."})
    assert send(made, {"query": "leave"}).result == "staff:leave"


def test_a_class_method_gets_the_class_that_it_is_taken_from():
    class Guests(Handbook):
        index = "guests"

    assert send(Guests.over_class, {"query": "x"}).result == Guests.over_class("x") == "guests:x"
    for method in (Guests.under_class, types.MethodType(vars(Handbook)["under_class"].__func__, Guests)):
        assert send(method, {"query": "x"}).result == "guests:x"
    with pytest.raises(ConfigError, match="not a property"):
        tool(property(search))


GOOGLE = """Remove a file.

Args:
    path (str): The file
        to remove.

Warning:
    There is no undo.

Returns:
    Whether it was there.

Never use this on backups.

Raises:
    OSError: For programmers.

Note:
    It takes a day.
"""
NUMPY = """Remove a file.

Parameters
----------
path : str
    The file
    to remove.

Never use this on backups.

Returns
-------
bool
    Whether it was there.

Raises
------
OSError
    For programmers.

Warnings
--------
There is no undo.

Notes
-----
It takes a day.
"""
SPHINX = """Remove a file.

:param str path: The file
    to remove.
:type path: For programmers.
:raises OSError: For programmers.
:returns: Whether it was there.

.. warning:: There is no undo.

.. note::
   It takes a day.

Never use this on backups.
"""
AMONG_ARGS = GOOGLE.replace("\nWarning:\n   ", "    Warning:")


@pytest.mark.parametrize("text", [GOOGLE, NUMPY, SPHINX, AMONG_ARGS], ids=["Google", "NumPy", "Sphinx", "among Args"])
def test_all_that_a_docstring_says_to_the_caller_reaches_the_model(text):
    def remove(path: str): ...

    remove.__doc__ = text
    made = tool(remove)
    assert made.description.startswith("Remove a file.\n\n")
    for sentence in ("There is no undo.", "Whether it was there.", "Never use this on backups.", "It takes a day."):
        assert made.description.count(sentence) == 1
    assert "For programmers" not in made.description and "to remove" not in made.description
    assert descriptions(made.parameters) == {"path": "The file\nto remove."}


def test_a_string_in_annotated_is_a_description_at_any_depth():
    class Model(BaseModel):
        a: Annotated[int, "In a model"] = Field(alias="A")

    class Typed(TypedDict):
        a: NotRequired[Annotated[int, "In a TypedDict"]]

    @dataclasses.dataclass
    class Data:
        a: Annotated[int, "In a dataclass"]

    @tool
    def forecast(
        ctx: Annotated[Context, "Hidden"],
        city: Annotated[str, "The English name"],
        days: Annotated[int, Field(ge=1), "How many"] | None,
        unit: Annotated[str, Doc("C or F")],
        both: Annotated[str, "Weaker", Field(description="Stronger")],
        inner: Model | Typed | Data,
        zip_code: str = Field(alias="zip"),
    ):
        """Forecast.

        Args:
            zip_code: Five digits.
        """

    assert descriptions(forecast.parameters) == {
        "city": "The English name",
        "days": "How many",
        "unit": "C or F",
        "both": "Stronger",
        "inner": None,
        "zip": "Five digits.",
    }
    inner = [text for node in forecast.parameters["$defs"].values() for text in descriptions(node).values()]
    assert inner == ["In a dataclass", "In a model", "In a TypedDict"]


def test_a_naive_datetime_takes_a_time_with_no_offset():
    @read
    def free_at(at: NaiveDatetime, others: list[NaiveDatetime | None]):
        return [at.hour, at.tzinfo]

    def at(time):
        return send(free_at, {"at": time, "others": [time]})

    assert at("2027-03-01T09:00:00").result == [9, None]
    assert {at(time).state for time in ("2027-03-01T09:00:00Z", "2027-13-01T09:00:00", "2027-03-01")} == {"invalid"}
