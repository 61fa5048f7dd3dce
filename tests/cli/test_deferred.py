"""Progress and deferred calls on the command line. The provider is a scripted one."""

import io
import json
import sqlite3
from contextlib import closing

import handovers
import pytest
from handovers import defer, every_kind
from terminals import PATIENCE, Terminal

from callgate import Gate
from callgate.testing import call

BANK = '''
from callgate import Agent, Context, Deferred, Gate, allow, tool

@tool(trusted=True)
def transfer(invoice: str, ctx: Context, reports: int = 2) -> Deferred:
    """Hand a transfer to the bank."""
    for number in range(1, reports + 1):
        ctx.progress("Signing \\x1b[2J", done=number, total=reports)
    return Deferred(f"TR-{invoice}", timeout="1h")

@tool(verify=lambda args, result, ctx: result == "booked")
def book() -> Deferred:
    """Hand a booking over."""
    return Deferred()

agent = Agent("chat:scripted", Gate([transfer, book], [allow("*")]))
'''


@pytest.fixture
def started(cli, folder, provider):
    """Starts a run whose calls are deferred, and gives their ids."""
    (folder / "app.py").write_text(BANK, encoding="utf-8")

    def start(*calls):
        provider.add(list(calls) or call("transfer", invoice="7"), "It has ended.")
        said = cli("run", "app.py", "Pay", "--json")
        assert (said.code, said.json["status"], said.err) == (3, "deferred", "")
        return [each["id"] for each in said.json["deferred"]]

    return start


@pytest.fixture
def gate(folder):
    with Gate(handovers.tools(), handovers.POLICY, folder / "callgate.db") as opened:
        yield opened


def complete_all():
    with Gate([], ledger="callgate.db") as gate, closing(sqlite3.connect("callgate.db")) as connection:
        for (call_id,) in connection.execute("SELECT id FROM callgate_calls WHERE state = 'deferred'").fetchall():
            gate.complete_sync(call_id, "paid in full")


def test_a_run_shows_progress_and_its_commands_lead_to_the_answer(cli, paste, provider, started):
    provider.add(call("transfer", invoice="7"), "It is paid.")
    said = cli("run", "app.py", "Pay")
    assert said.code == 3 and "ref   TR-7" in said.out and not provider.requests[0].get("stream")
    assert [line[-6:] for line in said.err.splitlines() if "Signing \\u001b[2J" in line] == ["1 of 2", "2 of 2"]
    assert paste(said.out, "resume").code == 3

    assert paste(said.out, "complete").code == 2  # RESULT still stands in it.
    done = paste(said.out.replace("RESULT", """'{"paid": 100}'"""), "complete")
    assert (done.code, paste(done.out, "resume").out) == (0, "It is paid.\n")
    assert provider.requests[-1]["messages"][-1]["content"] == '{"paid":100}'


def test_a_flood_of_reports_does_not_flood_a_log(cli, provider, started):
    provider.add(call("transfer", invoice="7", reports=500))
    assert 1 <= cli("run", "app.py", "Pay").err.count("Signing") <= 12


def test_the_first_answer_stands_and_a_run_waits_for_its_other_calls(cli, started):
    first, second = started(call("transfer", invoice="7"), call("transfer", invoice="8"))
    assert "still waits for 1 deferred call." in cli("fail", first, "No funds.", "--by", "bank").out
    assert cli("fail", "app.py", first, "-", "--json", stdin="\ufeffNo funds.\r\n").json["reason"] == "No funds."
    assert (cli("complete", first, "paid").code, cli("complete", "call_none", "paid").code) == (7, 5)
    assert cli("complete", second, "paid", "--tenant", "acme").code == 5
    assert "callgate complete" in cli("resolve", second, "--happened").err
    events = map(json.loads, cli("audit", "export", "--kind", "completion").out.splitlines())
    assert [(event["outcome"], event["approver"]) for event in events] == [("failure", "bank")]


def test_a_result_is_json_or_else_text(cli, gate):
    results = {
        "null": None,
        "12": 12,
        "007": "007",
        "NaN": "NaN",
        "paid, 환불": "paid, 환불",
        '"[ok]"': "[ok]",
        "-5": -5,
    }
    for given, result in results.items():
        assert cli("complete", "--json", defer(gate, given).id, "--", given).json["result"] == result


