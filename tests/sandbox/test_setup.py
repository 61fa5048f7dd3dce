import pytest

from callgate.errors import ConfigError
from callgate.sandbox import sandbox_tools, workspace_path
from callgate.tools import Context, ToolError
from callgate.user import User


def test_effects_and_trust(tmp_path):
    tools = sandbox_tools(tmp_path, seconds=100)
    assert [(tool.name, tool.effect, tool.repeatable, tool.trusts("1")) for tool in tools] == [
        ("run_command", "write", True, False),
        ("read_file", "read", False, False),
        ("write_file", "write", True, True),
        ("list_files", "read", False, False),
    ]
    assert tools[0].timeout > 100
    assert list(tmp_path.iterdir()) == []


async def test_without_bubblewrap_nothing_runs(tmp_path, monkeypatch):
    run_command = sandbox_tools(tmp_path)[0]
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="apt install bubblewrap"):
        sandbox_tools(tmp_path)
    ctx = Context(User("u1"), "c1", "run", "call", "key")
    with pytest.raises(ToolError, match="didn't run"):
        await run_command.handler(run_command.validate({"command": "touch ran"}, ctx).payload, ctx)
    assert list(workspace_path(tmp_path, "c1").iterdir()) == []


def test_a_bubblewrap_that_cannot_confine_is_found_at_once(tmp_path, monkeypatch):
    (tmp_path / "bwrap").symlink_to("/bin/false")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="user namespaces"):
        sandbox_tools(tmp_path / "workspaces")


@pytest.mark.parametrize("caps", [{"seconds": 0}, {"memory_mb": 1.5}, {"processes": True}, {"disk_mb": "9"}])
def test_bad_caps(tmp_path, caps):
    with pytest.raises(ConfigError, match=next(iter(caps))):
        sandbox_tools(tmp_path, **caps)


def test_bad_roots(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="can't be kept"):
        sandbox_tools(tmp_path / "file")
    with pytest.raises(ConfigError, match="Every command can read /usr"):
        sandbox_tools("/usr/share")
