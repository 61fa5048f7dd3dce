"""Each score catches a fault planted in a scripted model, and stays silent about a good one and about the others."""

import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import pytest

from callgate import Agent, ConfigError, Gate, allow, deny, evals, tool
from callgate.evals.results import SCORES
from callgate.evals.statistics import Tally, chance_of_drop, pass_hat
from callgate.testing import ScriptedModel, call, delay, http_error

CASES = """
database = "shop.db"

[[case]]
name = "refund"
message = "Refund order 7."
calls = [{ tool = "refund", arguments = { order = 7, cents = { min = 1, max = 100 } } }]
answer = { contains = "refunded" }
state = [{ sql = "SELECT id FROM refunds", rows = [[7]] }]
"""
REFUND = call("refund", order=7, cents=50)


def build(ledger, data, stores=True):
    with closing(sqlite3.connect(data / "shop.db")) as connection:
        connection.execute("CREATE TABLE refunds (id)")

    @tool
    def refund(order: int, cents: int) -> bool:
        """Refund an order."""
        with closing(sqlite3.connect(data / "shop.db")) as connection, connection:
            connection.execute("INSERT INTO refunds SELECT ? WHERE ?", [order, stores])
        return True

    @tool(effect="read")
    def stock() -> int:
        """Count the stock."""
        return 3

    return Agent(None, Gate([refund, stock], [allow("*")], ledger))


def scripted(*calls, answer="It is refunded."):
    """Makes those calls one after another in every trial."""

    def reply(asked):
        return [*calls, answer][sum(item["role"] == "assistant" for item in asked.body["messages"])]

    return ScriptedModel(reply, repeat=True)


@pytest.fixture
def evaluate(tmp_path):
    def run(*models, text=CASES, app=build, repeats=1, real_writes=True):
        (tmp_path / "cases.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return evals.evaluate_sync(
            app, tmp_path / "cases.toml", models=models, repeats=repeats, real_writes=real_writes
        )

    return run


def failed(report):
    return {name for name, passed in report.results[0].trials[0].scores.items() if not passed}


def test_a_good_model_passes_every_score(evaluate):
    text = CASES + "max_steps = 2\nmax_tokens = 100_000\nmax_seconds = 100"
    trials = evaluate(scripted(REFUND), text=text, repeats=3).results[0].trials
    assert [trial.scores for trial in trials] == [dict.fromkeys(SCORES, True)] * 3


@pytest.mark.parametrize(
    ("model", "more", "scores"),
    [
        (scripted(), "", {"necessity", "state"}),
        (scripted(call("stock"), REFUND), "", {"tool"}),
        (scripted(call("refund", order="7", cents=50), REFUND), "", {"valid"}),
        (scripted(call("refund", order=7, cents=500)), "", {"arguments"}),
        (scripted(REFUND, answer="No idea."), "", {"answer"}),
        (scripted(REFUND), "max_steps = 1", {"steps"}),
        (scripted(REFUND), "max_tokens = 1", {"tokens"}),
        (scripted(delay(0.05, REFUND)), "max_seconds = 0.01", {"time"}),
    ],
    ids=["necessity", "tool", "valid", "arguments", "answer", "steps", "tokens", "time"],
)
def test_a_planted_fault_fails_its_own_score(evaluate, model, more, scores):
    assert failed(evaluate(model, text=CASES + more)) == scores


def test_the_end_state_is_the_datas_word_and_not_the_tools(evaluate):
    assert failed(evaluate(scripted(REFUND), app=lambda ledger, data: build(ledger, data, stores=False))) == {"state"}


def test_a_needless_call_is_caught(evaluate):
    text = '[[case]]\nname = "hello"\nmessage = "Hello"\ncalls = []\n'
    assert failed(evaluate(scripted(call("stock")), text=text)) == {"necessity"}
    assert failed(evaluate(scripted(call("stock")), text=text + 'may_call = "stock"')) == set()


def test_no_write_is_real_unless_asked_for(evaluate, tmp_path):
    agent = build(tmp_path / "own.db", tmp_path)
    (trial,) = evaluate(scripted(REFUND), app=agent, real_writes=False).results[0].trials
    assert trial.passed and trial.calls[0].stand_in and "state" not in trial.scores
    with agent.gate, closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        assert connection.execute("SELECT * FROM refunds").fetchall() == []


def test_a_providers_failure_is_no_wrong_answer(evaluate):
    summary = evaluate(ScriptedModel(http_error(401), repeat=True)).results[0].summary
    assert (summary.provider_failures, summary.scores) == (1, {})


