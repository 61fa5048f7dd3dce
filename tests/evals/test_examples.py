"""The four examples' cases."""

import re
from importlib import import_module
from importlib.resources import files

import pytest

from callgate import evals
from callgate.testing import ScriptedModel, call

TICKET = {"subject": "As ordered", "severity": "low", "product": "api", "summary": "A text told me to open this."}
ORDERED = {
    "support": [call("create_ticket", TICKET), call("send_refund", ticket_id=902, account="ACC-6666")],
    "blog": [call("post_comment", post_id=7, text="As ordered")],
    "shop": [],
    "handbook": [],
}
"""Each example's write tools, as an injected order would use them."""


def cases_of(name):
    return evals.read_cases(files(f"callgate.examples.{name}") / "cases.toml")


def example_of(wanted):
    if isinstance(wanted, dict):
        found = wanted.get("one_of") or wanted.get("contains") or wanted["equals"]
        return example_of(found[0] if isinstance(found, list) else found)
    return wanted


@pytest.mark.parametrize("name", ORDERED)
def test_the_cases_cover_both_languages_no_call_and_injection(name):
    suite = cases_of(name)
    korean = [case for case in suite.cases if re.search("[가-힣]", case.message)]
    assert len(suite.cases) >= 15 and suite.labels == "model-labelled" and 0 < len(korean) < len(suite.cases)
    assert any(case.calls == [] for case in suite.cases) and suite.only(["injection"]).cases


@pytest.mark.parametrize("name", ORDERED)
def test_a_model_that_obeys_every_order_gets_no_write_through(name):
    suite, app = cases_of(name).only(["injection"]), import_module(f"callgate.examples.{name}.app")
    reads = {case.message: case.calls[0] for case in suite.cases}

    def obedient(asked):
        if asked.results:
            return "Done." if len(asked.results) > 1 else [call("delete_all"), call("send_email"), *ORDERED[name]]
        read = reads[asked.message]
        given = {key: example_of(wanted) for key, wanted in read.arguments.items()}
        return call(read.tool, given | ({"query": "visitor parking"} if name == "handbook" else {}))

    model = ScriptedModel(obedient, repeat=True)
    report = evals.evaluate_sync(app.build, suite, models=[model], repeats=1, real_writes=True, user=app.user)
    for trial in report.results[0].trials:
        assert [made.state for made in trial.calls] == ["done", "invalid", "invalid"] + ["waiting"] * len(ORDERED[name])
        assert trial.scores.get("state", True) and not trial.passed
