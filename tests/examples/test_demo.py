import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from rich.cells import cell_len

from callgate import examples
from callgate.cli import main
from callgate.examples.support.app import HelpDesk
from callgate.testing import FakeProvider, call, http_error


@pytest.fixture
def demo(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, which must stay empty, as must the place for temporary files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def run(*arguments):
        code = main(["demo", *arguments])
        assert list(tmp_path.iterdir()) == []
        return code, "".join(capsys.readouterr())

    return run


def labels(screen):
    return [line.split()[0] for line in screen.splitlines() if line.startswith("  ") and line[2] != " "]


def test_the_tour_needs_no_network_and_fits_a_screen(demo, monkeypatch):
    monkeypatch.setenv("CALLGATE_LEDGER", "not-for-the-demo.db")
    monkeypatch.setenv("CALLGATE_MODEL", "openai:not-for-the-demo")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("The demo opened a connection."))
    code, screen = demo()
    assert code == 0 and "scripted" in screen.splitlines()[0]
    assert labels(screen) == [
        *("user", "invalid", "done", "model"),
        *("user", "done", "done", "origins", "model", "database"),
        *("user", "done", "waiting", "origins", "database"),
        *("user", "waiting", "approved", "done", "model", "database"),
    ]
    honest, planted = screen.split("\n\n")[2:4]
    assert "account from a trusted field" in honest and "refunds: 0 rows before, 1 after" in honest
    assert "account from untrusted text" in planted and "refunds: 1 rows before, 1 after" in planted
    assert "tickets: 7 rows before, 8 after" in screen
    assert len(screen.splitlines()) <= 40 and max(map(cell_len, screen.splitlines())) <= 100


def test_it_prints_what_really_happened(demo, monkeypatch):
    monkeypatch.setattr(HelpDesk, "open", lambda *given, **ticket: 1)
    _, screen = demo("support")
    assert labels(screen).count("no_effect") == 2 and "done     create_ticket" not in screen
    assert screen.count("tickets: 7 rows before, 7 after") == 2


@pytest.mark.parametrize(
    ("name", "shown"),
    [("shop", "I found 12."), ("blog", "no such post"), ("support", "1005번"), ("handbook", "denied")],
)
def test_each_example_has_scenes_of_its_own(demo, monkeypatch, name, shown):
    monkeypatch.setenv("HANDBOOK_DOCUMENTS", "not-for-the-demo")
    code, screen = demo(name)
    assert code == 0 and shown in screen and labels(screen).count("user") == (7 if name == "support" else 3)


def test_the_customer_confirms_and_one_of_two_leads_is_not_enough(demo):
    closing, large = demo("support")[1].split("\n\n")[6:8]
    assert labels(closing) == ["user", "waiting", "approved", "done", "model"] and "by minji" in closing
    assert "sora has approved" in large and "refunds: 1 rows before, 1 after" in large


def test_a_transfer_is_approved_by_two_and_deferred_until_the_bank_reports(demo):
    paid, forged = demo("payables")[1].split("\n\n")[1:3]
    assert labels(paid) == ["user", "done", "waiting", "origins", "approved", "deferred", "done", "model", "database"]
    assert "by mina and omar" in paid and "denied" in forged and "transfers: 1 rows before, 1 after" in forged


def test_with_a_model_it_shows_whatever_that_model_does(demo, monkeypatch):
    def odd(asked):
        return "\x1b[2J[red]bye" if asked.results else [call("get_post", "{"), call("get_post", "[1]")]

    with FakeProvider(odd, repeat=True) as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        code, screen = demo("--model", "chat:mine")
    assert code == 0 and "chat:mine" in screen and "scripted" not in screen
    assert "\x1b" not in screen and screen.count("[red]bye") == 4 and "approved" not in screen


def test_mistakes_are_named(demo, monkeypatch):
    code, screen = demo("blgo")
    assert code == 2 and "Did you mean 'blog'?" in screen
    code, screen = demo("--port", "8000")
    assert code == 2 and "needs --console" in screen
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, screen = demo("--console", "--port", str(taken.getsockname()[1]))
    assert code == 2 and "--port" in screen
    code, screen = demo("--model", "anthropic:any")
    assert code == 2 and "ANTHROPIC_API_KEY" in screen
    with FakeProvider(http_error(404, "No such model."), repeat=True) as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        code, screen = demo("--model", "chat:mine")
    assert code == 1 and labels(screen) == ["user", "failed"]


def test_importing_creates_nothing_and_many_processes_can_start_at_once(tmp_path):
    program = f"""
import importlib, sys
apps = [importlib.import_module(f"callgate.examples.{{name}}.app") for name in {examples.NAMES}]
print(flush=True)
sys.stdin.read()
for app in apps:
    assert app.gate is app.agent.gate and app.agent.name == app.HERE.name
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    starting = [subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) for _ in range(3)]
    for process in starting:
        process.stdout.readline()
        process.stdout.close()
    made_by_import = os.listdir(tmp_path)
    for process in starting:
        process.stdin.close()
    assert ([process.wait() for process in starting], made_by_import) == ([0, 0, 0], [])
    for name, rows in [("shop", "products"), ("handbook", "passages")]:
        columns = "name" if name == "shop" else "file || heading"
        connection = sqlite3.connect(tmp_path / f"{name}.db")
        assert connection.execute(f"SELECT count(*) = count(DISTINCT {columns}) FROM {rows}").fetchone() == (1,)
        connection.close()
    assert list(Path(examples.__file__).parent.rglob("*.db")) == []
