import io
import shlex
import socket

import pytest
from terminals import effects

from callgate.testing import call, http_error


def offered(said):
    return [shlex.split(line)[2:] for line in said.out.splitlines() if line.startswith("  $ callgate")]


def test_the_answer_is_on_stdout_and_the_calls_on_stderr(cli, provider):
    provider.add([call("whoami"), call("refund", order="x")], "All done.")
    said = cli("run", "app.py", "-", stdin="From stdin")
    assert (said.code, said.out.replace("a stray print\n", "")) == (0, "All done.\n")
    assert "whoami() done" in said.err
    assert "order: must be of type integer" in said.err
    assert provider.requests[0]["messages"][-1]["content"] == "From stdin"


def test_the_acting_user_and_json_alone_on_stdout(cli, provider):
    provider.add(call("whoami"), "Done.")
    who = "--user u1 --role a,b --role c --tenant acme --email u@example.com --attr level=3 --attr zip=01234"
    said = cli("run", "app.py", "Hi", "--json", "--conversation", "c1", *who.split())
    assert said.json["conversation"] == "c1"
    expected = {"id": "u1", "roles": ["a", "b", "c"], "tenant": "acme", "email": "u@example.com"}
    assert said.json["calls"][0]["result"] == expected | {"level": 3, "zip": "01234"}
    assert "a stray print" in said.err
    assert cli("run", "app.py", "Hi", "--attr", "level").code == 2


def test_the_same_run_id_starts_nothing_new(cli, provider):
    provider.add("Once.")
    assert [cli("run", "app.py", "Hi", "--run-id", "r1").out for _ in range(2)] == ["Once.\n"] * 2
    assert len(provider.requests) == 1
    said = cli("run", "app.py", "Another", "--run-id", "r1", "--json")
    assert (said.code, said.json["error"]) == (7, "Conflict")


@pytest.mark.parametrize("options", [[], ["--ledger", "my ledger.db"], ["--tenant", "acme"]])
def test_the_printed_commands_work_as_they_stand(cli, provider, options):
    provider.add(call("refund", order=7), "Refunded.")
    said = cli("run", "app.py", "Refund it", *options)
    approve, _reject, resume = offered(said)
    assert (said.code, cli(*resume).code, cli(*approve).code, effects()) == (3, 3, 0, [])
    assert [cli(*resume).out for _ in range(2)] == ["Refunded.\n"] * 2
    assert effects() == ["7"]
    assert cli(*approve).code == 7


def test_the_printed_commands_find_a_ledger_that_the_app_names(cli, provider, folder):
    app = folder / "app.py"
    app.write_text(app.read_text().replace("policy),", "policy, 'own.db'),"))
    provider.add(call("refund", order=7))
    approve = offered(cli("run", "app.py", "Refund it"))[0]
    assert cli(*approve, "--json").json["state"] == "approved"


def test_a_printed_command_holds_no_password(cli, provider, postgres):
    url = postgres.new_ledger()
    provider.add(call("refund", order=7))
    said = cli("run", "app.py", "Refund it", "--ledger", f"{url}{'&' if '?' in url else '?'}sslpassword=hunter2")
    assert said.code == 3
    assert "hunter2" not in said.all


def test_who_may_answer(cli, waiting):
    _, call_id = waiting("--user", "u1", "--tenant", "acme")
    said = cli("approve", call_id)
    assert (said.code, "--role finance" in said.err) == (6, True)
    assert cli("approve", call_id, "--role", "finance", "--by", "u1").code == 6
    assert cli("approve", call_id, "--role", "finance", "--tenant", "other").code == 5
    assert cli("approve", "call_none").code == 5
    assert cli("pending", "--role", "sales", "--json").json == []
    assert cli("pending", "--tenant", "other", "--json").json == []
    assert [found["id"] for found in cli("pending", "app.py", "--role", "finance", "--json").json] == [call_id]
    assert cli("approve", "app.py", call_id, "--role", "finance", "--json").json["approver"] == "dana"


