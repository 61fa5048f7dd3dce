import io
import json

import pytest
from terminals import effects

from callgate import Gate, User
from callgate.testing import call

CHAT = ["chat", "app.py", "--approver-role", "finance"]


@pytest.mark.parametrize("model", ["openai:m", "chat:m", "anthropic:m"])
def test_it_streams_one_conversation_and_approves_in_place(cli, provider, model):
    provider.add("Hello.", call("refund", order=7), "Refunded.")
    said = cli(*CHAT, "--model", model, stdin="Hi there\r\n\nRefund it\nY\n")
    assert (said.code, effects()) == (0, ["7"])
    assert said.out.startswith("Hello.\n") and said.out.endswith("\nRefunded.\n")
    assert all(request["stream"] for request in provider.requests)
    assert "Hi there" in json.dumps(provider.requests[-1])


def test_no_with_a_reason(cli, provider):
    provider.add(call("refund", order=7), "Sorry.")
    run = cli(*CHAT, "--by", "lee", "--json", stdin="Refund it\nno, too old\n").json
    assert [run["calls"][0][key] for key in ("state", "reason", "approver")] == ["rejected", "too old", "lee"]
    assert effects() == []


def test_a_piped_message_is_not_taken_for_an_answer(cli, provider):
    provider.add(call("refund", order=7), "Still waiting.")
    said = cli(*CHAT, stdin="Refund it\nyes or no, any news?\n")
    assert (said.code, effects()) == (3, [])
    assert "Still waiting." in said.out
    assert "callgate resume app.py run_" in said.out


def test_the_users_roles_are_not_the_approvers(cli, provider):
    provider.add(call("refund", order=7), "What do you mean?")
    said = cli("chat", "app.py", "--role", "finance", stdin="Refund it\ny\n")
    assert (said.code, effects()) == (3, [])
    assert "--approver-role finance" in said.out
    assert len(cli("pending", "--json").json) == 1


def test_it_goes_on_with_a_call_that_was_approved_elsewhere(cli, provider):
    class Typist(io.StringIO):
        def readline(self, size):
            with Gate([], ledger="callgate.db") as gate:
                for waiting in gate.pending_sync():
                    gate.approve_sync(waiting.id, User("lee", ["finance"]))
            return super().readline(size)

    provider.add(call("refund", order=7), "Refunded.")
    said = cli("chat", "app.py", stdin=Typist("Refund it\n\n"))
    assert (said.code, effects()) == (0, ["7"])
    assert said.out.endswith("Refunded.\n")
