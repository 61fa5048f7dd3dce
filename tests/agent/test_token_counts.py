"""Every request to a scripted model counts toward a quota."""

import pytest

from callgate import Agent, Router, quota, tool
from callgate.gate.gate import runtime_of
from callgate.testing import ScriptedModel, broken, call, http_error


@tool(effect="read")
def weather() -> int:
    """Give the temperature."""
    return 21


@tool(effect="read")
def news() -> int:
    """Count today's news."""
    return 3


def costing(tokens, text):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return {"choices": [choice], "usage": {"prompt_tokens": tokens, "completion_tokens": 0}}


def recorded(gate):
    sql = "SELECT model, input_tokens + output_tokens FROM callgate_tokens"
    return runtime_of(gate).ledger.read_blocking(lambda tx: tx.tuples(sql))


def test_the_routers_requests_count_once_each_and_are_not_sent_past_the_quota(gates):
    gate, picker = gates([weather, news], [quota(tokens=20_000)]), ScriptedModel(costing(10_000, "[]"), repeat=True)
    model = ScriptedModel(call("find_tools", query="news"), "Never asked.")
    agent = Agent(model, gate, router=Router([weather, news], model=picker))
    run = agent.run_sync("Any news?", user="u1")
    assert (run.status, run.error, len(picker.requests), len(model.requests)) == ("stopped", None, 2, 1)
    assert 20_000 < run.usage.total_tokens == sum(tokens for _, tokens in recorded(gate)) < 21_000
    assert agent.run_sync("Any news?", user="u1").status == "stopped"
    assert (len(picker.requests), len(model.requests)) == (2, 1)


def test_a_summary_counts_and_can_spend_the_quota(sqlite_gates):
    too_long = http_error(400, code="context_length_exceeded")
    model = ScriptedModel(*[costing(1, "x" * 900)] * 3, too_long, costing(5_000, "A summary."))
    agent = Agent(model, sqlite_gates([], [quota(tokens=1_000)]))
    runs = [agent.run_sync("Go on.", user="u1", conversation="c") for _ in range(4)]
    assert (runs[-1].status, runs[-1].usage.total_tokens, len(model.requests)) == ("stopped", 5_000, 5)


@pytest.mark.parametrize("reply", [costing(0, "word " * 100), broken("word " * 100)])
def test_a_reply_with_no_count_is_estimated_so_that_it_is_not_free(sqlite_gates, reply):
    agent = Agent(ScriptedModel(reply), sqlite_gates([], [quota(tokens=100)]))
    *_, run = agent.stream_sync("Write.", user="u1")
    assert run.usage.total_tokens == 0
    assert [model for model, _ in recorded(agent.gate)] == ["scripted (estimated)"]
    assert agent.run_sync("Again.", user="u1").status == "stopped"
