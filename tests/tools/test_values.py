"""Rules, keys, masks and approvers see the values that the function gets, under the names that the model was shown."""

import dataclasses
import json
import re
import threading
import uuid
from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated, Literal, NotRequired

import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    Secret,
    SecretStr,
    with_config,
)
from pydantic.alias_generators import to_camel
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from callgate import Agent, ConfigError, Gate, ToolError, User, allow, deny, tool
from callgate.testing import ScriptedModel
from callgate.testing import call as scripted_call

ANYTHING = allow("*", after_untrusted=True)
LEAD = User("lead", roles=["approver"])


@pytest.fixture
def gate_of():
    gates = []

    def make(function, *rules, **options):
        gates.append(Gate([tool(function, name="act", **options)], list(rules), "sqlite://"))
        return gates[-1]

    yield make
    for gate in gates:
        gate.close()


def send(gate, arguments, **options):
    return gate.call_sync("act", arguments, user="u", **options)


def test_a_validation_alias_gets_past_no_rule_key_or_mask(gate_of):
    class Refund(BaseModel):
        order_id: int = Field(validation_alias="orderId")
        door_code: SecretStr = Field(validation_alias="doorCode")
        to_account: str = Field("original", validation_alias="toAccount")

    def refund(request: Refund): ...

    gate = gate_of(refund, ANYTHING, deny("*", 'args.toAccount == "blocked"'), key=["orderId"])
    sent = [(1, "blocked"), (2, "original"), (3, "original"), (3, "other")]
    calls = [send(gate, {"orderId": order, "doorCode": "CANARY", "toAccount": to}) for order, to in sent]
    assert [call.state for call in calls] == ["denied", "done", "done", "repeat"]
    assert calls[1].masked_arguments == {"orderId": 2, "doorCode": "***", "toAccount": "original"}


def test_a_field_is_masked_by_either_of_its_names_and_by_its_type(gate_of):
    def log_in(password: Annotated[str, Field(validation_alias="word")], number: Secret[int], name: str): ...

    call = send(gate_of(log_in), {"word": "CANARY", "number": 4171, "name": "al"})
    assert call.masked_arguments == {"word": "***", "number": "***", "name": "al"}


def test_a_secret_that_the_schema_does_not_show_is_masked_too(gate_of):
    class Login(BaseModel):
        word: SecretStr

    def connect(
        packed: Json[Login],
        wrapped: Annotated[str, AfterValidator(SecretStr)],
        made: SkipJsonSchema[SecretStr] = Field(default_factory=lambda: SecretStr("CANARY-3")),  # noqa: B008
    ):
        raise ToolError(f"{made.get_secret_value()} is wrong")

    gate = gate_of(connect, ANYTHING, summary="{args.wrapped}")
    call = send(gate, {"packed": '{"word": "CANARY-1"}', "wrapped": "CANARY-2"})
    assert call.masked_arguments == {"packed": {"word": "***"}, "wrapped": "***", "made": "***"}
    assert (call.summary, call.reason) == ("***", "*** is wrong")


def test_an_extra_property_cannot_stand_in_for_a_field(gate_of):
    class Open(BaseModel, extra="allow"):
        to_account: str = Field("original", alias="toAccount")

    class Lenient(Open, populate_by_name=True): ...

    def pay(request: Open): ...
    def pay_by_name(request: Lenient): ...

    rules = ANYTHING, deny("*", 'args.toAccount == "blocked"')
    assert "second name" in send(gate_of(pay, *rules), {"to_account": "blocked"}).reason
    assert send(gate_of(pay, *rules), {"memo": "x"}).arguments == {"memo": "x", "toAccount": "original"}
    assert send(gate_of(pay_by_name, *rules), {"to_account": "blocked"}).state == "denied"


def test_a_value_with_no_json_form_is_seen_as_what_it_was_made_from(gate_of):
    class Customer:
        def __init__(self, name):
            self.name = name

    @dataclasses.dataclass
    class Order:
        cents: dataclasses.InitVar[int]

    def bill(customer: Annotated[str, AfterValidator(Customer)], order: Order, items: Iterable[int]):
        return customer.name, list(items)

    gate, rest = gate_of(bill, ANYTHING), {"order": {"cents": 5}, "items": [1, 2]}
    for name in ("al", "bo"):
        call = send(gate, {"customer": name, **rest}, run_id="r")
        assert (call.state, call.result, call.arguments) == ("done", [name, [1, 2]], {"customer": name, **rest})


def test_an_alias_path_alone_is_refused_with_advice_that_works(gate_of):
    def alone(town: Annotated[str, Field(validation_alias=AliasPath("address", "city"))] = "Bonn"): ...
    def advised(town: Annotated[str, Field(validation_alias=AliasChoices("city", AliasPath("address", "city")))]):
        return town

    with pytest.raises(ConfigError, match=r'AliasChoices\("city", AliasPath\("address", "city"\)\)'):
        tool(alone)
    call = send(gate_of(advised, ANYTHING), {"city": "Ulm"})
    assert (call.result, call.arguments) == ("Ulm", {"city": "Ulm"})