def test_a_doubtful_answer_is_refused_and_the_call_stays_deferred(cli, gate):
    call_id = defer(gate, "7").id
    for words in ([""], ['{"paid": 1'], ['{"a": 1, "a": 2}'], ["{“paid”: 1}"], [], ["paid", "twice"], ["\udcff"]):
        said = cli("complete", call_id, *words)
        assert (said.code, "RESULT" in said.err) == (2, True), words
    assert (cli("complete", "app.py", call_id).code, cli("fail", call_id, " ").code) == (2, 2)
    assert gate.get_call_sync(call_id).state == "deferred"


def test_a_tool_with_verify_needs_its_application(cli, started):
    (call_id,) = started(call("book"))
    said = cli("complete", call_id, "booked")
    assert said.code == 2 and "--app APP" in said.err
    assert cli("complete", "app.py", call_id, "booked", "--json").json["state"] == "done"


def test_a_chat_goes_on_talking_and_then_with_the_run(cli, provider, started):
    class Typist(io.StringIO):
        def readline(self, size):
            if (line := super().readline(size)) == "\n":
                complete_all()
            return line

    provider.add(call("transfer", invoice="7"), "Not yet.", "It is paid.")
    said = cli("chat", "app.py", stdin=Typist("Pay\nAny news?\n\n"))
    assert said.code == 0 and said.out.endswith("Not yet.\nIt is paid.\n") and "2 of 2" in said.err
    assert said.out.count("You can keep talking") == 1 and "paid in full" in json.dumps(provider.requests[-1])

    provider.add(call("transfer", invoice="8"))
    said = cli("chat", "app.py", stdin="Pay\n")
    assert said.code == 3 and "still deferred" in said.out and "callgate resume app.py run_" in said.out


def test_a_chat_on_a_terminal_goes_on_with_no_key_pressed(provider, started):
    provider.add(call("transfer", invoice="7"), "It is paid.")
    with Terminal("chat", "app.py") as screen:
        screen.expect("› ")
        screen.type("Pay\n")
        screen.expect("You can keep talking")
        complete_all()
        screen.expect("It is paid.")
        screen.type("/exit\n")
        assert screen.process.wait(PATIENCE) == 0


def test_each_command_reads_each_kind_of_call(cli, gate, pass_time):
    calls = every_kind(gate, pass_time)
    first = cli("deferred", "-n", 2, "--json")
    assert [each["reference"] for each in first.json] == ["TR-approved", "TR-deferred"]
    assert "TR-cancelled" in cli("deferred", *first.err.rstrip(".\n").split()[-2:]).out
    assert "Clearing <b>now</b> · 3 of 10" in cli("deferred", "--user", "minji", "--tool", "transfer").out
    assert cli("deferred", "--tenant", "acme", "--json").json == []
    assert [each["id"] for each in cli("deferred", "--reference", "TR-late", "--json").json] == [calls.late.id]
    assert cli("deferred", "--reference", "TR-none").code == 5

    pending = cli("pending").out
    assert "ref   TR-overdue" in pending and "TR-deferred" not in pending and "$ callgate deferred" in pending
    assert len(cli("runs", "--status", "deferred", "--json").json) == 2
    for name, line in {"deferred": "3 of 10", "late": "completed by bank", "failed": "No funds."}.items():
        tree = cli("show", getattr(calls, name).run_id).out
        assert line in tree and f"handed over as TR-{name}" in tree
    assert "goes on in the outside system" in cli("cancel", calls.deferred.run_id).out
    assert cli("audit", "verify").code == 0

    purged = cli("purge", "--user", "minji", "--cancel-open")
    assert purged.code == 7 and "Kept 4 runs" in purged.out and "deferred call has to end" in purged.out
    assert cli("complete", calls.cancelled.id, "paid").code == cli("audit", "verify").code == 0


@pytest.mark.parametrize(
    ("edit", "part"),
    [
        ("reference = 'TR-8'", "reference"),
        ("kept_completion = replace(kept_completion, 'paid', 'lost')", "completion"),
        ("completion_digest = NULL", "completion"),
    ],
)
def test_verify_finds_an_edited_reference_or_kept_completion(cli, folder, edit, part):
    with Gate(
        handovers.tools(verify=lambda args, result, ctx: 1 / 0), handovers.POLICY, folder / "callgate.db"
    ) as gate:
        assert gate.complete_sync(defer(gate, "7").id, "paid").state == "unknown"
    assert cli("audit", "verify").code == 0
    with closing(sqlite3.connect("callgate.db")) as connection, connection:
        connection.execute(f"UPDATE callgate_calls SET {edit}")
    said = cli("audit", "verify")
    assert said.code == 9 and f"its {part} differs" in said.out
