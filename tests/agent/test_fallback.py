"""Fallback models, all of them scripted."""

import json
import time

import pytest

from callgate import Agent, Budget, ConfigError, Model, allow, tool
from callgate.testing import FakeProvider, ScriptedModel, broken, call, delay, http_error

DOWN = http_error(503, "Overloaded.")


@tool
def pay(cents: int) -> int:
    return cents


def named(provider, name, api="chat", **options):
    prefix, path = ("anthropic", "") if api == "anthropic" else ("chat", "/v1")
    return Model(f"{prefix}:{name}", base_url=provider.url + path, api_key="none", **{"retries": 0, **options})


def test_a_step_moves_to_the_next_model_after_its_retries_and_no_write_runs_again(gates):
    gate, limited = gates([pay], [allow("pay")]), http_error(429, headers={"retry-after": "0"})
    with (
        FakeProvider(call("pay", cents=5), limited, limited, "Anything else?", reasoning=True) as one,
        FakeProvider(call("pay", cents=5), "Paid.") as other,
    ):
        models = [named(one, "first", "anthropic", retries=1), named(other, "second")]
        run = Agent(models, gate).run_sync("Pay 5.", user="u1", conversation="c")
    assert (run.status, run.error, [each.state for each in run.calls]) == ("done", None, ["done", "repeat"])
    assert (len(one.requests), len(other.requests), one.refused, other.refused) == (4, 1, [], [])
    replies = [message["model"] for message in gate.history_sync("c", "u1") if message["role"] == "assistant"]
    assert replies == ["first", "second", "first"]
    assert gate.get_run_sync(run.id).as_dict()["model"] == "first"


def test_a_run_fails_with_what_each_model_said_and_can_be_resumed(sqlite_gates):
    first, second = ScriptedModel(DOWN, "Hello."), ScriptedModel(http_error(529, "Busy."), api="anthropic")
    agent = Agent([first, second], sqlite_gates([]))
    run = agent.run_sync("Hi", user="u1")
    assert (run.status, run.error, run.model) == ("failed", "transient", None)
    assert "Overloaded." in run.reason
    assert "Busy." in run.reason
    assert agent.gate.get_run_sync(run.id).error == "transient"
    run = agent.resume_sync(run.id)
    assert (run.text, run.error) == ("Hello.", None)


@pytest.mark.parametrize(
    ("error", "kind"),
    [(http_error(401), "rejected"), (http_error(403, code="misalignment_policy_violation"), "halt")],
)
def test_a_refusal_by_the_first_model_is_not_taken_to_another(sqlite_gates, error, kind):
    second = ScriptedModel("Hello.")
    run = Agent([ScriptedModel(error), second], sqlite_gates([])).run_sync("Hi", user="u1")
    assert (run.error, second.requests) == (kind, [])


def test_a_fallback_that_refuses_leaves_the_step_to_the_one_after_it(sqlite_gates):
    models = [ScriptedModel(DOWN), ScriptedModel(http_error(401)), ScriptedModel("Hello.")]
    assert Agent(models, sqlite_gates([])).run_sync("Hi", user="u1").text == "Hello."


def test_a_model_that_keeps_failing_is_passed_over_for_a_while(sqlite_gates, monkeypatch):
    first, second = ScriptedModel(*[DOWN] * 4, "Back.", repeat=True), ScriptedModel("Second.", repeat=True)
    agent, clock = Agent([first, second], sqlite_gates([])), time.monotonic

    def answers(count, seconds_ahead):
        monkeypatch.setattr(time, "monotonic", lambda: clock() + seconds_ahead)
        return {agent.run_sync("Hi", user="u1").text for _ in range(count)}, len(first.requests)

    assert answers(6, 0) == ({"Second."}, 3)
    assert answers(3, 31) == ({"Second."}, 4)
    assert answers(2, 62) == ({"Back."}, 6)


def test_a_model_that_is_passed_over_is_still_asked_when_the_others_fail(sqlite_gates):
    first, second = ScriptedModel(*[DOWN] * 3, "First."), ScriptedModel(*["Second."] * 3, DOWN)
    agent = Agent([first, second], sqlite_gates([]))
    assert [agent.run_sync("Hi", user="u1").text for _ in range(4)] == [*["Second."] * 3, "First."]


def test_a_failed_try_of_another_format_leaves_the_history_as_the_fallback_wrote_it(sqlite_gates):
    first = ScriptedModel(DOWN, repeat=True)
    second = ScriptedModel(call("pay", cents=5), "Paid.", api="anthropic", reasoning=True)
    assert Agent([first, second], sqlite_gates([pay], [allow("pay")])).run_sync("Pay.", user="u1").text == "Paid."
    assert '"thinking"' in json.dumps(second.requests[-1])
    assert not second.refused


def test_a_model_that_hangs_leaves_half_of_the_time_to_the_next(sqlite_gates):
    agent = Agent(
        [ScriptedModel(delay(60, "Late.")), ScriptedModel("Hello.")], sqlite_gates([]), budget=Budget(seconds=4)
    )
    assert agent.run_sync("Hi", user="u1").text == "Hello."


def test_text_that_the_user_has_seen_is_not_followed_by_another_models(sqlite_gates):
    second = ScriptedModel("Hello.")
    *_, run = Agent([ScriptedModel(broken("Half of it")), second], sqlite_gates([])).stream_sync("Hi", user="u1")
    assert (run.status, run.error, second.requests) == ("failed", "transient", [])


def test_a_faulty_fallback_shows_at_the_first_run(sqlite_gates):
    gate = sqlite_gates([])
    with pytest.raises(ConfigError, match="ANTHROPIC_API_KEY"):
        Agent([ScriptedModel("Hello."), "anthropic:NAME"], gate).run_sync("Hi", user="u1")
    with pytest.raises(ConfigError, match="at least one model"):
        Agent([], gate)