def test_fields_that_cannot_be_told_apart_are_refused_with_advice_that_works(gate_of):
    @with_config(ConfigDict(alias_generator=to_camel))
    class Typed(TypedDict):
        to_account: str

    class Advised(BaseModel, alias_generator=to_camel):
        to_account: str

    def unclear(to: Typed | dict[str, int]): ...
    def advised(to: Advised | dict[str, int]): ...
    def twice(a: Annotated[int, Field(alias="b")], b: int): ...

    for function, advice in [(unclear, "Make that TypedDict a BaseModel"), (twice, "Change one alias")]:
        with pytest.raises(ConfigError, match=advice):
            tool(function)
    for to in ({"toAccount": "x"}, {"to_account": 1}):
        assert send(gate_of(advised), {"to": to}).arguments == {"to": to}


def test_rules_and_the_approver_see_what_a_factory_made_and_no_other_value_runs(gate_of):
    config, sent_to = {"list": "team"}, []

    class Notice(BaseModel):
        text: str
        to: list[str] = Field(default_factory=lambda: [config["list"]])

    def announce(notice: Notice):
        sent_to.append(notice.to)

    gate = gate_of(announce, deny("*", '"press" in args.to'))
    waiting = send(gate, {"text": "sale"})
    assert waiting.arguments == {"text": "sale", "to": ["team"]}
    gate.approve_sync(waiting.id, by=LEAD)
    config["list"] = "all-customers"
    assert send(gate, {"text": "sale"}).id == waiting.id and ["all-customers"] not in sent_to
    config["list"] = "press"
    assert send(gate, {"text": "news"}).state == "denied"


def test_a_factorys_value_hides_no_repeat_and_frees_no_key(gate_of):
    @dataclasses.dataclass
    class Line:
        sku: str
        id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)

    def order(lines: list[Line], to: str = Field(default_factory=lambda: "team")): ...

    gate, lines = gate_of(order, ANYTHING), {"lines": [{"sku": "a"}]}
    first, again = send(gate, lines, run_id="r"), send(gate, lines, run_id="r")
    spelt_out = send(gate, first.arguments, run_id="r")
    assert [first.state, again.state, spelt_out.state] == ["done", "repeat", "repeat"]
    keyed = gate_of(order, ANYTHING, key=["lines"])
    assert [send(keyed, lines).state, send(keyed, lines).state] == ["done", "repeat"]


def test_an_approvers_change_keeps_the_defaults_that_they_saw_and_asks_about_others(gate_of):
    class Page(BaseModel):
        title: str
        words: int = 0
        id: uuid.UUID = Field(default_factory=uuid.uuid4)
        slug: str = Field(default_factory=lambda page: page["title"].lower())

    def publish(page: Page): ...

    gate = gate_of(publish)
    first, second = send(gate, {"title": "A"}), send(gate, {"title": "B"})
    longer = gate.approve_sync(first.id, by=LEAD, arguments={"words": 5})
    assert (longer.state, longer.arguments) == ("approved", first.arguments | {"words": 5})
    renamed = gate.approve_sync(second.id, by=LEAD, arguments={"title": "C"})
    assert (renamed.state, renamed.arguments) == ("waiting", second.arguments | {"title": "C", "slug": "c"})


class Patch(BaseModel):
    id: int
    title: str | None = None
    owner: str | None = None


class PatchDict(TypedDict):
    owner: NotRequired[str | None]


def update(patch: Patch):
    return patch.model_dump(exclude_unset=True)


def test_strict_mode_never_makes_a_model_send_null_for_a_field_that_it_would_leave_out(gate_of):
    def nested(patches: list[Patch], note: str = ""): ...
    def typed(patch: PatchDict): ...
    def plain(id: int, owner: str | None = None): ...

    offered = [gate_of(function).definitions("responses")[0] for function in (update, nested, typed, plain)]
    assert [each["strict"] for each in offered] == [False, False, False, True]
    assert "callgate" not in json.dumps(offered)


def test_leaving_a_field_out_and_clearing_it_are_two_calls(gate_of):
    rename, clear = {"id": 7, "title": "New"}, {"id": 7, "title": "New", "owner": None}
    gate = gate_of(update, deny("*", 'args.owner == "boss"'))
    waiting = send(gate, rename)
    gate.approve_sync(waiting.id, by=LEAD)
    other = send(gate, clear)
    assert (waiting.arguments, other.arguments, other.state) == (rename, clear, "waiting")
    assert send(gate, rename).result == rename


