"""A write doesn't run twice after a deploy, in a new conversation, under another spelling, or after a purge."""

import sqlite3
from contextlib import closing
from typing import Any, Literal

import pytest
from gate.rig import until
from people import APPROVER
from pydantic import BaseModel, Field

from callgate import ConfigError, Gate, LedgerError, Tool, User, allow, tool
from callgate.gate.catalogue import Toolset
from callgate.gate.gate import runtime_of
from callgate.ledger.purge import purge

ANYTHING = [allow("*")]


class Address(BaseModel):
    city: str


class LongerAddress(Address):
    floor: int = 0
    tags: list[str] = Field(default_factory=list)


def before(to: str, cents: int, currency: str = "USD", address: Address | None = None) -> bool:
    return True


def with_a_note(
    to: str, cents: int, currency: str = "USD", address: Address | None = None, note: str | None = None
) -> bool:
    return True


def with_parts(to: str, cents: int, currency: str = "USD", address: Address | None = None, parts: int = 1) -> bool:
    return True


def with_a_floor(to: str, cents: int, currency: str = "USD", address: LongerAddress | None = None) -> bool:
    return True


def in_euros(to: str, cents: int, currency: str = "EUR", address: Address | None = None) -> bool:
    return True


def with_no_currency(to: str, cents: int, address: Address | None = None) -> bool:
    return True


@pytest.mark.parametrize(
    ("deployed", "changes", "state"),
    [
        (with_a_note, {}, "repeat"),
        (with_a_note, {"note": None, "currency": "USD"}, "repeat"),
        (with_parts, {"parts": 1}, "repeat"),
        (with_parts, {"parts": None}, "repeat"),
        (with_a_floor, {}, "repeat"),
        (in_euros, {}, "repeat"),
        (in_euros, {"currency": "USD"}, "repeat"),
        (with_no_currency, {}, "repeat"),
        (with_a_note, {"cents": 6}, "done"),
        (with_parts, {"parts": 2}, "done"),
        (with_a_floor, {"address": {"city": "Busan"}}, "done"),
        (in_euros, {"currency": "EUR"}, "done"),
    ],
)
def test_a_run_that_is_retried_after_a_deploy(gates, deployed, changes, state):
    sent = {"to": "kim", "cents": 5, "address": {"city": "Seoul"}}
    first = gates([tool(before, name="pay")], ANYTHING).call_sync("pay", sent, user="u", run_id="r")
    again = gates([tool(deployed, name="pay")], ANYTHING).call_sync("pay", sent | changes, user="u", run_id="r")
    assert (again.state, again.repeats) == (state, first.id if state == "repeat" else None)


def test_a_keyed_write_gives_its_answer_again_after_a_deploy(gates):
    sent = {"to": "kim", "cents": 5}
    gates([tool(before, name="pay", key=["to"])], ANYTHING).call_sync("pay", sent, user="u")
    again = gates([tool(with_a_note, name="pay", key=["to"])], ANYTHING).call_sync("pay", sent, user="u")
    assert (again.state, again.result) == ("repeat", True)


def test_an_unknown_write_is_not_made_again_unasked_in_another_conversation(gates):
    paid = []

    @tool
    def pay(to: str, cents: int, memo: str = "") -> bool:
        """Pay someone."""
        paid.append(cents)
        if len(paid) == 1:
            raise ConnectionError
        return True

    def send(conversation, user="u", **changes):
        sent = {"to": "kim", "cents": 5, "memo": "Rent for May"} | changes
        return gate.call_sync("pay", sent, user=user, conversation=conversation)

    gate = gates([pay], ANYTHING)
    unknown = send("first")
    same, reworded = send("same"), send("reworded", to="Kim", memo="rent")
    assert [(each.state, each.rule) for each in (same, reworded)] == [("waiting", "unknown")] * 2
    assert unknown.id in same.reason
    assert [send("other", cents=6).state, send("theirs", user="v").state] == ["done", "done"]
    gate.approve_sync(same.id, APPROVER)
    assert send("same").state == "done"
    gate.resolve_sync(unknown.id, APPROVER, happened=False)
    assert send("later").state == "done"


@pytest.mark.parametrize(
    ("first", "second", "state"),
    [
        ({"memo": "三月の家賃"}, {"memo": "家賃"}, "waiting"),
        ({"for": "the rent for May"}, {"for": "rent"}, "waiting"),
        ({"amount": "5.00"}, {"amount": 5, "currency": "EUR"}, "waiting"),
        ({"to": ["a", "b"]}, {"to": ["B", "a"]}, "waiting"),
        ({"to": "Bob Lee"}, {"to": "Ann Wu"}, "done"),
        ({"to": ["a", "b"]}, {"to": ["a"]}, "done"),
    ],
)
def test_what_counts_as_the_same_as_an_unknown_write(sqlite_gates, first, second, state):
    gate = sqlite_gates([Tool.from_schema("pay", "", {}, lambda given, _: 1 / (given != first))], ANYTHING)
    made = [gate.call_sync("pay", sent, user="u", conversation=name) for name, sent in (("a", first), ("b", second))]
    assert [each.state for each in made] == ["unknown", state]


@tool(key=["invoice"])
def pay_invoice(invoice: str) -> bool:
    """Pay an invoice."""
    return True


def invoice(gate, text, user="u"):
    return gate.call_sync("pay_invoice", {"invoice": text}, user=user)


