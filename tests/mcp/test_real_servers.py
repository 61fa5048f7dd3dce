"""The official git and filesystem servers, through an agent with a scripted model and through the proxy."""

import base64
import subprocess

import pytest
from mcp import types
from people import APPROVER

from callgate import Agent, User
from callgate.cli import main
from callgate.mcp import connect
from callgate.testing import FakeProvider, call
from tests.mcp.rig import installed, proxy_client, write_config

POLICY = """
[[rule]]
tools = ["files__write_file", "git__git_add"]
then = "allow"
after_untrusted = true

[[rule]]
tools = "git__git_commit"
then = "ask"

[[rule]]
tools = "git__git_reset"
then = "deny"
"""


def git(repo, *words):
    return subprocess.run(["git", "-C", repo, *words], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def repo(tmp_path):
    """A repository, beside the configuration and the policy for working on it."""
    repo = tmp_path / "repo"
    repo.mkdir()
    git(repo, "init")
    git(repo, "config", "user.name", "Test")
    git(repo, "config", "user.email", "test@example.com")
    git(repo, "commit", "--allow-empty", "-m", "Start")
    both = {"trustAnnotations": True, "startTimeout": 90}
    write_config(
        tmp_path,
        git={"command": installed("git/bin/mcp-server-git"), "bind": {"repo_path": "user.repo"}, **both},
        files={"command": installed("filesystem/node_modules/.bin/mcp-server-filesystem"), "args": [str(repo)], **both},
    )
    (tmp_path / "policy.toml").write_text(POLICY)
    return repo


def test_an_agent_writes_a_file_and_commits_it(repo, tmp_path, sqlite_gates):
    servers = connect(tmp_path / "mcp.json")
    assert (servers.held, servers.unavailable) == ({}, {})
    gate = sqlite_gates([servers], tmp_path / "policy.toml")
    with FakeProvider() as provider:
        provider.add(
            call("files__write_file", path=str(repo / "note.txt"), content="안녕"),
            [call("files__read_text_file", path=str(repo / "note.txt")), call("git__git_status")],
            [call("git__git_log", max_count="many"), call("git__git_add", files=["note.txt"])],
            call("git__git_commit", message="Add a note"),
            "Committed.",
        )
        agent = Agent(provider.model("responses"), gate)
        run = agent.run_sync("Write a note and commit it", user=User("u", repo=str(repo)))
        assert "Add a note" not in git(repo, "log")
        gate.approve_sync(run.waiting[0].id, by=APPROVER)
        run = agent.resume_sync(run.id)
    assert [c.state for c in run.calls] == ["done", "done", "done", "invalid", "done", "done"]
    assert run.calls[1].output == "안녕" and "note.txt" in run.calls[2].output
    assert git(repo, "log", "--format=%s").splitlines() == ["Add a note", "Start"]


async def test_the_official_client_does_the_same_through_the_proxy(repo, tmp_path):
    async def accept(context, params):
        return types.ElicitResult(action="accept")

    (repo / "dot.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    assert main(["pin", str(tmp_path / "mcp.json")]) == 0
    words = ("--config", "mcp.json", "--policy", "policy.toml", "--attr", f"repo={repo}")
    async with proxy_client(tmp_path, *words, elicitation_callback=accept) as client:
        names = {tool.name for tool in (await client.list_tools()).tools}
        assert {"git__git_commit", "files__edit_file"} <= names and "git__git_reset" not in names
        picture = await client.call_tool("files__read_media_file", {"path": str(repo / "dot.png")})
        assert base64.b64decode(picture.content[0].data) == (repo / "dot.png").read_bytes()
        assert (await client.call_tool("files__read_text_file", {"path": str(repo / "absent")})).is_error
        for name, arguments in [
            ("files__write_file", {"path": str(repo / "note.txt"), "content": "Hello"}),
            ("git__git_add", {"files": ["note.txt"]}),
            ("git__git_commit", {"message": "Add a note"}),
        ]:
            assert not (await client.call_tool(name, arguments)).is_error
    assert git(repo, "show", "HEAD:note.txt") == "Hello"