@pytest.mark.parametrize("test", ["has(args.owner)", '"owner" in args'])
def test_a_rule_can_tell_a_cleared_field_from_one_that_was_left_out(gate_of, test):
    gate = gate_of(update, ANYTHING, deny("*", f"{test} && args.owner == null"), deny("*", 'args.title == "x"'))
    assert [send(gate, {"id": 7, **more}).state for more in ({}, {"owner": None})] == ["done", "denied"]


def offered_names(gate):
    return list(gate.definitions("anthropic")[0]["input_schema"]["properties"])


def test_a_refused_call_hides_a_secret_under_any_name_at_any_depth(gate_of):
    class Door(BaseModel):
        code: SecretStr = Field(validation_alias=AliasChoices("doorCode", "dc"))
        floor: int

    def enter(doors: list[Door], labels: dict[str, str], password: Annotated[str, Field(alias="$p")]): ...

    gate = gate_of(enter)
    *_, word = offered_names(gate)
    call = send(gate, {"doors": [{"code": "A", "dc": "B", "floor": 1}], "labels": {"a": "b"}, word: "C"})
    assert call.state == "invalid"
    doors = [{"code": "***", "dc": "***", "floor": 1}]
    assert call.masked_arguments == {"doors": doors, "labels": {"a": "b"}, word: "***"}


def test_the_items_of_an_iterable_are_validated_before_rules_see_them(gate_of):
    class Notice(BaseModel):
        to: Annotated[str, AfterValidator(str.lower)] = "all"
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

    def announce(notices: Iterable[Notice]):
        return [notice.id for notice in notices]

    gate = gate_of(announce, ANYTHING, deny("*", 'args.notices.exists(n, n.to == "all")'), effect="read")
    assert [send(gate, {"notices": [sent]}).state for sent in ({}, {"to": "ALL"})] == ["denied", "denied"]
    call = send(gate, {"notices": [{"to": "team"}]})
    assert call.result == [call.arguments["notices"][0]["id"]]


def test_a_number_that_is_not_finite_is_refused_wherever_it_comes_from(gate_of):
    def search(filters: Json[dict]): ...
    def cheaper_than(price: float = float("inf")): ...

    assert "must be finite" in send(gate_of(search, ANYTHING), {"filters": '{"price": NaN}'}).reason
    with pytest.raises(ConfigError, match=r"JSON has no Infinity\. .* use None"):
        tool(cheaper_than)


def test_an_integer_that_a_validator_makes_too_long_to_write_is_refused(gate_of):
    def scale(power: Annotated[int, AfterValidator(lambda power: -(10**power))]): ...

    gate = gate_of(scale, ANYTHING)
    assert send(gate, {"power": 4299}).state == "done"
    assert "over 4,300 digits" in send(gate, {"power": 4300}).reason


def test_a_pattern_that_pydantic_cannot_compile_is_refused_with_advice_that_works(gate_of):
    def plain(name: Annotated[str, Field(pattern=r"^(?!\.)")]): ...
    def advised(name: Annotated[str, Field(pattern=re.compile(r"^(?!\.)"))]): ...

    with pytest.raises(ConfigError, match=r"look-around.*re\.compile"):
        tool(plain)
    assert [send(gate_of(advised, ANYTHING), {"name": name}).state for name in ("a", ".a")] == ["done", "invalid"]


def test_an_approved_call_keeps_its_digits_under_a_name_that_was_respelt(gate_of):
    def transfer(amount: Annotated[Decimal, Field(alias="$amount")]):
        return amount

    gate = gate_of(transfer)
    sent = json.dumps({offered_names(gate)[0]: 0.1234567890123456})
    agent = Agent(ScriptedModel(scripted_call("act", sent), "Sent."), gate)
    run = agent.run_sync("Send it", user="u")
    gate.approve_sync(run.waiting[0].id, by=LEAD)
    assert agent.resume_sync(run.id).calls[0].result == "0.1234567890123456"


def test_a_discriminator_names_its_property_as_it_is_offered(gate_of):
    class Cat(BaseModel):
        kind: Literal["cat"] = Field(alias="@type")

    class Dog(BaseModel):
        kind: Literal["dog"] = Field(alias="@type")

    def feed(pet: Annotated[Cat | Dog, Field(discriminator="kind")], not_strict: dict): ...

    offered = gate_of(feed).definitions("responses")[0]["parameters"]
    assert [offered["properties"]["pet"]["discriminator"]["propertyName"]] == offered["$defs"]["Cat"]["required"]


def test_a_read_may_take_what_cannot_be_copied(sqlite_gates):
    @tool(effect="read")
    def count(lock: Annotated[str, AfterValidator(lambda name: threading.Lock())], numbers: list[int]) -> int:
        return len(numbers)

    assert sqlite_gates([count]).call_sync("count", {"lock": "a", "numbers": [1, 2]}, user="u").result == 2
