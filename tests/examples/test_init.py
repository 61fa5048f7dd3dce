import ast
import importlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import callgate
from callgate import examples
from callgate.cli import main
from callgate.testing import FakeProvider

ASKED = {
    "support": ("요금은 결제됐는데 대시보드에는 무료 플랜으로 나와요.", "1005번"),
    "shop": ("우산", "18,000 won"),
    "blog": ("Show me post 7.", "Edited"),
    "handbook": ("annual leave", "15 days"),
    "payables": ("Please pay the invoice in mail 2.", "not the vendor's account"),
}


@pytest.mark.parametrize("name", examples.NAMES)
def test_a_copy_runs_from_another_folder(tmp_path, capsys, name):
    copy = tmp_path / "내 앱 #1"
    assert main(["init", name, str(copy)]) == 0
    assert f"cd {shlex.quote(str(copy))}" in capsys.readouterr().out
    assert "CALLGATE_MODEL" in (copy / ".env.example").read_text()
    if name == "blog":
        data = copy / "data.sql"
        data.write_bytes(data.read_bytes().replace(b"Baking rye bread", b"Edited"))
    message, expected = ASKED[name]
    with FakeProvider(importlib.import_module(f"callgate.examples.{name}.script").reply, repeat=True) as provider:
        command = [sys.executable, "-m", "callgate", "run", copy / "app.py", message, "--model", "openai:m", "--json"]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | provider.env, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert expected in json.loads(done.stdout)["text"] and provider.refused == []
    assert (tmp_path / f"{name}.db").exists() and list(copy.glob("*.db")) == [copy / "callgate.db"]


@pytest.mark.parametrize("taken", ["policy.toml", ".env.example", "documents"])
def test_nothing_is_overwritten(tmp_path, capsys, taken):
    (tmp_path / taken).write_text("mine")
    assert main(["init", "handbook", str(tmp_path)]) != 0
    assert taken in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(taken, "mine")]


def test_a_project_keeps_its_own_ignore_file(tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    assert main(["init", "shop", str(tmp_path)]) == 0
    assert (tmp_path / ".gitignore").read_text() == "mine" and (tmp_path / "app.py").exists()


@pytest.mark.parametrize("name", examples.NAMES)
def test_an_application_uses_only_public_names(name):
    tree = ast.parse(Path(examples.__file__).with_name(name).joinpath("app.py").read_bytes())
    ours = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "callgate" in node.module]
    assert [node.module for node in ours] == ["callgate"]
    assert {alias.name for alias in ours[0].names} <= set(callgate.__all__)
