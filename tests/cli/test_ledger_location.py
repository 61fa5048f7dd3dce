"""Which ledger an application and a command open, and that a slip never makes a new one."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from callgate import ConfigError, Gate
from callgate.testing import call

SHOP = '''
from pathlib import Path
from callgate import Gate, allow, tool

@tool(key=["order"])
def pay(order: int) -> bool:
    """Pay for an order."""
    with Path(__file__).with_name("payments").open("a") as file:
        file.write("paid\\n")
    return True

gate = Gate([pay], [allow("pay")])
if __name__ == "__main__":
    with gate:
        gate.call_sync("pay", {"order": 7}, user="u1")
'''


@pytest.fixture
def shop(folder):
    """An application in a folder below the working one."""
    (folder / "store").mkdir()
    (folder / "store/main.py").write_text(SHOP, encoding="utf-8")
    return folder / "store"


@pytest.fixture
def start(shop, monkeypatch):
    def start_in(working_folder, file=shop / "main.py"):
        monkeypatch.chdir(working_folder)
        runpy.run_path(str(file), run_name="__main__")

    return start_in


def ledgers(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.db"))


def payments(shop):
    return len((shop / "payments").read_text().split())


def test_the_default_lies_beside_the_application_however_it_starts(cli, folder, shop):
    call = "from store.main import gate; gate.call_sync('pay', {'order': 7}, user='u1')"
    (folder / "link.py").symlink_to(shop / "main.py")
    subprocess.run([sys.executable, "store/main.py"], check=True)
    subprocess.run([sys.executable, "-c", call], check=True)
    for app in ("store/main.py", "store.main", "link.py"):
        assert len(cli("runs", app, "--json").json) == 2
    assert (ledgers(folder), payments(shop)) == (["store/callgate.db"], 1)


def test_commands_without_an_application_find_its_ledger_in_its_folder(cli, folder, shop, provider, monkeypatch):
    (folder / "app.py").rename(shop / "app.py")
    provider.add(call("refund", order=7))
    hint = next(line for line in cli("run", "store", "Refund it").out.splitlines() if "callgate approve" in line)
    assert hint.endswith("--app store") and cli("pending").code == 8
    assert cli(*hint.split()[2:]).code == 0
    monkeypatch.chdir(shop)
    assert len(cli("runs", "--json").json) == 1


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_ledger_in_the_working_folder_and_another_are_both_named(folder, shop, start, monkeypatch, has_its_own):
    start(shop)
    (folder / "callgate.db").write_bytes((shop / "callgate.db").read_bytes())
    if not has_its_own:
        (shop / "callgate.db").unlink()
    with pytest.raises(ConfigError, match="set CALLGATE_LEDGER") as refusal:
        start(folder)
    assert f"{shop / 'callgate.db'} and {folder / 'callgate.db'}" in str(refusal.value)
    monkeypatch.setenv("CALLGATE_LEDGER", str(folder / "callgate.db"))
    start(folder)
    assert (payments(shop), (shop / "callgate.db").exists()) == (1, has_its_own)


def test_an_earlier_ledger_at_the_projects_root_is_not_forgotten(folder, shop, start):
    (shop / "__init__.py").touch()
    (folder / "callgate.db").touch()
    with pytest.raises(ConfigError, match="Two ledgers"):
        start(shop)


@pytest.mark.parametrize(
    "line",
    [
        b"CALLGATE_LEDGER=real.db",
        b'\xef\xbb\xbfexport CALLGATE_LEDGER = "sqlite:///real.db" # ours\r\n',
        b"NAME=real\nCALLGATE_LEDGER=${NAME}.db",
    ],
)
def test_a_dotenv_that_only_the_cli_reads_is_not_passed_over(cli, folder, shop, start, monkeypatch, line):
    (shop / ".env").write_bytes(line)
    for working_folder in (folder, shop):
        with pytest.raises(ConfigError, match="load_dotenv") as refusal:
            start(working_folder)
        assert f"{shop / 'callgate.db'} and {shop / 'real.db'}" in str(refusal.value)
    assert cli("keys", "create", "k").code == 0
    monkeypatch.chdir(folder)
    assert cli("runs", "store/main.py").code == 2
    assert ledgers(folder) == ["store/real.db"]


def test_a_dotenv_that_agrees_or_is_overruled_or_is_another_programs_is_no_obstacle(folder, shop, start, monkeypatch):
    for content in (b"CALLGATE_LEDGER=sqlite:///callgate.db", b"# CALLGATE_LEDGER=x.db", b"NAME=M\xfcller"):
        (shop / ".env").write_bytes(content)
        start(folder)
    (shop / ".env").write_text("CALLGATE_LEDGER=other.db")
    monkeypatch.setenv("CALLGATE_LEDGER", str(shop / "callgate.db"))
    start(folder)
    assert (ledgers(folder), payments(shop)) == (["store/callgate.db"], 1)


@pytest.mark.parametrize("file", [".env", "callgate.db"])
def test_the_working_folders_dotenv_does_not_overrule_the_applications_ledger(cli, folder, shop, file):
    (folder / ".env").write_text("CALLGATE_LEDGER=postgresql://kim:hunter2@db.invalid/shop")
    (shop / file).write_text("CALLGATE_LEDGER=real.db")
    said = cli("runs", "store/main.py")
    assert (said.code, "Two ledgers" in said.err, "hunter2" in said.err) == (2, True, False)


@pytest.mark.parametrize(
    "content",
    [
        *(f"CALLGATE_LEDGER{rest}".encode() for rest in ("=", "", "=${UNSET}", "=a${UNSET}.db", ": a.db", '="a.db')),
        *(f"{name}=a.db".encode() for name in ("callgate_ledger", "set CALLGATE_LEDGER", "\u200bCALLGATE_LEDGER")),
        *("CALLGATE_LEDGER=a.db".encode(encoding) for encoding in ("utf-16", "utf-16-le")),
        "CALLGATE_LEDGER=\u201ca.db\u201d".encode(),
        pytest.param(b"CALLGATE_LEDGER=a.db\n" + b"#" * 64_000, id="large"),
        pytest.param(b"CALLGATE_LEDGER=a.db\nA=a" + b" " * 60_000 + b"b", id="blanks"),
        pytest.param(b"CALLGATE_LEDGER=a.db\nA=aa\n" + b"A=${A}${A}\n" * 60, id="doubling"),
    ],
)
def test_a_dotenv_whose_ledger_is_unclear_is_refused(cli, folder, shop, start, content):
    (shop / ".env").write_bytes(content)
    with pytest.raises(ConfigError, match=r"\.env"):
        start(shop)
    assert (cli("keys", "create", "k").code, ledgers(folder)) == (2, [])


def test_a_relative_variable_starts_from_the_application_or_from_its_dotenv(folder, shop, start, monkeypatch):
    monkeypatch.setenv("CALLGATE_LEDGER", "real.db")
    start(folder)
    start(shop)
    assert (ledgers(folder), payments(shop)) == (["store/real.db"], 1)
    (shop / "real.db").rename(folder / "real.db")
    with pytest.raises(ConfigError, match="Two ledgers"):
        start(folder)
    (folder / ".env").write_text("CALLGATE_LEDGER=real.db")
    start(folder)
    assert (ledgers(folder), payments(shop)) == (["real.db"], 1)


def test_a_relative_path_in_the_code_is_refused_where_it_would_miss_the_applications_file(folder, shop, start):
    (shop / "main.py").write_text(SHOP.replace('[allow("pay")]', '[allow("pay")], "real.db"'))
    start(shop)
    with pytest.raises(ConfigError, match="absolute path"):
        start(folder)
    assert ledgers(folder) == ["store/real.db"]


def test_an_installed_application_names_its_own(folder, shop, start, monkeypatch):
    installed = shop.rename(folder / "site-packages")
    for value in (None, "real.db"):
        if value:
            monkeypatch.setenv("CALLGATE_LEDGER", value)
        with pytest.raises(ConfigError, match="installed application"):
            start(folder, installed / "main.py")
    monkeypatch.setenv("CALLGATE_LEDGER", str(folder / "real.db"))
    start(folder, installed / "main.py")
    assert ledgers(folder) == ["real.db"]


def test_code_without_a_file_uses_the_working_folder(folder):
    exec("Gate([]).close()", {"Gate": Gate})
    assert ledgers(folder) == ["callgate.db"]


ODD = [
    *("", " ", " a.db", "a.db ", "a.db\r", "a.db\n", "a\u200b.db", "\ufeffa.db", "\xa0a.db", "sqlite:/// a.db"),
    *("${UNSET}", "$UNSET", "%UNSET%", "{{ ledger }}", "<path>", "${DATA}/a.db", "sqlite:///${UNSET}", "sqlite:///"),
    *("sqlite:a.db", "sqlite:/a.db", "sqlite://a.db", "sqlite\uff1a///a.db", "file:a.db", ":memory", ":MEMORY:"),
    *('"a.db"', "'a.db'", "\u201ca.db\u201d", "\u2018a.db\u2019", "`a.db`", 'sqlite:///"a.db"', "a.db;", "a.db # ours"),
    *("None", "null", "undefined", ".", "data/", "sqlite:///a.db?mode=ro", "CALLGATE_LEDGER=a.db", "C:\\a.db"),
    *("Host=db;Password=hunter2", "postgres:/kim:hunter2@db/a", '"postgresql://kim:hunter2@db/a"', "localhost:5432"),
    *("postgresql://kim:hunter2@db.invalid/${NAME}", "mysql://kim:hunter2@db/a", "~nobody-here/a.db"),
]


@pytest.mark.parametrize("value", ODD)
def test_an_odd_value_is_refused_wherever_it_is_given(folder, shop, start, monkeypatch, value):
    before = sorted(folder.rglob("*"))
    with pytest.raises(ConfigError, match="The ledger") as given:
        Gate([], ledger=value)
    monkeypatch.setenv("CALLGATE_LEDGER", value)
    with pytest.raises(ConfigError, match="CALLGATE_LEDGER") as variable:
        start(folder)
    assert "hunter2" not in f"{given.value} {variable.value}" and sorted(folder.rglob("*")) == before


@pytest.mark.parametrize("command", ["run app.py Hi", "pending", "recover app.py", "keys create k"])
def test_an_empty_flag_is_not_the_default(cli, folder, command):
    said = cli(*command.split(), "--ledger", "")
    assert (said.code, "is empty" in said.err, ledgers(folder)) == (2, True, [])


@pytest.mark.parametrize("name", ["ledger", "kim's shop (2).db", "원장.db", "run-2026-01-01T10:00.db", "$ [x]=/a.db"])
def test_an_unusual_name_is_still_a_name(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    Gate([], ledger=name).close()
    assert os.path.isfile(name)


@pytest.mark.parametrize("names_its_own", [False, True])
@pytest.mark.parametrize(
    ("command", "code"),
    [("recover", 8), ("resume r", 8), ("replay", 8), ("pending", 8), ("check", 0), ("explain pay", 0)],
)
def test_only_commands_that_start_work_create_a_ledger(cli, folder, shop, command, code, names_its_own):
    if names_its_own:
        Path("store/main.py").write_text(SHOP.replace('[allow("pay")]', '[allow("pay")], "real.db"'))
    name, *rest = command.split()
    assert (cli(name, "store/main.py", *rest).code, ledgers(folder)) == (code, [])


def test_explain_leaves_an_empty_database_empty(cli, folder, shop, ledger):
    (folder / "ledger.db").touch()
    assert cli("explain", "store/main.py", "pay", '{"order": 7}', "--ledger", ledger).out.startswith("allow")
    assert "holds no ledger" in cli("pending", "--ledger", ledger).err


def test_the_ledger_of_an_application_file_or_an_mcp_file_lies_beside_it(cli, folder, shop, monkeypatch):
    monkeypatch.setenv("CALLGATE_TOOL_SECRET", "A" * 44)
    (shop / "app.toml").write_text('[[tool]]\nname = "pay"\ndescription = "Pay."\nurl = "http://shop.invalid/"')
    (shop / "mcp.json").write_text("{}")
    assert cli("keys", "create", "k", "--app", "store/app.toml").code == 0
    assert (cli("pending", "store/mcp.json").code, ledgers(folder)) == (0, ["store/callgate.db"])
    shop.rename(folder / "site-packages")
    assert "installed application" in cli("pending", "site-packages/app.toml").err


def test_a_deploy_to_a_new_folder_behind_a_link_does_not_start_an_empty_ledger(folder, shop, start):
    (folder / "next").mkdir()
    (folder / "next/main.py").write_text(SHOP, encoding="utf-8")
    (current := folder / "current").symlink_to(shop)
    start(folder, current / "main.py")
    current.unlink()
    current.symlink_to(folder / "next")
    with pytest.raises(ConfigError, match=r"Two ledgers could be meant: .*next/callgate\.db and .*store/callgate\.db"):
        start(folder, current / "main.py")


def test_a_key_is_not_put_into_a_new_ledger_above_the_applications(cli, folder, shop, start):
    start(folder)
    assert "--app" in cli("keys", "create", "kim", "--scope", "approve").err
    assert ledgers(folder) == ["store/callgate.db"]


def test_a_folder_that_exists_may_have_any_name(cli, folder, shop, start, monkeypatch):
    named = shop.rename(folder / "山田\u3000太郎")
    start(named, named / "main.py")
    assert len(cli("runs", "--json").json) == 1
