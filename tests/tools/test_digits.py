"""A number arrives with the digits that were sent, or the call is refused with advice that works."""

import json
import random
from decimal import Decimal

import pytest
from pydantic import BaseModel

from callgate import Gate, Tool, User, limit, tool
from callgate.adapters.base import read_strictly
from callgate.models import CODECS
from callgate.models.payload import load


class Line(BaseModel):
    price: Decimal


@tool(effect="read")
def echo(
    whole: int | None = None,
    exact: Decimal | None = None,
    near: float | None = None,
    lines: list[Line] | None = None,
    pair: tuple[float, int] | None = None,
):
    return str(next(value for value in (whole, exact, near, lines, pair) if value is not None))


SCHEMA = {"type": "object", "properties": {"whole": {"type": "integer"}}}
by_schema = Tool.from_schema("by_schema", "", SCHEMA, lambda given, ctx: str(given["whole"]), effect="read")


@pytest.fixture(scope="module")
def send():
    with Gate([echo, by_schema], [limit("*", 10**9, window="1m")], "sqlite://") as gate:
        yield lambda arguments, name="echo": gate.call_sync(name, arguments, user="u")


@pytest.mark.parametrize(
    ("name", "sent", "got"),
    [
        ("whole", "1234567890123456789.0", "1234567890123456789"),
        ("whole", "1.5e18", "1500000000000000000"),
        ("exact", "1.234567890123457e18", "1234567890123457000"),
        ("whole", "123456789012345678901234567890.00", "123456789012345678901234567890"),
        ("whole", "0.000000000000000000", "0"),
        ("exact", "0.30000000000000004", "0.30000000000000004"),
        ("exact", '"2.123456789012345678"', "2.123456789012345678"),
        ("near", "0.1", "0.1"),
        ("near", "3.141592653589793238", "3.141592653589793"),
        ("near", "1e-99999999999999999999999", "0.0"),
        ("pair", "[3.141592653589793238, 1]", "(3.141592653589793, 1)"),
    ],
)
def test_a_number_that_can_be_kept_arrives(send, name, sent, got):
    assert send(f'{{"{name}": {sent}}}').result == got


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ('{"exact": 2.123456789012345678}', "exact: has more digits than a JSON number keeps. Send it as a string"),
        ('{"exact": 1e-400}', "as a string"),
        ('{"lines": [{"price": 1.000000000000000001}]}', "lines[0].price: has more digits"),
        ('{"whole": 1.0000000000000000001}', "whole: must be an integer, written in full"),
        ('{"whole": 1.234567890123457e18}', "whole: must be an integer, written in full"),
        ('{"pair": [1, 1.0000000000000000001]}', "pair[1]: must be an integer"),
        (read_strictly('{"exact": 1.000000000000000001}'), "as a string"),
        ({"whole": 1234567890123456789.0}, "no decimal point"),
        ({"exact": 2.123456789012345678}, "as a string"),
    ],
)
def test_one_that_would_lose_digits_is_refused(send, arguments, advice):
    call = send(arguments)
    assert call.state == "invalid" and advice in call.reason


def test_so_is_one_under_a_name_that_was_respelt_for_the_provider(sqlite_gates):
    made = Tool.from_schema("top", "", {"properties": {"$top": {"type": "integer"}}}, lambda given, ctx: given)
    gate, (name,) = sqlite_gates([made]), made.offered_parameters["properties"]
    assert gate.call_sync("top", f'{{"{name}": 1.0000000000000000001}}', user="u").state == "invalid"
    waiting = gate.call_sync("top", f'{{"{name}": 1.0}}', user="u")
    changed = gate.approve_sync(waiting.id, by=User("lead", roles=["approver"]), arguments={"$top": 2})
    assert changed.arguments == {"$top": 2}


def numbers(count):
    chance = random.Random(0)
    for _ in range(count):
        whole = chance.randrange(10 ** chance.choice([1, 1, 9, 16, 19, 25]))
        fraction = "0" * chance.choice([0, 1, 18]) + str(chance.randrange(10 ** chance.choice([0, 0, 2, 9])))
        yield f"{chance.choice(['', '-'])}{whole}.{fraction}{chance.choice(['', '', 'e3', 'E+18', 'e-20'])}"


@pytest.mark.parametrize(("tool_name", "name"), [("echo", "whole"), ("echo", "exact"), ("by_schema", "whole")])
def test_no_integer_or_decimal_arrives_as_another_number(send, tool_name, name):
    states = set()
    for number in numbers(25):
        text, meant = f'{{"{name}": {number}}}', Decimal(number)
        # A float that was parsed elsewhere can show only by its length that it may have been rounded.
        parsed = Decimal(repr(float(number))).normalize()
        shows = parsed == meant or len(parsed.as_tuple().digits) > 15
        for arguments in [text, json.loads(text)] if shows else [text]:
            states.add((call := send(arguments, tool_name)).state)
            if call.state == "done":
                assert Decimal(call.result) == Decimal(str(call.arguments[name])) == meant
        if name == "exact" or meant == int(meant):
            assert Decimal(send({name: number if name == "exact" else int(meant)}, tool_name).result) == meant
    assert states == {"done", "invalid"}


@pytest.mark.parametrize(("name", "state"), [("exact", "invalid"), ("whole", "invalid"), ("near", "done")])
def test_the_digits_in_a_reply_of_anthropics_reach_the_gate(send, name, state):
    block = f'{{"type": "tool_use", "id": "t1", "name": "echo", "input": {{"{name}": 1.000000000000000001}}}}'
    body = load(f'{{"type": "message", "stop_reason": "tool_use", "content": [{block}]}}'.encode())
    reply = CODECS["anthropic"].decode(body)
    assert send(reply.calls[0].arguments).state == state
    assert CODECS["anthropic"].history_items(reply, ["t1"])[0]["content"][0]["input"] == {name: 1}
