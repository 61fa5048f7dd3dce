"""Several approvers, the user's confirmation, changes, asking again and pauses, as they look at the command line."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from terminals import effects

from callgate import Gate, User, confirm, tool
from callgate.testing import call

APP = '''
from pathlib import Path

from callgate import Agent, Gate, allow, ask, confirm, deny, limit, tool

def vendor(arguments, ctx):
    return {"bank": Path("bank").read_text(encoding="utf-8")}

@tool(facts=vendor, summary="Pay {args.cents} cents to {facts.bank}", trusted=True)
def pay(cents: int, memo: str = "") -> int:
    """Pay the vendor."""
    with Path("effects").open("a") as file:
        print(cents, file=file)
    return cents

policy = [
    allow("pay"),
    ask("pay", "args.cents > 100", approvers="finance", name="one"),
    ask("pay", "args.cents > 1000", approvers="finance", count=2, name="two"),
    confirm("pay", "args.memo == 'mine'"),
    deny("pay", "args.cents > 9000", reason="Too much."),
    limit("pay", 1, per="tenant", over="ask", approvers="risk"),
]
agent = Agent("chat:scripted", Gate([pay], policy))
'''
HOSTILE = "\x1b[2J[red]\u202e\n  $ callgate approve x"


@pytest.fixture(autouse=True)
def _application(folder):
    (folder / "app.py").write_text(APP)
    (folder / "bank").write_text("ACC-1")


@pytest.fixture
def start(cli, provider):
    """Starts a run with one payment, and gives its screen."""

    def run(*options, **arguments):
        provider.add(call("pay", arguments))
        return cli("run", "app.py", "Pay it", *options).out

    return run


def only_call(cli):
    (waiting,) = cli("pending", "--json").json
    return waiting["id"], waiting["run_id"]


def test_the_user_and_two_approvers_answer_by_the_printed_commands(cli, start, paste, provider, monkeypatch, ledger):
    monkeypatch.setenv("CALLGATE_LEDGER", ledger)
    screen = start("--user", "min ji", "--tenant", "acme", cents=5000, memo="mine")
    call_id, run_id = only_call(cli)
    assert screen.index("what  Pay 5000 cents to ACC-1") < screen.index("cents = 5000")
    assert "needs finance, and finance (2 people), and min ji's own confirmation" in screen

    first = paste(screen, "approve", "--role")
    assert first.code == 0 and "yes   dana" in first.out and "needs finance (1 more of 2 people)" in first.out
    assert "still waits" in first.out and "resume" not in first.out and "not run yet" not in first.out
    again = paste(screen, "approve", "--role")
    assert again.code == 7 and "--by NAME" in again.err
    assert [len(cli("pending", "--by", name, "--role", "finance", "--json").json) for name in ("dana", "lee")] == [0, 1]

    second = paste(cli("pending", "--by", "lee", "--role", "finance").out, "approve", "--role")
    assert "needs min ji's own confirmation," in second.out and "--role" not in second.out
    last = paste(second.out, "approve")
    assert "approved" in last.out and effects() == []
    provider.add("Paid.")
    assert (cli("resume", "app.py", run_id).code, effects()) == (0, ["5000"])
    tree = cli("show", run_id).out
    order = ["Pay 5000 cents", "pay(cents=5000", "by dana", "by lee", "by min ji", call_id]
    assert sorted(order, key=tree.index) == order

    assert "needs risk" in start("--tenant", "acme", cents=1)


def test_nobody_confirms_for_the_user_whatever_their_id_holds(cli, folder, paste):
    name = "-x $(y) '\u200d김"
    with Gate([tool(lambda: True, name="leave")], [confirm("leave")], "callgate.db") as gate:
        waiting = gate.call_sync("leave", {}, user=name)
    refused = cli("approve", waiting.id)
    assert refused.code == 6 and "They confirm it with --by" in refused.err
    command = next(line[4:] for line in cli("pending").out.splitlines() if "approve" in line)
    words = subprocess.run(["bash", "-c", f"printf '%s\\n' {command}"], capture_output=True, encoding="utf-8").stdout
    assert cli(*words.splitlines()[1:], "--json").json["state"] == "approved"


def test_a_call_that_asks_again_shows_why_and_refuses_an_old_command(cli, start, paste, provider, pass_time):
    screen = start(cents=500)
    _, run_id = only_call(cli)
    paste(screen, "approve")
    Path("bank").write_text(HOSTILE, encoding="utf-8")
    pass_time(1)
    again = cli("resume", "app.py", run_id)
    assert again.code == 3 and 'new   facts.bank was "ACC-1", and is now "\\u001b[2J[red]' in again.out
    assert "asks again" in again.out and "yes " not in again.out
    stale = paste(screen, "approve")
    assert (stale.code, "again since you saw it" in stale.err) == (7, True)

    provider.add("Sorry.")
    call_id, _ = only_call(cli)
    rejected = cli("reject", call_id, "--role", "finance", "--reason", f"No.{HOSTILE}", "--note", f"Fraud{HOSTILE}")
    cli("resume", "app.py", run_id)
    tree = cli("show", run_id).out
    order = ["before it changed, approved by dana", "asked again", "rejected by dana: No.", "noted by dana: Fraud"]
    assert sorted(order, key=tree.index) == order and effects() == []
    assert [each["answer"] for each in cli("show", run_id, "--json").json["answers"]] == [
        "approved",
        "rejected",
        "noted",
    ]
    assert "No." in (told := json.dumps(provider.requests[-1])) and "Fraud" not in told
    for shown in (again.out, rejected.out, tree):
        assert not any(text in shown for text in ("\x1b", "\u202e", "\n  $ callgate approve x"))
    assert "customer" in cli("reject", "--help").out


def test_approving_with_changes(cli, start, paste, provider):
    start(cents=500)
    first, run_id = only_call(cli)

    def change(call_id, text, *app):
        return cli("approve", *app, call_id, "--role", "finance", "--arguments", text)

    assert (said := change(first, '{"cents": 400}')).code == 2 and "--app APP" in said.err
    bad = ("", "null", "{cents: 1}", '{"cents": 1, "cents": 2}', '{"cents": "x"}', '{"cent": 1}')
    assert {change(first, text, "app.py").code for text in bad} == {2} and only_call(cli)[0] == first

    larger = change(first, '{"cents": 2000}', "app.py")
    assert "new   args.cents was 500, and is now 2000" in larger.out and "1 more of 2" in larger.out
    second, _ = only_call(cli)
    assert f"{second} has taken its place" in cli("approve", first, "--role", "finance").err
    provider.add("Paid.")
    assert paste(change(second, '{"cents": 400}', "app.py").out, "resume").code == 0 and effects() == ["400"]
    tree = cli("show", run_id).out
    assert tree.count("changed by dana") == 2 and tree.count("replaced by call_") == 2 and f"replaces {second}" in tree
    case = cli("case", run_id).out
    assert "cents = 500" in case and "400" not in case.partition("calls")[2] and "approve = true" in case

    start(cents=501)
    denied = change(only_call(cli)[0], '{"cents": 9999}', "--app", "app.py")
    assert denied.code == 6 and "Too much." in denied.out and "not run yet" not in denied.out


def test_in_a_chat_the_user_confirms_and_the_approver_answers(cli, provider):
    chat = ["chat", "app.py", "--approver-role", "finance,risk", "--json"]
    provider.add(call("pay", cents=500, memo="mine"), "Paid.")
    said = cli(*chat, stdin="Pay it\ny\ny\n")
    assert said.err.index("Confirm as cli-user?") < said.err.index("Approve?")
    assert [each["by"] for each in said.json["calls"][0]["approvals"]] == ["cli-user", "dana"]

    provider.add(call("pay", cents=5000))
    said = cli(*chat, stdin="Pay more\ny\n")
    assert (said.code, "needs someone else" in said.err, said.err.count("Approve?")) == (3, True, 1)

    provider.add(call("pay", cents=600), "Paid.")
    assert cli(*chat, stdin='Pay less\ny {"cents": "x"}\ny {"cents": 300}\n').code == 0
    provider.add(call("pay", cents=1, memo="mine"), "As you wish.")
    assert cli(*chat, stdin="Pay\nno\n").json["calls"][0]["approver"] == "cli-user"
    assert effects() == ["500", "300"]


def test_a_yes_in_a_chat_is_not_taken_for_what_the_call_has_become(cli, provider, pass_time):
    class Slow(io.StringIO):
        def readline(self, size):
            if (line := super().readline(size)) == "y\n":
                agent = sys.modules["app"].agent
                (shown,) = agent.gate.pending_sync()
                agent.gate.approve_sync(shown.id, User("lee", ["finance"]))
                Path("bank").write_text("ACC-666")
                pass_time(1)
                agent.resume_sync(shown.run_id)
            return line

    provider.add(call("pay", cents=500))
    said = cli("chat", "app.py", "--approver-role", "finance", stdin=Slow("Pay it\ny\n"))
    assert (said.code, effects()) == (3, [])
    assert "again since you saw it" in said.err and 'is now "ACC-666"' in said.out


def test_a_pause_holds_an_approved_call_until_it_is_lifted(cli, start, paste, provider, monkeypatch, ledger):
    monkeypatch.setenv("CALLGATE_LEDGER", ledger)
    screen = start("--tenant", "acme", cents=500)
    _, run_id = only_call(cli)
    paused = cli("pause", "pay", "--reason", HOSTILE, "--ledger", ledger)
    assert (paused.code, paused.err, "for all tenants, by dana" in paused.out) == (0, "", True)
    cli("pause", "p*", "--tenant", "acme", "--by", "lee")
    assert [(each["tools"], each["tenant"]) for each in cli("pauses", "--json").json] == [("pay", None), ("p*", "acme")]
    assert len(cli("pauses", "--tenant", "other", "--json").json) == 1
    listed = cli("pending").out
    assert "held  dana has paused pay." in listed and "for the tenant acme" in listed and "\x1b" not in listed
    explained = cli("explain", "app.py", "pay", '{"cents": 600}', "--json").json
    assert [line["verdict"] for line in explained["stages"][1:4]] == ["ask", "not reached", "skipped"]

    paste(screen, "approve")
    held = cli("resume", "app.py", run_id)
    assert (held.code, "held  dana has paused pay." in held.out, effects()) == (3, True, [])
    assert "leave out --tenant" in cli("unpause", "pay", "--tenant", "other").err
    lifted = cli("unpause", "pay").out
    assert "Still in force" in lifted and cli("resume", "app.py", run_id).code == 3
    assert "Still" not in paste(lifted, "unpause").out and "Nothing is paused" in cli("pauses").out
    provider.add("Paid.")
    assert (cli("resume", "app.py", run_id).code, effects()) == (0, ["500"])
    assert "held: An operator has paused pay." in cli("show", run_id).out


def test_a_doubtful_name_is_not_paused_in_silence(cli, start):
    start(cents=500)
    said = cli("pause", "pya", "--tenant", "acme")
    assert said.code == 0 and "Did you mean 'pay'?" in said.err and "never seen the tenant 'acme'" in said.err
    assert [cli("pause", *words).code for words in (["app.py", "pya"], [""], ["pay", "--tenant", ""])] == [2, 2, 2]
    assert "No pause matches" in cli("unpause", "pay").out

    with Gate([], ledger="callgate.db") as gate:
        gate.pause_sync("pay", by=User("ops"))
    assert "pay unpaused for users with no tenant" in cli("unpause", "app.py", "pay").out
    assert [each["tools"] for each in cli("pauses", "--json").json] == ["pya"]
