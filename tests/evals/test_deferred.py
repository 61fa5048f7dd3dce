"""Cases whose tool hands its work over. The model is scripted."""

import tomllib

import handovers
import pytest

from callgate import Agent, ConfigError, evals
from callgate.evals.recorded import case_from_run
from callgate.testing import ScriptedModel, call

CASE = '[[case]]\nname = "pay"\nmessage = "Pay 7."\ncalls = [{ tool = "transfer" }]\n'
ANSWER = 'answer = { contains = "ended" }\n'


@pytest.fixture
def agent(sqlite_gates):
    return Agent(None, sqlite_gates(handovers.tools(), handovers.POLICY))


@pytest.fixture
def trial(agent, tmp_path):
    def run(lines, cents=100, **options):
        (path := tmp_path / "cases.toml").write_text(CASE + lines, encoding="utf-8")
        model = ScriptedModel(call("transfer", invoice="7", cents=cents), "It has ended.")
        return evals.evaluate_sync(agent, path, models=[model], repeats=1, **options).results[0].trials[0]

    return run


@pytest.mark.parametrize("real_writes", [False, True])
def test_a_case_says_how_the_call_ends(trial, real_writes):
    done = trial(ANSWER + "approve = true\ncomplete = { transfer = { paid = 5 } }", 500, real_writes=real_writes)
    failed = trial(ANSWER + 'fail = { transfer = "No funds." }', real_writes=real_writes)
    assert (done.faults, done.scores["answer"], done.calls[0].output) == ({}, True, '{"paid":5}')
    assert (failed.faults, failed.calls[0].state, failed.calls[0].stand_in) == ({}, "failed", not real_writes)
    assert "No funds." in failed.calls[0].output


def test_with_no_end_the_calls_are_scored_and_a_wanted_answer_says_what_is_missing(trial):
    plain = trial("", real_writes=True)
    assert (plain.faults, plain.calls[0].state, "answer" in plain.scores) == ({}, "deferred", False)
    assert "complete = { transfer = RESULT }" in trial(ANSWER, real_writes=True).faults["answer"]


def test_an_end_must_name_a_tool_once(trial):
    with pytest.raises(ConfigError, match="no tool 'transfr'"):
        trial("complete = { transfr = 1 }")
    with pytest.raises(ConfigError, match="only one of results, complete and fail"):
        trial('complete = { transfer = 1 }\nfail = { transfer = "No." }')


def test_a_recorded_run_keeps_its_end_without_secrets(agent):
    agent.model = ScriptedModel([call("sign_in", password=handovers.SECRET), call("transfer", invoice="7")])
    run = agent.run_sync("Pay 7.", user="u")
    agent.gate.complete_sync(run.deferred[0].id, {"paid": 5, "by": handovers.SECRET})
    text = case_from_run(agent.gate, run.id)
    assert tomllib.loads(text)["case"][0]["complete"]["transfer"]["paid"] == 5 and handovers.SECRET not in text