def test_a_key_that_differs_in_spelling_alone_asks(gates):
    gate = gates([pay_invoice], ANYTHING)
    first = invoice(gate, "INV-7")
    spellings = [
        "inv-7",
        "INV-7 ",
        "INV-7\u200b",
        "\ufeffINV-7",
        "INV\u20117",
        "\uff29\uff2e\uff36\uff0d7",
        "INV-7\u3164",
    ]
    assert {(call.state, call.rule) for call in (invoice(gate, each) for each in spellings)} == {
        ("waiting", "similar key")
    }
    assert first.id in invoice(gate, "Inv-7").reason
    assert first.id not in invoice(gate, "Inv-7", user="v").reason
    assert [invoice(gate, "INV-70").state, invoice(gate, "inv-7", User("w", tenant="t")).state] == ["done", "done"]
    gate.approve_sync(gate.pending_sync()[0].id, APPROVER)
    assert [invoice(gate, each).state for each in ("inv-7", "inv-7", "INV-7")] == ["done", "repeat", "repeat"]


class Late(Toolset):
    """Has no tools until the test gives it some, like an MCP server that is down."""

    tools = ()

    def current(self):
        return self.tools


@pytest.mark.parametrize("is_late", [False, True])
def test_a_key_from_ledger_format_1_is_found_by_another_spelling(gates, is_late):
    invoice(old := gates([pay_invoice], ANYTHING), "Inv-7")
    runtime_of(old).ledger.write_blocking(
        lambda tx: tx.execute("UPDATE callgate_calls SET plain_key = business_key, logged = ''")
    )
    gate = gates([late := Late()] if is_late else [pay_invoice], ANYTHING)
    if is_late:
        late.tools = (pay_invoice,)
    assert invoice(gate, "INV-7").state == "waiting"


def nullable(order: int | None): ...
def untyped(order: Any): ...
def a_literal(order: Literal["a", None]): ...
def a_factory(cents: int, order: str = Field(default_factory=str)): ...


@pytest.mark.parametrize("function", [nullable, untyped, a_literal, a_factory])
def test_a_key_that_may_be_null_is_refused(function):
    with pytest.raises(ConfigError, match="'order' may be null or absent"):
        tool(function, key=["order"])


def test_a_key_in_a_schema_must_be_required_or_have_a_default():
    def make(order, **more):
        return Tool.from_schema("t", "", {"properties": {"order": order}, **more}, print, key=["order"])

    with pytest.raises(ConfigError, match="may be null or absent"):
        make({"type": "integer"}, required=[])
    assert make({"type": "integer"}, required=["order"]).key == make({"type": "integer", "default": 1}).key
    refused = Gate([make({"type": "integer"})], ANYTHING, "sqlite://").call_sync("t", {"order": None}, user="u")
    assert (refused.state, refused.reason) == ("invalid", "The arguments of t were refused: order: is required.")


def test_a_purge_leaves_no_digest_of_the_arguments_and_no_write_runs_again(gates):
    @tool
    def set_code(code: str) -> bool:
        """Set the door's code."""
        return True

    gate = gates([set_code, pay_invoice], ANYTHING)
    ledger = runtime_of(gate).ledger
    gate.call_sync("set_code", {"code": "4171"}, user="u", run_id="r")
    invoice(gate, "INV-7")
    purge(ledger, user="u")
    assert ledger.read_blocking(lambda tx: tx.tuples("SELECT DISTINCT fingerprint FROM callgate_calls")) == [(None,)]
    again = gate.call_sync("set_code", {"code": "4171"}, user="u", run_id="r")
    assert (again.state, again.rule) == ("waiting", "purged")
    assert [invoice(gate, "INV-7").state, invoice(gate, "inv-7").state] == ["repeat", "waiting"]


def test_a_ledger_that_is_locked_as_a_write_ends_gives_an_error_that_says_so(tmp_path, time_limit):
    path = tmp_path / "ledger.db"

    @tool
    def pay(cents: int) -> bool:
        """Pay."""
        other.execute("BEGIN IMMEDIATE")
        time_limit(0.3)
        return True

    with Gate([pay], ANYTHING, path) as gate, closing(sqlite3.connect(path, check_same_thread=False)) as other:
        with pytest.raises(LedgerError, match="ran, so don't make it again") as raised:
            gate.call_sync("pay", {"cents": 5}, user="u")
        (call_id,) = raised.value.calls
        assert call_id in str(raised.value) and "Try again" not in str(raised.value)
        time_limit(10)
        other.rollback()
        until(lambda: gate.get_call_sync(call_id).state == "done")
        assert gate.call_sync("pay", {"cents": 5}, user="u").repeats == call_id


def test_a_deploy_that_adds_an_optional_parameter_to_the_key_or_beside_deps_repeats_nothing(sqlite_gates):
    def old(order: int, shop: str) -> bool: ...
    def new(order: int, shop: str, line: int = 0) -> bool: ...

    def send(function, key, shop="A"):
        made = tool(function, name="pay", key=key, bind={"shop": "deps.shop"})
        return sqlite_gates([made], ANYTHING, deps={"shop": shop}).call_sync("pay", {"order": 1}, user="u", run_id="r")

    made = [send(old, ["order"]), send(new, ["order", "line"]), send(new, []), send(new, [], "B")]
    assert [call.state for call in made] == ["done", "repeat", "repeat", "waiting"]
