"""Against real providers: CALLGATE_LIVE_MODELS="openai:NAME anthropic:NAME" pytest -m live"""

import os
from typing import Annotated

import pytest
from people import APPROVER
from pydantic import Field

import callgate

MODELS = os.environ.get("CALLGATE_LIVE_MODELS", os.environ.get("CALLGATE_MODEL", "")).replace(",", " ").split()
pytestmark = [pytest.mark.live, pytest.mark.parametrize("model", MODELS)]


@pytest.fixture
def orders():
    return []


@pytest.fixture
def gate(tmp_path, orders):
    @callgate.tool(effect="read")
    def count_stock(item: str, shelf: Annotated[int, Field(ge=1, le=9)] = 1) -> int:
        """How many of an item are in stock."""
        return 417

    @callgate.tool(effect="write")
    def order_more(item: str, amount: int) -> bool:
        """Order more of an item."""
        orders.append(amount)
        return True

    with callgate.Gate([count_stock, order_more], ledger=f"sqlite:///{tmp_path}/ledger.db") as gate:
        yield gate


async def test_a_read_and_a_second_message_under_new_instructions(model, gate):
    run = await callgate.Agent(model, gate).run("How many pens are in stock?", user="u1", conversation="c1")
    assert (run.status, run.calls[0].state) == ("done", "done"), run.reason
    assert "417" in run.text
    agent = callgate.Agent(model, gate, instructions="Answer in digits.")
    again = await agent.run("Say that number again.", user="u1", conversation="c1")
    assert again.status == "done" and "417" in again.text, again.reason


async def test_a_write_waits_and_runs_once(model, gate, orders):
    agent = callgate.Agent(model, gate, instructions="Use the tools. Don't ask for confirmation.")
    run = await agent.run("Order 12 more pens.", user="u1")
    assert (run.status, orders) == ("waiting", []), run.reason
    await gate.approve(run.waiting[0].id, by=APPROVER)
    assert ((await agent.resume(run.id)).status, orders) == ("done", [12])


async def test_a_stream(model, gate):
    stream = callgate.Agent(model, gate).stream("How many pens are in stock?", user="u1")
    events = [event async for event in stream]
    run = events[-1]
    assert len(events) > 3 and run.status == "done" and "417" in run.text, run.reason
