"""Digests, fingerprints and business keys must stay as release 0.1.0 computed them.

A released ledger stores all three. If a digest changes, calls that wait for approval can no longer run. If a
fingerprint or a business key changes, a write that already happened can happen again. Never edit a pinned value.
"""

from datetime import date
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Literal, Optional
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, SecretStr

from callgate import Context, Tool, User, http_tool, sql_tool, tool


@tool
def no_parameters(): ...


@tool(effect="read", outbound=True)
def context_only(ctx: Context) -> str:
    """Say who is asking."""


@tool(key=["count", "price"])
def scalars(text: str, count: int, price: float, urgent: bool, nothing: None) -> int:
    """Take one value of each JSON type."""


@tool(idempotent=True)
def literals(one: Literal["only"], several: Literal["low", "high", "경고"], number: Literal[2, 1] = 1): ...


@tool(repeatable=True)
def string_literals(one: Literal["only"], several: Literal["low", "high"] = "low"): ...


@tool(key="tags")
def lists(tags: list[str], grid: list[list[float]], levels: list[Literal["b", "a"] | None]): ...


@tool
def optionals(
    last: int | None,
    first: None | str,  # noqa: RUF036
    spelt: Optional[list[int]],  # noqa: UP045
    choice: None | Literal["x", "y"] = None,  # noqa: RUF036
): ...


@tool(key=["rate"])
def defaults(
    text: str = "é",
    count: int = 0,
    rate: float = 3.0,
    half: float = 0.5,
    on: bool = True,
    mistyped: int = None,  # noqa: RUF013
): ...


@tool
def reserved_names(schema: str, copy: int, _id: str, title: str = "", properties: bool = False): ...


@tool(name="docs.google")
def google_docstring(order_id: int, note: str = "") -> bool:
    """Refund an order.

    Use it when the goods came back,
    not for a complaint.

    Args:
        order_id: The order's number,
            as on the invoice.
        note: Why.

    Returns:
        Whether it worked.

    Raises:
        ToolError: If there is no such order.

    Note:
        It takes a day.
    """


@tool
def sphinx_docstring(order_id: int):
    """Cancel an order.

    :param order_id: The order's number.
    :returns: Nothing.
    """


@tool
def numpy_docstring(order_id: int):
    """Ship an order.

    Parameters
    ----------
    order_id : int
        The order's number.
    """


@tool(bind={"email": "user.email", "request": "call_id"}, key=["email", "seat"])
def bound(email: str, request: str, seat: str):
    """Book a seat."""


class Colour(StrEnum):
    """A colour of ink."""

    RED = "red"
    BLUE = "blue"


class Line(BaseModel):
    sku: str = Field(alias="SKU", min_length=2)
    count: int = 1


class Order(BaseModel):
    """Place an order."""

    lines: list[Line]
    colour: Colour = Colour.RED
    nonce: UUID = Field(default_factory=uuid4)
    labels: set[str] = Field(default_factory=set)


class Folder(BaseModel):
    name: str
    children: list["Folder"] = []


class Point(BaseModel):
    x: float
    y: float = 0


@tool(key=["colour"])
def enum(colour: Colour, spare: Colour | None = None): ...


@tool(key=["lines"])
def lone_model(order: Order): ...


@tool
def recursive_model(folder: Folder): ...


@tool
def nested(line: Line, at: Point, extra: dict[str, int], tags: list[str] = []): ...  # noqa: B006


@tool
def fields(subject: Annotated[str, Field(min_length=5, description="One line.")], size: int = Field(3, ge=1)): ...


@tool(key=["amount", "day"])
def decimal(amount: Decimal, exact: Decimal, day: date, password: SecretStr): ...


@sql_tool("shop.db", "SELECT id FROM orders WHERE customer = :customer LIMIT :most", bind={"customer": "user.id"})
def sql(customer: str, most: int = 10):
    """List the user's orders."""


SCHEMA = {
    "type": "object",
    "properties": {
        "invoice": {"type": "integer", "minimum": 1.0},
        "owner": {"type": "string"},
        "memo": {"type": "string"},
        "currency": {"$ref": "#/$defs/a~1b"},
    },
    "required": ["invoice"],
    "$defs": {"a/b": {"enum": ["EUR", "KRW"], "default": "EUR"}},
}
from_schema = Tool.from_schema("from_schema", "Pay.", SCHEMA, print, key=["invoice"], bind={"owner": "user.id"})
http = http_tool("http", "Pay.", SCHEMA, "https://shop.invalid/pay", secret="whsec_" + "A" * 44, key=["invoice"])

