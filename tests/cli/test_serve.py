"""What `callgate serve` takes for its application."""

import json
import re

import pytest
from fastapi.testclient import TestClient

from callgate.service import server
from tests.mcp.rig import Raw


@pytest.fixture
def serve(cli, monkeypatch):
    """Runs `callgate serve`, with `visit(client)` in place of the wait for a signal."""

    def run(*arguments, visit=bool):
        def visit_app(api, *options):
            with TestClient(api) as client:
                visit(client)

        monkeypatch.setattr(server, "run", visit_app)
        return cli("serve", "--port", 0, *arguments)

    return run


def mcp_file(folder):
    folder.mkdir(exist_ok=True)
    entry = Raw(folder / "raw", "restart", "drop").entry()
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"ops": entry}}))


def bearer(cli, *options):
    return {"Authorization": f"Bearer {cli('keys', 'create', 'app', *options).out.strip()}"}


def test_an_mcp_file_and_a_policy_are_served_on_the_folders_ledger(cli, serve, folder):
    mcp_file(folder)
    (folder / "policy.toml").write_text('[[rule]]\ntools = "*drop"\nthen = "deny"\n')
    headers, states = bearer(cli), {}

    def call_each(client):
        for tool in client.get("/v1/tools", headers=headers).json()["tools"]:
            call = client.post("/v1/calls", json={"tool": tool["name"], "user": "u1"}, headers=headers).json()
            states[call["state"]] = call

    said = serve("--config", "mcp.json", "--policy", "policy.toml", visit=call_each)
    assert said.code == 0 and "/mcp" in said.out, said.all
    assert states["denied"]["tool"].endswith("drop")
    assert states["waiting"]["id"] in cli("pending", "--json").out


def test_the_command_for_a_first_key_finds_the_ledger_of_a_file_in_another_folder(cli, serve, folder):
    mcp_file(folder / "team")
    offered = re.search(r"callgate (keys create [^\n]*)", " ".join(serve("team/mcp.json").err.split()))[1]
    assert "--scope mcp" in offered and cli(*offered.split()).code == 0
    assert list(folder.rglob("*.db")) == [folder / "team/callgate.db"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Name an APP"),
        (["app.py", "--policy", "policy.toml"], "own tools and policy"),
        (["app.py", "--config", "mcp.json"], "own tools and policy"),
        (["--config", "missing.json"], "missing.json"),
        (["--config", ""], "needs the name"),
        (["--config", "mcp.json", "--model", "openai:x"], "bring their own"),
    ],
)
def test_what_cannot_be_served_is_refused_before_a_ledger_is_made(serve, folder, arguments, cause):
    said = serve(*arguments)
    assert said.code == 2 and cause in " ".join(said.err.split())
    assert not list(folder.rglob("*.db"))


AGENTS = """
from callgate import Agent, Gate
from callgate.testing import ScriptedModel

def named(name):
    return Agent(ScriptedModel(f"This is {name}."), Gate([]), name=name)
"""


@pytest.mark.parametrize(
    ("more", "arguments"),
    [
        ("agent = [named('a'), named('b')]", ["team.py"]),
        ("a, b = named('a'), named('b')\nagents = [a, b]\ngate = a.gate", ["team.py"]),
        ("a, b = named('a'), named('b')\nteam = (a, b)", ["team.py"]),
        ("def build(): return [named('a'), named('b')]", ["team.py:build"]),
        ("a, b = named('a'), named('b')", ["team.py:a", "team.py:b"]),
    ],
)
def test_several_agents_are_served_by_name(cli, serve, folder, more, arguments):
    (folder / "team.py").write_text(AGENTS + more)
    headers, texts = bearer(cli, "--app", arguments[0]), []

    def ask_each(client):
        for name in "ab":
            body = {"agent": name, "message": "Who?", "user": "u1"}
            texts.append(client.post("/v1/runs", json=body, headers=headers).json()["text"])

    said = serve(*arguments, visit=ask_each)
    assert "Agents: a, b." in said.all and texts == ["This is a.", "This is b."]


@pytest.mark.parametrize("first", ["team.py:a", "other.py"])
def test_a_file_that_two_apps_name_or_import_runs_once(serve, folder, first):
    (folder / "team.py").write_text(AGENTS + "a, b = named('a'), named('b')\nprint('Loading the team.')")
    (folder / "other.py").write_text("from team import a as agent")
    assert serve(first, "team.py:b").all.count("Loading the team.") == 1


def test_a_command_for_one_agent_takes_one_of_a_list_by_its_name(cli, folder):
    (folder / "team.py").write_text(AGENTS + "agents = [named('a'), named('b')]")
    assert "several agents (a, b)" in " ".join(cli("run", "team.py", "Hi").err.split())
    assert "This is b." in cli("run", "team.py:b", "Hi").out


def test_two_apps_with_one_name_are_refused(serve):
    assert "Two agents are named" in serve("app.py", "app.py").err
