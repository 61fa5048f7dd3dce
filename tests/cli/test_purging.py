"""Forgetting a user or a tenant, from the command line and from Python."""

import re
from pathlib import Path

import pytest

from callgate import Agent, ConfigError, NotFound, User, allow, ask, tool
from callgate.gate.gate import runtime_of
from callgate.ledger import audit
from callgate.testing import ScriptedModel, call, http_error

MINJI, JUN = User("minji", tenant="acme", email="CANARY@example.com", ip="CANARY"), User("jun", tenant="acme")
KIM, LEE = (User(name, ["approver"], "acme") for name in ("kim", "lee"))


@pytest.fixture
def bank():
    return ["CANARY-1"]


@pytest.fixture
def gate(gates, bank, ledger, monkeypatch):
    @tool(key=["order"], facts=lambda arguments, ctx: {"bank": bank[0]}, summary="{args.memo} to {facts.bank}")
    def pay(order: int, memo: str) -> str:
        """Pay."""
        return f"Paid {memo}"

    @tool
    def wire() -> bool:
        """Send money over a line that drops."""
        raise ConnectionError

    monkeypatch.setenv("CALLGATE_LEDGER", ledger)
    return gates([pay, wire], [ask("pay", count=2), allow("wire")])


def traces(gate):
    """Finds the marked text in any row of any table, and for SQLite in the bytes of its files too."""
    ledger = runtime_of(gate).ledger
    is_sqlite = ledger.url.startswith("sqlite")
    names = (
        "SELECT name FROM sqlite_master WHERE type = 'table'"
        if is_sqlite
        else "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    )
    rows = ledger.read_blocking(lambda tx: [tx.tuples(f"SELECT * FROM {name}") for (name,) in tx.tuples(names)])
    files = Path().glob("ledger.db*") if is_sqlite else ()
    return re.findall("(?i)canary.{0,30}", repr([rows, *(path.read_bytes() for path in files)]))


def test_nothing_that_a_user_wrote_is_left_and_the_record_stays_true(cli, gate, bank):
    model = ScriptedModel(call("pay", order=1, memo="CANARY memo"))
    agent, here = Agent(model, gate), {"user": MINJI, "conversation": "c"}
    run = agent.run_sync("CANARY message", **here)
    gate.mark_untrusted_sync("mail", user=MINJI, source="a mail from CANARY")
    after_mail = gate.call_sync("wire", {}, user=MINJI, conversation="mail")
    assert "CANARY" in gate.reject_sync(after_mail.id, KIM).asks[0].reason
    gate.call_sync("pay", {"order": 1, "memo": "CANARY memo"}, **here)
    changed = gate.approve_sync(run.waiting[0].id, KIM, "CANARY reason", arguments={"memo": "CANARY edit"})
    gate.approve_sync(changed.id, LEE, "CANARY reason")
    bank[0] = "CANARY-2"
    assert agent.resume_sync(run.id).waiting[0].changes
    for person in (KIM, LEE):
        gate.approve_sync(changed.id, person, "CANARY reason")
    model.add("CANARY answer")
    assert agent.resume_sync(run.id).status == "done"
    assert "CANARY" in gate.call_sync("pay", {"order": 1, "memo": "CANARY edit"}, user=MINJI).output
    refused = gate.call_sync("pay", {"order": 2, "memo": "CANARY"}, user=MINJI)
    gate.reject_sync(refused.id, KIM, "CANARY reason", note="CANARY note")
    gate.call_sync("pay", '{"CANARY": ', user=MINJI)
    gate.user_said_sync("CANARY said", user=MINJI, conversation="other")
    model.add(http_error(400, "CANARY was refused"))
    failed = agent.run_sync("CANARY again", **here)
    model.add(http_error(403, "CANARY was refused", code="misalignment_policy_violation"))
    halted = agent.run_sync("CANARY too", user=MINJI, conversation="halted")
    assert (failed.status, halted.status) == ("failed", "stopped")

    def record():
        return [(run["id"], run["status"], run["created_at"], run["seconds"]) for run in cli("runs", "--json").json]

    before, seal = record(), cli("audit", "seal").out.strip()
    said = cli("purge", "--user", "minji", "--tenant", "acme", "--json")
    assert (said.code, said.json, said.err) == (0, {"runs": len(before), "kept": 0}, "")
    assert traces(gate) == [] and record() == before
    assert cli("audit", "verify", "--seal", seal).code == 0
    assert "failed (purged)" in cli("runs").out and "approved by lee" in cli("show", run.id).out
    assert gate.purge_sync(MINJI).purged == 0
    assert gate.call_sync("wire", {}, user=MINJI, conversation="mail").rule == "untrusted"

    asked = len(model.requests)
    assert (agent.resume_sync(failed.id).status, agent.recover_sync(), len(model.requests)) == ("failed", [], asked)
    model.add(call("pay", order=1, memo="Again"), "It was paid before.")
    later = agent.run_sync("Pay order 1", **here)
    assert (later.status, later.calls[0].state, model.refused) == ("done", "repeat", [])
    assert "CANARY" not in repr(model.requests[asked:])


def test_a_tenant_is_not_forgotten_until_nothing_of_it_is_open(cli, gate, bank):
    model = ScriptedModel(call("pay", order=1, memo="CANARY"), call("wire"), http_error(400, "No."))
    agent = Agent(model, gate)
    waiting, failed = agent.run_sync("CANARY", user=MINJI, conversation="c"), agent.run_sync("CANARY", user=JUN)
    gate.approve_sync(waiting.waiting[0].id, KIM, "CANARY")
    bank[0] = "stays"
    other = gate.call_sync("pay", {"order": 1, "memo": "stays"}, user=User("minji", tenant="globex"))

    kept = cli("purge", "--tenant", "acme")
    assert kept.code == 7 and "Kept 2 runs" in kept.out and "--cancel-open" in kept.out
    assert cli("audit", "verify").code == 0
    kept = cli("purge", "--tenant", "acme", "--cancel-open", "--json")
    assert (kept.code, kept.json) == (7, {"runs": 1, "kept": 1})
    assert [gate.get_run_sync(run.id).status for run in (waiting, failed)] == ["stopped", "failed"]
    gate.resolve_sync(failed.calls[0].id, KIM, False, "CANARY")
    assert cli("purge", "--tenant", "acme").code == 0 and traces(gate) == []
    assert gate.get_call_sync(other.id) == other and audit.verify(runtime_of(gate).ledger).problems == []
    model.add("Hello.")
    assert agent.run_sync("Hello", user=MINJI, conversation="c").status == "done" and model.refused == []


def test_a_purge_by_age_takes_the_runs_whose_wait_has_expired_unseen(cli, gate, pass_time):
    Agent(ScriptedModel(call("pay", order=1, memo="CANARY")), gate).run_sync("CANARY", user=MINJI)
    gate.call_sync("pay", {"order": 2, "memo": "CANARY"}, user=JUN)
    gate.call_sync("wire", {}, user=JUN)
    pass_time(3 * 86400)
    said = cli("purge", "--older-than", "2d", "--cancel-open", "--json")
    assert (said.code, said.json) == (0, {"runs": 2, "kept": 1}) and traces(gate) == []


def test_a_later_repeat_loses_the_answer_that_it_quotes(cli, gate, pass_time):
    def pay(memo):
        return gate.call_sync("pay", {"order": 1, "memo": memo}, user=MINJI)

    gate.approve_sync(gate.approve_sync(pay("Rent").id, KIM).id, LEE)
    pay("Rent")
    pass_time(3600)
    repeat = pay("Rent")
    assert (repeat.result, gate.purge_sync(older_than="30m").purged) == ("Paid Rent", 1)
    assert "Paid" not in repr(gate.get_call_sync(repeat.id).as_dict()) and cli("audit", "verify").code == 0


def test_a_name_that_would_erase_nothing_or_everything_is_not_taken_in_silence(cli, gate):
    gate.call_sync("pay", {"order": "CANARY"}, user=MINJI)
    assert (said := cli("purge", "--user", "minji")).code == 5 and "Add --tenant" in said.err
    with pytest.raises(NotFound, match="tenant="):
        gate.purge_sync("minji")
    for given in ({}, {"user": ""}, {"tenant": ""}, {"older_than": ""}, {"user": MINJI, "tenant": "globex"}):
        with pytest.raises(ConfigError):
            gate.purge_sync(**given)
    for given in (["--user", "", "--tenant", "acme"], ["--tenant", "", "--older-than", "1ms"], ["--older-than", ""]):
        assert cli("purge", *given).code == 2
    assert (said := cli("purge", "--user", "minji", "--tenant", "acne")).code == 5 and "no tenant 'acne'" in said.err
    gate.call_sync("pay", {}, user=User("jun", tenant="globex"))
    for given in (["--user", "minjj"], ["--tenant", "acne"], ["--user", "minji", "--tenant", "globex"]):
        assert "warning" in cli("purge", *given).err
    gate.call_sync("pay", {}, user="minji")
    assert "also that of a user in 'acme'" in cli("purge", "--user", "minji").err
    assert traces(gate)
    assert (gate.purge_sync("minji", "acme").purged, traces(gate)) == (1, [])


def test_an_answer_that_is_handed_to_a_purged_run_is_purged_the_next_time(folder, gate):
    for text in ("First", "CANARY"):
        reply = {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}]}
        gate.handle_sync(reply, user=JUN, conversation="c", run_id="r")
        assert gate.purge_sync(JUN).purged == 1
    assert traces(gate) == []
