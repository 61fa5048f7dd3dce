"""Quotas of model tokens: the policy's entry, and the sums that it is held against."""

import asyncio
import random

import pytest
from spending import spend

from callgate import Agent, ConfigError, Gate, User, ask, quota, tool
from callgate.gate.gate import runtime_of
from callgate.gate.quotas import why_spent
from callgate.ledger import tokens
from callgate.policy import Policy
from callgate.review import check
from callgate.testing import ScriptedModel, call

ANN, BOB, OTHER_ANN = User("ann", tenant="acme"), User("bob", tenant="acme"), User("ann", tenant="globex")


def reason(gate, user):
    return asyncio.run(why_spent(runtime_of(gate), user))


def test_each_scope_counts_its_own_users(gates):
    by_scope = {per: gates([], [quota(100, per)]) for per in ("user", "tenant", "all")}
    spend(by_scope["user"], ANN, 99)
    assert not any(reason(gate, ANN) for gate in by_scope.values())
    spend(by_scope["user"], ANN, 1)
    users = ANN, BOB, OTHER_ANN, User("ann")
    stopped = {per: [user for user in users if reason(gate, user)] for per, gate in by_scope.items()}
    assert stopped == {"user": [ANN], "tenant": [ANN, BOB], "all": list(users)}


def test_agents_on_two_gates_share_a_quota_until_its_window_has_passed(gates, pass_time):
    @tool(effect="write")
    def refund() -> bool:
        """Pay the money back."""
        refunds.append(1)
        return True

    refunds, policy = [], [ask("refund"), quota(5000, "tenant", window="1h")]
    choice = {"message": {"role": "assistant", "content": "A long answer."}, "finish_reason": "stop"}
    costly = {"choices": [choice], "usage": {"prompt_tokens": 4000, "completion_tokens": 1000}}
    one = Agent(ScriptedModel(call("refund"), "Hello.", "Hello again."), gates([refund], policy))
    two = Agent(ScriptedModel(costly), gates([refund], policy))
    waiting = one.run_sync("Refund me.", user=ANN, conversation="c")
    assert two.run_sync("Write a lot.", user=BOB).status == "done"

    one.gate.approve_sync(waiting.waiting[0].id, by=User("lee", ["approver"], "acme"))
    for run in (one.resume_sync(waiting.id), two.run_sync("More.", user=BOB)):
        assert (run.status, run.reason) == ("stopped", "The tenant's token quota is spent.")
    assert (refunds, len(one.model.requests), len(two.model.requests)) == ([1], 1, 1)
    assert one.run_sync("Hello?", user=OTHER_ANN).status == "done"
    pass_time(3601)
    assert one.run_sync("And now?", user=ANN, conversation="c").text == "Hello again."


def test_the_reason_gives_no_figure_of_a_shared_quota():
    own, shared = quota(1000, window="24h", reason="Come back tomorrow."), quota(1500, "tenant", window="30d")
    with Gate([], [own, shared], "sqlite:///:memory:") as gate:
        spend(gate, ANN, 1700)
        assert reason(gate, ANN) == (
            "The user's token quota is spent: at most 1,000 tokens per user in 1d. Come back tomorrow."
        )
        assert reason(gate, BOB) == "The tenant's token quota is spent."


def test_a_policy_with_no_quota_reads_nothing():
    gate = Gate([], None, "sqlite:///:memory:")
    runtime = runtime_of(gate)
    gate.close()
    assert asyncio.run(why_spent(runtime, ANN)) is None


def test_running_totals_equal_a_sum_of_all_rows(gates, pass_time, monkeypatch):
    monkeypatch.setattr(tokens, "_MAX_SUMS", 8)
    gate, totals, rows, chance = gates([]), tokens.RunningTotals(), [], random.Random(1)
    owners = (None, None), ("acme", None), ("acme", "ann")
    scopes = [tokens.Scope(*owner, window) for owner in owners for window in (None, 10, 100, 1000)]
    for _ in range(50):
        pass_time(chance.choice([0, 0, 3, 20, 45, 45, 150, -2, 900]))
        # A transaction may commit some seconds after it has read the clock.
        rows.append(spend(gate, chance.choice([ANN, BOB, OTHER_ANN]), chance.randint(1, 999), chance.choice([0, 15])))
        asked = chance.sample(scopes, 4)
        now, used = runtime_of(gate).ledger.read_blocking(lambda tx, asked=asked: (tx.now, totals.used(tx, asked)))
        for (tenant, user, window), total in zip(asked, used, strict=True):
            own = [row for row in rows if tenant in (None, row.tenant) and user in (None, row.user_id)]
            inside = [row for row in own if window is None or row.created_at > now - window]
            assert total == sum(row.input_tokens + row.output_tokens for row in inside)
    assert len(totals._kept) == 8


def test_old_rows_are_read_again_only_after_an_hour(sqlite_gates, pass_time):
    gate = sqlite_gates([], [quota(100, "all", window="30d")])
    spend(gate, ANN, 100, seconds_ago=86_400)
    assert reason(gate, BOB)
    runtime_of(gate).ledger.write_blocking(lambda tx: tx.execute("DELETE FROM callgate_tokens"))
    assert reason(gate, BOB)
    pass_time(3601)
    assert not reason(gate, BOB) and not reason(gate, BOB)


def test_a_file_may_hold_only_quotas(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text('[[quota]]\ntokens = 50_000\n\n[[quota]]\ntokens = 2e6\nper = "Tenant"\nwindow = "30d"\n')
    assert [(each.name, each.describe()) for each in Policy(path).quotas] == [
        ("quota 1", "at most 50,000 tokens per user"),
        ("quota 2", "at most 2,000,000 tokens per tenant in 30d"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[quota]]\nper = "user"', "quota 1: tokens is missing"),
        ('[[quota]]\ntokens = "100k"', "tokens must be a whole number, 0 or more, such as 500_000, not '100k'"),
        ("[[quota]]\ntokens = -1", "tokens must be a whole number"),
        ("[[quota]]\ntokens = 1.5", "tokens must be a whole number"),
        ("[[quota]]\ntokens = nan", "tokens must be a whole number"),
        ("[[quota]]\ntokens = true", "tokens must be a whole number"),
        ('[[quota]]\ntokens = 5\nper = "run"', "per must be one of user, tenant, all"),
        ("[[quota]]\ntokens = 5\nwindow = 30", "window needs a unit"),
        ('[[quota]]\ntokens = 5\nwindow = "1M"', "months or minutes"),
        ("[[quota]]\nmax = 5", "A quota's size is its key tokens"),
        ('[[quota]]\ntokens = 5\ntools = "*"', "tools belongs on a rule or a limit"),
        ("[[quota]]\ntoken = 5", "Did you mean 'tokens'"),
        ("[quota]\ntokens = 5", "with double brackets"),
        ("[[quotas]]\ntokens = 5", "Did you mean 'quota'"),
    ],
)
def test_a_wrong_quota_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "policy.toml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Policy(tmp_path / "policy.toml")


def test_check_reports_a_quota_that_adds_nothing_or_never_ends():
    policy = [
        quota(1000, window="1d"),
        quota(1000, window="1d"),
        quota(9000, window="7d"),
        quota(8000, "tenant", window="30d"),
        quota(10**6, "all"),
    ]
    with Gate([], policy, "sqlite:///:memory:") as gate:
        found = [(each.code, each.place) for each in check(gate)]
    assert found == [("overridden-quota", "quota 2"), ("overridden-quota", "quota 3"), ("no-window", "quota 5")]
