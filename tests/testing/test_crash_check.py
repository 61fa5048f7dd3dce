"""The crash check that users get: it catches planted faults, and is silent otherwise."""

import itertools

import pytest
from faults.shop import append, lines

from callgate import (
    Agent,
    CallgateError,
    ConfigError,
    Context,
    Deferred,
    Gate,
    ToolError,
    User,
    allow,
    ask,
    confirm,
    tool,
)
from callgate.gate import history
from callgate.testing import ScriptedModel, call, check_crashes


def application(honours_key=False, ledger=None, policy=None, defers=False, **options):
    def make_agent(folder):
        @tool(**options)
        def refund(ctx: Context, order: int) -> int | Deferred:
            """Refund an order."""
            if not (honours_key and ctx.idempotency_key in lines(folder / "keys")):
                append(folder / "keys", ctx.idempotency_key)
                append(folder / "refunds", f"refund {order}")
            return Deferred() if defers else order

        model = ScriptedModel(call("refund", order=7), "Refunded.")
        return Agent(model, Gate([refund], [allow("refund")] if policy is None else policy, ledger))

    return make_agent


def check(make_agent, **options):
    return check_crashes(make_agent, "Refund order 7", effects=lambda folder: lines(folder / "refunds"), **options)


@pytest.fixture(autouse=True)
def _quick(tmp_path, monkeypatch):
    """Short leases, and the lazy imports done before any fork."""
    monkeypatch.setattr("callgate.testing.crash._LEASE_SECONDS", 0.2)
    agent = application(ledger=tmp_path / "used.db")(tmp_path)
    with agent.gate:
        agent.run_sync("Refund order 7", user="u")


def test_it_is_silent_about_a_sound_application():
    report = check(application(idempotent=True, honours_key=True))
    assert (report.kills, report.problems) == (8, [])


def test_the_user_confirms_and_several_people_approve():
    make_agent = application(policy=[confirm("refund"), ask("refund", count=2)])
    people = [User(name, ["approver"]) for name in ("kim", "lee")]
    report = check(make_agent, approver=people)
    assert report.kills > 8 and report.problems == []
    with pytest.raises(ConfigError, match="a list of as many people"):
        check(make_agent, approver=people[0])
    ticks = itertools.count()
    with pytest.raises(ConfigError, match=r"keeps asking again.*facts\.tick"):
        check(application(policy=[confirm("refund")], facts=lambda arguments, ctx: {"tick": next(ticks)}))


def test_it_follows_a_deferred_call_as_far_as_it_is_told_how_that_ends():
    def refuse(call):
        raise ToolError("The account is closed.")

    handed_over, failed = (check(application(defers=True), complete=complete) for complete in (None, refuse))
    assert handed_over.problems == failed.problems == [] and 0 < handed_over.kills < failed.kills
    completed = check(application(defers=True, idempotent=True), complete=lambda call: call.arguments["order"])
    assert completed.kills == failed.kills
    assert completed.problems == ["Killed before commit 3: repeated effect: 'refund 7' happened 2 times."]


def test_it_catches_an_idempotent_tool_that_ignores_its_key():
    problems = check(application(idempotent=True)).problems
    assert problems == ["Killed before commit 3: repeated effect: 'refund 7' happened 2 times."]


def test_it_catches_a_write_declared_as_a_read():
    problems = "\n".join(check(application(effect="read")).problems)
    assert "repeated effect: 'refund 7'" in problems
    assert "effect without a record" in problems


def test_it_catches_a_broken_history(monkeypatch):
    """The planted fault: a call whose outcome is unknown gets no result."""
    monkeypatch.setattr(history, "close_turn", lambda state: None)
    assert any("broken history: No result" in problem for problem in check(application()).problems)


def test_it_refuses_a_check_that_would_prove_nothing(tmp_path):
    with pytest.raises(ConfigError, match="no effect"):
        check(application(policy=[]))
    with pytest.raises(ConfigError, match="new ledger for each folder"):
        check(application(ledger=tmp_path / "used.db"))
    with pytest.raises(ConfigError, match="complete must be a plain function"):
        check(application(defers=True), complete="paid")
    with pytest.raises(ConfigError, match="must give an Agent"):
        check(lambda folder: None)
    with pytest.raises(CallgateError, match="ZeroDivisionError"):
        check(lambda folder: 1 / 0)
