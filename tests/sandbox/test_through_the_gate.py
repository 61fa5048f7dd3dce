import pytest

from callgate.gate.gate import Gate
from callgate.policy import allow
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
