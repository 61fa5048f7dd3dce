"""What reaches the terminal, and the command as a real process."""

import json
import logging
import os
import re
import signal
import subprocess

from hypothesis import given
from hypothesis import strategies as st
from terminals import COMMAND, PATIENCE, Terminal, effects, wait_for

from callgate.cli import terminal
from callgate.testing import call, delay, http_error

HOSTILE = "\x1b[2J\x1b]52;c;eA==\x07\x9b1m\rover\x08 \u202e [bold]x[/bold] [/nothing] :smile:"
OBEYED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e]")


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *arguments], **(pipes | options))


@given(st.lists(st.text(st.sampled_from(HOSTILE) | st.characters())))
def test_no_split_lets_a_control_through(chunks):
    joined = "".join(map(terminal.safe, chunks))
    assert joined == terminal.safe("".join(chunks))
    assert not OBEYED.search(joined)
    assert terminal.visible("".join(chunks)).isprintable()


def test_hostile_text_stays_text_everywhere(cli, provider, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # As in a process of its own.
    calls = [call("hostile", crash=False), call(HOSTILE), call("refund", {HOSTILE: HOSTILE}), call("wire")]
    provider.add(calls, HOSTILE, call("hostile", crash=True), HOSTILE, http_error(401, HOSTILE))
    printed = [
        cli("run", "app.py", HOSTILE, "--run-id", "[red]"),
        cli("chat", "app.py", stdin=HOSTILE.replace("\r", "")),
        cli("run", "app.py", "Hi"),
        cli("show", "[red]"),
        cli("show", "[red]", "--json"),
        cli("runs"),
        cli("audit", "export"),
    ]
    assert [said.code for said in printed] == [0, 0, 1, 0, 0, 0, 0]
    assert not [said for said in printed if OBEYED.search(said.all) or "Traceback" in said.all]
    assert all("[bold]x[/bold] [/nothing] :smile:" in printed[index].out for index in (0, 1, 3))
    assert "ValueError: \\u001b]0;title" in printed[1].err
    assert printed[4].json["text"] == HOSTILE


def test_whoever_decides_sees_all_of_each_argument(cli, waiting):
    waiting(note="환불 a\u202eb\u200bc\u3164d\U000e0041\u00a0\n" + "x" * 5000 + "end")
    spelt = r'note = "환불 a\u202eb\u200bc\u3164d\udb40\udc41\u00a0\n' + "x" * 5000 + 'end"'
    assert spelt in cli("pending").out


def test_no_color(cli, waiting, monkeypatch):
    waiting()
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[" in cli("pending").out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cli("pending").out


def test_a_second_ctrl_c_in_a_write_leaves_a_run_that_goes_on(cli, provider):
    provider.add(call("wire", hang=True), "Someone will check.")
    process = start("run", "app.py", "Send it", text=True)
    try:
        wait_for(effects)
        process.send_signal(signal.SIGINT)
        assert any("A second Ctrl-C" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert (process.returncode, "Traceback" in err) == (130, False)
    run = cli(*err.partition("To go on: callgate ")[2].split(), "--json").json
    assert (run["status"], run["calls"][0]["state"], effects()) == ("done", "unknown", ["wire"])


def test_recover_keeps_going(cli, provider, waiting):
    runs = [waiting(order=order) for order in (1, 2)]
    process = start("recover", "app.py", "--every", "0.1", "--json")
    try:
        for run_id, call_id in runs:
            provider.add("Refunded.")
            cli("approve", call_id, "--role", "finance")
            assert json.loads(process.stdout.readline())["runs"][0]["id"] == run_id
    finally:
        process.kill()
        process.communicate()
    assert effects() == ["1", "2"]


def test_a_closed_pipe_and_an_ascii_terminal(waiting):
    run_id, _ = waiting(note="환불é")
    reader, writer = os.pipe()
    os.close(reader)
    closed = [start(*command, stdout=writer) for command in (["audit", "export"], ["show", run_id])]
    os.close(writer)
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    plain = [start(*command, env=ascii_only) for command in (["show", run_id], ["pending", "--json"])]
    assert [(process.communicate()[1], process.returncode) for process in closed] == [(b"", 141)] * 2
    tree, pending = (process.communicate()[0].decode("ascii") for process in plain)
    assert "* refund(order=7" in tree
    assert json.loads(pending)[0]["arguments"]["note"] == "환불é"


def test_a_chat_on_a_real_terminal(folder, provider):
    provider.add(delay(0.3, call("refund", order=7)), "환불했어요.\x1b]0;title\x07")
    with Terminal("chat", "app.py", "--approver-role", "finance") as screen:
        screen.expect("› ")
        screen.type("환불해 줘\n")
        screen.expect("Approve?")
        assert (b"Working" in screen.screen, effects()) == (True, [])
        screen.type("y\n")
        screen.expect("\\u0007")
        screen.type("/exit\n")
        assert screen.process.wait(PATIENCE) == 0
    assert (b"\x1b]0;" in screen.screen, effects()) == (False, ["7"])
    assert provider.requests[0]["messages"][-1]["content"] == "환불해 줘"
