"""A policy against the tools of an MCP server, which may be excluded or held back."""

import pytest

from callgate import ConfigError, Gate, deny
from callgate.mcp import connect
from tests.mcp.rig import Raw, spec


def page(*words):
    return spec("page") | {"inputSchema": {"type": "object", "properties": {"severity": {"enum": list(words)}}}}


def test_an_excluded_tool_excuses_no_wrong_value(tmp_path):
    entry = Raw(tmp_path / "raw", page("critical"), "wipe").entry(exclude=["wipe"])
    with connect({"mcpServers": {"s": entry}}) as servers, pytest.raises(ConfigError, match="never 'Critical'"):
        Gate([servers], [deny("s__*", 'args.severity == "Critical"')], ":memory:")


def test_a_server_that_changes_a_pinned_tool_does_not_stop_the_application(tmp_path):
    raw, policy = Raw(tmp_path / "raw", page("critical"), "get"), [deny("s__page", 'args.severity == "critical"')]
    for expected in (["s__get", "s__page"], ["s__get"]):
        with Gate([connect({"mcpServers": {"s": raw.entry()}})], policy, tmp_path / "ledger.db") as gate:
            assert sorted(gate.tools) == expected
        raw.lists(page("urgent"), "get")