CALLS = [
    (no_parameters, ""),
    (context_only, {}),
    (scalars, {"text": "잉크", "count": 36.0, "price": 2, "urgent": False, "nothing": None}),
    (literals, {"one": "only", "several": "경고"}),
    (string_literals, {"one": "only"}),
    (lists, {"tags": ["b", "a"], "grid": [[1, 2.5, 1e30], []], "levels": ["a", None]}),
    (optionals, {"last": None, "first": "x", "spelt": [2**70]}),
    (defaults, {"count": None}),
    (reserved_names, {"schema": "s", "copy": 1, "_id": "i"}),
    (google_docstring, {"order_id": 7}),
    (sphinx_docstring, {"order_id": 7}),
    (numpy_docstring, {"order_id": 7}),
    (bound, {"seat": "3A"}),
    (enum, {"colour": "blue"}),
    (lone_model, {"lines": [{"SKU": "ab"}], "labels": ["z", "a"]}),
    (recursive_model, {"name": "a", "children": [{"name": "b"}]}),
    (nested, {"line": {"SKU": "ab", "count": 2}, "at": {"x": 1}, "extra": {"b": 1, "a": 2}}),
    (fields, {"subject": "Can't log in"}),
    (decimal, {"amount": "10.50", "exact": "0.10000000000000000000010", "day": "2026-01-31", "password": "p"}),
    (sql, {}),
    (from_schema, {"invoice": 7.0, "memo": None}),
    (http, {"invoice": 7, "currency": "KRW"}),
]

# For each tool: its digest, the call's fingerprint, and the call's business key.
PINNED = {
    "no_parameters": ("39604d0f81385ff40308147957a6be9a", "33c8346ddcdb87e6fa4a4397466ded95", None),
    "context_only": ("3c35ecd39ee49071b8cc4425199a1875", "022c6a56b09f8d7e1e124631f8b8f659", None),
    "scalars": (
        "ca278da1380b8c6dd3aa88d4f6192f3c",
        "9e4aa51645cd1ff74aaf8559a95802bf",
        "b97b7e0cce1610b254e37b59b29f4405",
    ),
    "literals": ("730bca94b5f7a8804398a37001d1055c", "24362f5dca40f04ddcc02d17c06115e1", None),
    "string_literals": ("d157614f90ac448557eea112948fbf6e", "5f7427b321712fb691e4cdcdadb85412", None),
    "lists": (
        "51fe78096d4e5593780c673cb76fbdf1",
        "019095ed1252dd3a6c942aaa1412da9a",
        "e1eeeb64d2fc45ba329f8acf573087cd",
    ),
    "optionals": ("dfe80aa1733dabc27e5581ddd43d6031", "a6d69903bc2fd2132f1ddfc039b35f5f", None),
    "defaults": (
        "375549fe1f319b79514af7022fa347ed",
        "14234e6c3c9a5860d0f1ca042c2346d5",
        "6eea701f1a1e8767c8636d4f9c6e30e4",
    ),
    "reserved_names": ("2f180c32bfb55ceb6a2a8e15c8d350f5", "935352573c372f1c9684332e3408f691", None),
    "docs.google": ("1114eff55a588ee194ae4c96cd732031", "e099604cec4f3c5e1761077b22613627", None),
    "sphinx_docstring": ("baa6fb8bef38a9c4a28ab50b0d47c789", "95006d3ea57dbb752ec89503b3db822f", None),
    "numpy_docstring": ("63e3e00fea9804da68aa8b3d6191cd56", "e6fe3f68228a243502a3ac2211f39307", None),
    "bound": (
        "f21e96a80bca4f6c0c97b3b0e6544e1b",
        "e19143a83b677598b3f094143ca61ef4",
        "35e869c2ad63fdb56ae03c7d8393f89e",
    ),
    "enum": (
        "d962f3c0947fa755727f56339054c516",
        "ba079bce0e662623365dfc364f02bc3d",
        "db9e95e335461aafbb1b0950bdff6f42",
    ),
    "lone_model": (
        "d90257042e2be26e61aa1da029512693",
        "09097e964dc3c148c8fadaf491a9297d",
        "a3f8533f007cd8d1f2bcab9efa2b8484",
    ),
    "recursive_model": ("616a95307b6b66807fad030f46fdd9e0", "0a8a4be22a065672e24d50b499ce5207", None),
    "nested": ("662ade8dc085872cf605addd52295a25", "986a0191ea7b49ec1c8e48e8613762bc", None),
    "fields": ("1fd5c75793723c25eabb6daba2940144", "76dd590f977cc4cb46f89438fbbd25b5", None),
    "decimal": (
        "169952715588c7649bdfa0944248b50f",
        "597b0cfba99c37f8fdfb4d3d70246c71",
        "d28e3c9c2b3d08dbecb9f92d8516c82d",
    ),
    "sql": ("49a02da8cb4ef7bbd120e697c7b162bc", "4a4559d6d0940d4ccb64e482fa1f1e90", None),
    "from_schema": (
        "ed49b86c9b37571b096e3445af774792",
        "98a9ef244cc304a1e25a172e58126946",
        "65b65c546b1e60d4b23258d82d9e5c0c",
    ),
    "http": (
        "b841f7cd475b652c4abfd5244dfe9e2c",
        "100801eb74a9832b73eaaed9866a5dcd",
        "5cdb0ae936384e888fac6f4615379f4d",
    ),
}


def hashes(tool, arguments):
    ctx = Context(User("u1", email="u1@example.com"), "c1", "run_1", f"call_{uuid4().hex}", "key_1")
    values = tool.validate(arguments, ctx).values
    return tool.digest, tool.fingerprint(values), tool.business_key(values, "acme")


@pytest.mark.parametrize(("tool", "arguments"), CALLS, ids=[tool.name for tool, _ in CALLS])
def test_the_hashes_are_those_of_the_release(tool, arguments):
    assert hashes(tool, arguments) == PINNED[tool.name]
