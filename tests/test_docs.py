"""Each page's Python blocks run in order, as one script, in an empty folder and against a fake provider."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from release.surface import commands

from callgate.gate.states import MOVES
from callgate.mcp.config import read_config
from callgate.service import config
from callgate.testing import FakeProvider

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```(\w+)[^\n]*\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w.-]+\.(?:toml|py))\n")


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [p for p in PAGES if "python" in dict(blocks(p))], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, request, monkeypatch):
    if page.name == "temporal.md":
        monkeypatch.setenv("TEMPORAL_ADDRESS", request.getfixturevalue("temporal_address"))
    if page.name == "sandbox.md":
        request.getfixturevalue("bubblewrap")
    for _, text in blocks(page):
        if named := FILE_NAME.match(text):  # A block that opens with a file's name is that file.
            (tmp_path / named[1]).write_text(text, encoding="utf-8")
    script = "\n".join(text for language, text in blocks(page) if language == "python")
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    with FakeProvider("A scripted answer.", repeat=True) as fake:
        environment = os.environ | fake.env | {"CALLGATE_MODEL": "openai:scripted", "DO_NOT_TRACK": "1"}
        environment |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}
        environment |= {"PYDANTIC_AI_NO_VERSION_CHECK": "1"}
        done = subprocess.run(
            [sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", re.sub("`[^`\n]*`", "", prose))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_files_in_the_docs_load(tmp_path, monkeypatch):
    for name, value in {"CALLGATE_TOOL_SECRET": "A" * 44, "CRM_TOKEN": "x", "CALLGATE_LEDGER": ":memory:"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "app.toml").write_text(dict(blocks(ROOT / "docs/http-tools.md"))["toml"], encoding="utf-8")
    with config.load(tmp_path / "app.toml").gate as gate:
        assert list(gate.tools) == ["refund_order"]
    servers = [json.loads(text) for language, text in blocks(ROOT / "docs/mcp.md") if language == "json"]
    assert [[entry.name for entry in read_config(each)] for each in servers] == [["git", "crm"], ["callgate"]]


def test_each_command_line_in_the_docs_has_a_command_and_flags_that_exist():
    for page in PAGES:
        text = page.read_text(encoding="utf-8").replace("\\\n", "")
        for line in re.findall(r"(?:`|^|\$ |\$\()callgate ([a-z][^`\n#)]*)(?=`|\)|#|$)", text, re.MULTILINE):
            words = line.split()
            if f"`callgate {line}" in text or any(line in code for _, code in blocks(page)):
                name = " ".join(words[: 2 if words[0] in ("audit", "keys") else 1])
                flags = commands().get(name)
                assert flags is not None, (page.name, line)
                assert {word for word in words if word.startswith("--")} <= {*flags}, (page.name, line)


def test_the_state_table_is_the_codes():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \| (`.*`) \|$", text, re.MULTILINE)
    assert {state: tuple(re.findall(r"\w+", moves)) for state, moves in rows} == MOVES