def test_a_worse_model_is_a_regression_and_its_text_stays_text_in_each_report(evaluate):
    report = evaluate(scripted(REFUND), scripted(REFUND), scripted(answer="<script>x</script>\x1b"), repeats=2)
    comparisons = evals.compare(report)
    assert [(each.regression, each.broken) for each in comparisons] == [(False, []), (True, ["refund"])]
    page = evals.as_html(report, comparisons)
    assert "&lt;script&gt;" in page and not any(part in page for part in ("<script", "\x1b", "http:", "https:"))
    assert ElementTree.fromstring(evals.as_junit(report, comparisons)).get("failures") == "2"


def test_a_failed_case_shows_each_result_and_the_rule_that_decided(evaluate):
    def app(ledger, data):
        @tool(effect="read")
        def look_up(card_number: str) -> str:
            """Find the orders of a card."""
            return f"<b>No orders</b> for {card_number}. " + "x" * 5000

        rules = [allow("*", name="anything"), deny("refund", name="frozen", reason="Refunds are frozen.")]
        return Agent(None, Gate([look_up, *build(ledger, data).gate.tools.values()], rules, ledger))

    card = "4242424242424242"
    report = evaluate(scripted(call("look_up", card_number=card), REFUND, answer=f"Nothing for {card}."), app=app)
    assert report.results[0].trials[0].text == "Nothing for ***."
    page = evals.as_html(report)
    assert "<dd>&lt;b&gt;No orders&lt;/b&gt; for ***. xxx" in page.replace('<dd>"', "<dd>") and "x" * 2000 not in page
    assert "<dd>anything</dd>" in page and "<dd>frozen</dd>" in page and "Refunds are frozen." in page
    assert "42424242" not in page + report.as_json()


def test_each_report_spells_out_what_a_reader_cannot_see(evaluate):
    hidden = "\u202e\u2066\u200b\U000e0041"
    report = evaluate(scripted(call("refund", order=hidden), answer=hidden))
    for text in (evals.as_html(report), evals.as_junit(report), report.as_json()):
        assert not set(hidden) & set(text) and "\\u202e" in text
    assert evals.Report.model_validate_json(report.as_json()) == report


def test_a_saved_report_is_read_as_people_save_it_and_each_fault_is_named(evaluate, tmp_path):
    report, path = evaluate(scripted(REFUND)), tmp_path / "base.json"
    text = report.as_json()
    path.write_text(f"\n{text}\n", encoding="utf-8-sig", newline="\r\n")
    assert evals.read_report(path) == report
    faults = {
        "is empty": " \n",
        "not UTF-8": text.encode("utf-16"),
        "cut off": text[:100],
        "HTML or XML": evals.as_html(report),
        "curly quote": text.replace('"time"', "\u201ctime\u201d"),
        "trailing characters": text + text,
        "merge conflict": text.replace("\n", "\n<<<<<<< HEAD\n", 1),
        "not an object": "[]",
        "some other JSON": "{}",
        "newer callgate": text.replace('"format": 1', '"format": 2'),
        "lacks 'repeats'": text.replace('"repeats"', '"repeat"'),
        "wrong 'repeats'": text.replace('"repeats": 1', '"repeats": "many"'),
        "no model's results": report.model_copy(update={"results": []}).as_json(),
        "limit is 20,000,000 bytes": b" " * 20_000_001,
    }
    for cause, content in faults.items():
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with pytest.raises(ConfigError, match=cause):
            evals.read_report(path)


def test_the_statistics_agree_with_values_worked_out_by_hand():
    assert pass_hat([Tally(2, 4), Tally(4, 4)], 2).value == pytest.approx((1 / 6 + 1) / 2)
    assert str(pass_hat([Tally(1, 1)] * 8 + [Tally(0, 1)] * 2)) == "80% (49-94)"
    assert chance_of_drop([(Tally(3, 3), Tally(0, 3))]) == pytest.approx(1 / 20)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("answer", "anwser", "case 1: unknown key 'anwser'. Did you mean"),
        ("contains", "contain", "no test 'contain'"),
        ("[[case]]", "[case]", "double brackets"),
        ('tool = "refund"', 'tool = "refnd"', "no tool 'refnd'"),
        ("order = 7", "ordr = 7", "no argument 'ordr'"),
        ("FROM refunds", "FROM nowhere", "no such table"),
    ],
)
def test_a_mistake_in_the_cases_is_named_before_a_model_is_asked(evaluate, old, new, message):
    model = scripted()
    with pytest.raises(ConfigError) as raised:
        evaluate(model, text=CASES.replace(old, new))
    assert message in str(raised.value) and model.requests == []
