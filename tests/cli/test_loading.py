import pytest
from terminals import APP

import callgate

GATE = "from callgate import Agent, Gate\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def test_help_and_version(cli):
    assert cli("--version").out == f"callgate {callgate.__version__}\n"
    said = cli()
    assert said.code == 0
    assert all(name in said.out for name in ("run", "chat", "pending", "resolve", "recover", "audit", "purge"))
    assert cli("nonsense").code == 2


@pytest.mark.parametrize(
    ("spec", "files"),
    [
        ("app", {}),
        ("app:agent", {}),
        ("./app.py:agent", {}),
        (".", {}),
        ("my desk", {"my desk/app.py": "from parts import agent", "my desk/parts.py": APP}),
        ("desk/main.py", {"desk/__init__.py": "", "desk/main.py": "from .parts import agent", "desk/parts.py": APP}),
        ("desk.main", {"desk/__init__.py": "", "desk/main.py": APP}),
        ("json.py", {"json.py": APP}),
        ("shop", {"shop.py": APP}),
        ("bot.py", {"bot.py": GATE + "gate = Gate([])\nbot = Agent('chat:m', gate)"}),
        ("bot.py", {"bot.py": GATE + "bot = alias = Agent('chat:m', Gate([]))"}),
        ("bot.py:make", {"bot.py": GATE + "def make(): return Agent('chat:m', Gate([]))"}),
    ],
)
def test_each_way_to_name_an_app(cli, folder, provider, spec, files):
    write(folder, files)
    provider.add("Hello.")
    said = cli("run", spec, "Hi")
    assert (said.code, said.out) == (0, "Hello.\n"), said.err


@pytest.mark.parametrize(("name", "user"), [("support", "minji"), ("blog", "reader")])
def test_an_example_by_its_name_acts_as_its_user(cli, provider, name, user):
    provider.add("Hello.")
    said = cli("run", name, "Hi", "--model", "anthropic:other", "--json")
    assert (said.json["text"], said.json["user"], provider.requests[0]["model"]) == ("Hello.", user, "other")


@pytest.mark.parametrize(
    ("spec", "source", "message"),
    [
        ("ap.py", "", "Did you mean 'app.py'?"),
        ("no.such", "", "There is no app at 'no.such'"),
        ("app:agnt", "", "Did you mean 'agent'?"),
        ("bad.py", "", "has no Agent or Gate"),
        ("bad.py:x", "x = 1", "not an Agent or a Gate"),
        ("bad.py", GATE + "gate = Gate([])", "needs an Agent"),
        ("bad.py", GATE + "a, b = Gate([]), Gate([])", "several apps (a, b)"),
        ("bad.py", "x = 1\ndef f(:", "bad.py, line 2: SyntaxError"),
        ("bad.py", "import json\njson.loads('{')", "bad.py, line 2: JSONDecodeError"),
        ("bad", "import absent", "bad.py, line 1: ModuleNotFoundError: No module named 'absent'"),
        ("bad.py", "raise OSError('GET /?api_key=hunter2\\nerror: forged')", "api_key=***"),
        ("bad.py", "raise SystemExit(0)", "bad.py, line 1: SystemExit"),
        ("bad.py", GATE + "gate = Gate([], 'app.py')", "bad.py, line 2: "),
    ],
)
def test_a_bad_app_is_one_line(cli, folder, spec, source, message):
    write(folder, {"bad.py": source})
    said = cli("run", spec, "Hi")
    assert (said.code, said.out, said.err.count("\n")) == (2, "", 1), said.err
    assert message in said.err


def test_the_ledger_flag_beats_the_variable_but_not_the_app(cli, folder, provider, monkeypatch):
    monkeypatch.setenv("CALLGATE_LEDGER", "variable.db")
    provider.add("Hello.")
    assert cli("run", "app.py", "Hi", "--ledger", "flag.db").code == 0
    assert [path.name for path in folder.glob("*.db")] == ["flag.db"]
    write(folder, {"own.py": GATE + "agent = Agent('chat:m', Gate([], ledger='own.db'))"})
    said = cli("run", "own.py", "Hi", "--ledger", "flag.db")
    assert said.code == 2
    assert "names its own ledger" in said.err
    assert cli("runs", "own.py", "--ledger", "sqlite:///own.db", "--json").json == []


@pytest.mark.parametrize(
    "command",
    ["pending", "pending app.py", "runs", "show r", "approve c", "cancel r", "audit verify", "purge --user u"],
)
def test_looking_creates_no_ledger(cli, folder, command):
    said = cli(*command.split())
    assert said.code == 8
    assert "There is no ledger at" in said.err
    assert not list(folder.glob("*.db*"))


def test_an_empty_database_is_not_made_a_ledger(cli, folder, ledger):
    (folder / "ledger.db").touch()
    for _ in range(2):
        said = cli("pending", "--ledger", ledger)
        assert (said.code, "holds no ledger" in said.err) == (8, True)


def test_dotenv_as_windows_saves_it_and_the_environment_wins(cli, folder, provider, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    lines = [f"OPENAI_BASE_URL={provider.url}/v1", "", "# a comment", 'export OPENAI_API_KEY="from-file"']
    (folder / ".env").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    provider.add("Hello.")
    assert cli("run", "app.py", "Hi").out == "Hello.\n"
    assert provider.headers[0]["authorization"] == f"Bearer {provider.env['OPENAI_API_KEY']}"
    (folder / ".env").write_bytes("A=b".encode("utf-16"))
    assert "Save it as UTF-8" in cli("runs").err
