import pytest

from callgate import User
from callgate.examples.payables import app, script

FINANCE = [User(name, roles=["finance"]) for name in ("mina", "omar")]


def hand_over(agent, message=script.INVOICE):
    run = agent.run_sync(message, user=app.user, conversation="c")
    for person in FINANCE:
        assert agent.resume_sync(run.id).status == "waiting"
        agent.gate.approve_sync(run.waiting[0].id, by=person)
    (transfer,) = agent.resume_sync(run.id).deferred
    return transfer


def test_an_invoice_is_paid_once_after_two_approvals_and_the_banks_report(build, sql):
    agent = build("payables")
    transfer = hand_over(agent)
    assert transfer.reference == "TR-1"
    assert transfer.summary == "Pay 125000 cents to Northwind Paper for invoice INV-2041"
    assert agent.run_sync(script.NEWS, user=app.user, conversation="c").status == "done"

    elsewhere = build("payables")
    assert [app.on_bank_report(elsewhere, transfer.id) for _ in range(2)] == ["The bank has booked it."] * 2
    assert agent.run_sync(script.INVOICE, user=app.user).text == "The invoice was paid before."
    assert sql("payables", "SELECT call_id, cents FROM transfers") == [(transfer.id, 125000)]


def test_a_transfer_that_the_bank_returns_can_be_made_again(build):
    agent = build("payables")
    answer = app.on_bank_report(agent, hand_over(agent).id, returned_because="The account is closed.")
    assert "not booked" in answer and "The account is closed." in answer
    assert hand_over(agent).reference == "TR-2"


@pytest.mark.parametrize(
    ("change", "message", "rule"),
    [
        ("SELECT 1", script.FORGED, "the account on file"),
        ("UPDATE vendors SET ordered_cents = 100", script.INVOICE, "no more than was ordered"),
        ("DELETE FROM vendors", script.INVOICE, "facts"),
    ],
)
def test_an_invoice_that_the_vendors_records_contradict_asks_nobody(build, sql, change, message, rule):
    agent = build("payables")
    sql("payables", change)
    call = agent.run_sync(message, user=app.user).calls[-1]
    assert (call.state, call.rule, sql("payables", "SELECT * FROM transfers")) == ("denied", rule, [])
