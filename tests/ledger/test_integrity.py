"""The audit check finds an edit of a call or a message, and raises no alarm after ordinary work."""

import pytest

from callgate import Agent, User, allow, ask, tool
from callgate.gate.gate import runtime_of
from callgate.ledger import audit
from callgate.testing import ScriptedModel, call

ANN, BOB = User("ann", roles=["finance"]), User("bob", roles=["finance"])
HERE = {"user": "u", "conversation": "c"}


@tool(facts=lambda arguments, ctx: {"account": "ACC-1"}, summary="Pay {args.cents} to {facts.account}")
def pay(cents: int) -> str:
    """Pay an invoice."""
    return "paid"


@pytest.fixture
def desk(gates, monkeypatch):
    monkeypatch.setenv("CALLGATE_AUDIT_KEY", "key")
    return lambda count=1: gates([pay], [ask("pay", approvers="finance", count=count)])


def submit(gate):
    return gate.call_sync("pay", {"cents": 900}, **HERE)


def edit(gate, table, change):
    assert runtime_of(gate).ledger.write_blocking(lambda tx: tx.execute(f"UPDATE callgate_{table} SET {change}"))


def check(gate):
    return audit.verify(runtime_of(gate).ledger, None)


def problems(gate):
    return " ".join(check(gate).problems)


def reply(**message):
    reason = "tool_calls" if "tool_calls" in message else "stop"
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
    return {"id": "reply-1", "object": "chat.completion", "model": "scripted", "choices": [choice]}


EDITS = [
    *(("calls", column, "arguments") for column in ("arguments", "masked", "logged")),
    *(("calls", column, column) for column in ("summary", "facts", "origins", "result", "reason", "approvals", "rule")),
    ("calls", "output", "result"),
    ("calls", "asks", "required approvals"),
    ("calls", "approver", "approvals"),
    ("calls", "user_id", "user"),
    ("runs", "text", "answer"),
    ("runs", "status", "status"),
    ("runs", "actor", "user"),
    ("messages", "items", "message at position"),
    ("said", "text", "message"),
]


def test_an_edit_of_anything_that_a_page_shows_is_found_and_named(desk):
    gate = desk()
    agent = Agent(ScriptedModel(call("pay", cents=900), "Paid."), gate)
    run = agent.run_sync("Pay the invoice.", **HERE)
    gate.approve_sync(run.waiting[0].id, ANN, "It is due.")
    assert agent.resume_sync(run.id).status == "done"
    for table, column, name in EDITS:
        assert problems(gate) == ""
        edit(gate, table, f"{column} = coalesce({column}, '') || '~'")
        assert name in problems(gate), column
        edit(gate, table, f"{column} = nullif(rtrim({column}, '~'), '')")


def test_a_call_that_was_edited_to_run_again_is_found_after_it_has(desk):
    gate = desk()
    gate.approve_sync(submit(gate).id, ANN)
    submit(gate)
    edit(gate, "calls", "state = 'approved'")
    assert submit(gate).state == "done"
    assert "its state was edited between two of its events" in problems(gate)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ("summary = 'Pay 9 to ACC-2'", "summary"),
        ("approvals = replace(approvals, 'Only half is due.', 'All is fine.')", "approvals"),
        ("output = 'planted'", "result"),
        ("salt = NULL, summary = 'Pay 9 to ACC-2'", "summary"),
    ],
)
def test_an_edit_is_still_found_once_ordinary_work_has_overwritten_it(desk, change, name):
    gate = desk(count=2)
    waiting = gate.approve_sync(submit(gate).id, ANN, "Only half is due.")
    edit(gate, "calls", change)
    gate.approve_sync(waiting.id, BOB)
    assert submit(gate).state == "done"
    assert name in problems(gate) and "between two of its events" in problems(gate)


def test_a_users_text_needs_its_hash(desk):
    gate = desk()
    gate.user_said_sync("Pay ACC-1.", **HERE)
    edit(gate, "said", "text = 'Pay ACC-2.', hash = NULL")
    assert "edited or forged" in problems(gate)


def test_an_answer_with_no_event_has_a_hash_or_is_counted_as_not_covered(desk):
    gate = desk()
    gate.handle_sync(reply(content="No refund."), **HERE)
    assert (problems(gate), check(gate).old_runs) == ("", 0)
    edit(gate, "runs", "text = 'A refund.'")
    assert "answer differs" in problems(gate)
    edit(gate, "runs", "unchained = NULL")
    assert check(gate).old_runs == 1


def test_a_run_whose_first_event_is_its_purge_is_covered_from_then_on(desk):
    gate = desk()
    gate.handle_sync(reply(content="No refund."), **HERE)
    gate.purge_sync(user="u")
    assert (problems(gate), check(gate).old_runs) == ("", 0)
    edit(gate, "runs", "text = 'A refund.'")
    assert "answer differs" in problems(gate)


@pytest.mark.parametrize("door", ["call", "handle", "agent"])
@pytest.mark.parametrize("ending", ["cancel", "purge", "change", "reject"])
def test_ordinary_work_raises_no_alarm(desk, door, ending):
    gate = desk(count=2)
    agent = Agent(ScriptedModel(call("pay", cents=900), "Done."), gate)
    function = {"id": "call-1", "type": "function", "function": {"name": "pay", "arguments": '{"cents": 900}'}}
    {
        "call": lambda: submit(gate),
        "handle": lambda: gate.handle_sync(reply(content=None, tool_calls=[function]), **HERE),
        "agent": lambda: agent.run_sync("Pay the invoice.", **HERE),
    }[door]()
    waiting = gate.approve_sync(gate.pending_sync()[0].id, ANN, "It is due.")
    {
        "cancel": lambda: agent.cancel_sync(waiting.run_id),
        "purge": lambda: gate.purge_sync(user="u", cancel_open=True),
        "change": lambda: gate.approve_sync(waiting.id, BOB, arguments={"cents": 5}),
        "reject": lambda: gate.reject_sync(waiting.id, BOB, "No.", note="A duplicate."),
    }[ending]()
    assert problems(gate) == ""
    assert gate.purge_sync(user="u", cancel_open=True).kept == 0
    assert problems(gate) == ""


def test_a_purge_leaves_no_salt_with_which_to_confirm_a_guess(gates):
    gate = gates([pay], [allow("pay")])
    submit(gate)
    gate.purge_sync(user="u")
    salts = "SELECT salt FROM callgate_calls UNION SELECT salt FROM callgate_events WHERE kind <> 'purge'"
    assert runtime_of(gate).ledger.read_blocking(lambda tx: tx.tuples(salts)) == [(None,)]
