import asyncio

import pytest

from callgate.errors import ConfigError
from callgate.gate.gate import Gate
from callgate.policy import allow, deny
from callgate.sandbox import sandbox_tools, workspace_path
from callgate.user import User


@pytest.fixture
def gate(tmp_path):
    tools = sandbox_tools(tmp_path / "workspaces", seconds=0.5)
    rules = [allow(["run_command", "write_file"], after_untrusted=True)]
    with Gate(tools, policy=rules, ledger=f"sqlite:///{tmp_path}/ledger.db") as gate:
        yield gate


async def test_states(gate, tmp_path):
    async def call(name, **arguments):
        return await gate.call(name, arguments, user=User("u1", tenant="acme"), conversation="c1", run_id="r1")

    assert (await call("write_file", path="log", content="a")).state == "done"
    for _ in range(2):
        assert (await call("run_command", command="printf b >> log; exit 1")).state == "done"
    assert (workspace_path(tmp_path / "workspaces", "c1", "acme") / "log").read_text() == "abb"
    slow = await call("run_command", command="sleep 10")
    assert slow.state == "done" and "timed out" in slow.output
    assert (await call("write_file", path="../log", content="a")).state == "failed"


async def test_users_without_a_conversation_do_not_share_a_workspace(gate):
    await gate.call("write_file", {"path": "mine", "content": "text"}, user="u1")
    assert (await gate.call("list_files", {}, user="u2")).result == {"entries": []}
    assert (await gate.call("read_file", {"path": "mine"}, user="u1")).result["text"] == "text"


async def test_its_tools_take_facts_and_trusted_fields(tmp_path, sqlite_gates):
    def file_facts(arguments, ctx):
        return {"exists": (workspace_path(tmp_path / "w", ctx.conversation) / arguments["path"]).exists()}

    options = {"write_file": {"facts": file_facts}, "list_files": {"trusted_fields": ["entries.*.type"]}}
    rules = [
        allow("write_file", after_untrusted="grounded", ungrounded=["content"]),
        deny("write_file", when="facts.exists"),
    ]
    gate, here = sqlite_gates(sandbox_tools(tmp_path / "w", tools=options), rules), {"user": "u1", "conversation": "c1"}

    async def write(path):
        return (await gate.call("write_file", {"path": path, "content": "x"}, **here)).state

    await gate.user_said("Write a.txt and b.txt", **here)
    assert await write("a.txt") == "done"
    await gate.call("list_files", {}, **here)  # The file's name is untrusted, and its type is not.
    states = [await write(path) for path in ("a.txt", "b.txt", "file", "other")]
    assert states == ["denied", "done", "done", "waiting"]


async def test_an_exclusive_command_runs_once_at_a_time(tmp_path, sqlite_gates):
    tools = sandbox_tools(tmp_path / "w", tools={"run_command": {"exclusive": ["command"]}})
    gate, folder = sqlite_gates(tools, [allow("*")]), workspace_path(tmp_path / "w", "c1")
    command = {"command": "touch began; until [ -e release ]; do sleep 0.02; done"}
    first = asyncio.create_task(gate.call("run_command", command, user="u1", conversation="c1"))
    while not ((folder / "began").exists() or first.done()):
        await asyncio.sleep(0.02)
    second = await gate.call("run_command", command, user="u2", conversation="c2")
    (folder / "release").touch()
    assert ((await first).state, second.state) == ("done", "skipped")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"read_fil": {}}, "Did you mean 'read_file'"),
        ({"run_command": {"effect": "read"}}, "Use facts, trusted_fields, exclusive"),
        ({"read_file": ["path"]}, "must be a dict of options"),
    ],
)
def test_other_tools_and_options_are_refused(tmp_path, options, words):
    with pytest.raises(ConfigError, match=words):
        sandbox_tools(tmp_path, tools=options)