def test_the_default_user_is_never_the_default_approver(cli, waiting, monkeypatch):
    monkeypatch.setenv("LOGNAME", "cli-user")
    _, call_id = waiting()
    answered = cli("approve", call_id, "--role", "finance", "--json").json
    assert answered["approver"] == "cli-user" != answered["user"]


def test_the_model_hears_why_a_call_was_rejected(cli, provider, waiting):
    run_id, call_id = waiting()
    assert cli("reject", call_id, "--role", "finance", "--reason", "Too old.").code == 0
    provider.add("Sorry.")
    assert cli("resume", "app.py", run_id).code == 0
    assert "Too old." in provider.requests[-1]["messages"][-1]["content"]
    assert effects() == []


@pytest.mark.parametrize(("finding", "state"), [(0, "done"), (1, "failed")])
def test_an_unknown_call_is_resolved(cli, provider, finding, state):
    provider.add(call("wire"), "Someone will check.")
    cli("run", "app.py", "Send it")
    resolve = offered(cli("pending"))[finding]
    assert cli(*resolve[:-1]).code == 2
    assert cli(*resolve, "--json").json["state"] == state
    assert cli("pending").out == "Nothing is pending.\n"


def test_cancel(cli, provider, waiting):
    run_id, _ = waiting()
    assert cli("cancel", run_id, "--json").json["calls"][0]["state"] == "skipped"
    assert cli("resume", "app.py", run_id).code == 4
    provider.add("Hello.")
    assert cli("cancel", cli("run", "app.py", "Hi", "--json").json["id"]).code == 7


def test_recover_continues_an_approved_run(cli, provider, waiting):
    run_id, call_id = waiting()
    assert cli("recover", "app.py", "--json").json == {"runs": [], "calls": []}
    cli("approve", call_id, "--role", "finance")
    provider.add("Refunded.")
    assert f"{run_id} done" in cli("recover", "app.py").out
    assert effects() == ["7"]
    assert [cli("recover", "app.py", "--every", every).code for every in ("0", "soon")] == [2, 2]


def test_a_spent_budget_stops_the_run(cli, provider):
    provider.add(*[call("whoami")] * 3)
    said = cli("run", "app.py", "Loop")
    assert (said.code, "stopped: " in said.err) == (4, True)


def test_a_failed_run_says_how_to_try_again(cli, provider):
    provider.add(http_error(401, "Bad key."), "Hello.")
    said = cli("run", "app.py", "Hi")
    assert (said.code, said.out) == (1, "")
    again = next(line for line in said.err.splitlines() if line.startswith("To try again"))
    assert cli(*again.partition("callgate ")[2].split()).out == "Hello.\n"


@pytest.mark.parametrize("command", [["run", "app.py", "Hi"], ["chat", "app.py"]])
def test_no_key(cli, command):
    said = cli(*command, "--model", "anthropic:any")
    assert (said.code, said.err.count("\n"), "ANTHROPIC_API_KEY" in said.err) == (2, 1, True)


def test_a_server_that_is_down(cli, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # Bound but not listening, so it refuses.
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{ours.getsockname()[1]}/v1")
        said = cli("run", "app.py", "Hi")
    assert (said.code, "127.0.0.1" in said.err, "Traceback" in said.err) == (1, True, False)


@pytest.mark.parametrize("command", [["run", "app.py", "-"], ["chat", "app.py"]])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("Müller".encode("latin-1"), "not UTF-8"),
        ("Hi".encode("utf-16-le"), "not UTF-8"),
        (b"a" * 2_000_001, "too long"),
    ],
    ids=["latin-1", "utf-16", "long"],
)
def test_piped_input_that_is_not_a_message_is_refused(cli, provider, command, data, cause):
    said = cli(*command, stdin=io.TextIOWrapper(io.BytesIO(data)))
    assert (said.code, cause in said.err, provider.requests) == (2, True, [])


def test_an_argument_that_is_not_text_is_refused(cli, provider):
    assert (cli("run", "app.py", "M\udcfcller").code, provider.requests) == (2, [])
