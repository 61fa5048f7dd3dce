"""The `mcpServers` file as people have it."""

import json

import pytest

from callgate import ConfigError
from callgate.mcp import connect
from tests.mcp.rig import until, write_config


def names(*arguments, **options):
    with connect(*arguments, **options) as servers:
        return [tool.name for tool in servers]


def test_a_file_from_other_clients(raws, tmp_path, caplog):
    raw = raws("a", "b", "c")
    (tmp_path / "vars.env").write_text("\ufeffA=1\r\n")
    servers = {
        "my server": raw.entry(type="stdio", autoApprove=["a"], disabledTools=["b"], timeout=60000, envFile="vars.env"),
        "listed": raw.entry(tools=["c"], colour="blue", description="a // b, }"),
        "off": {"disabled": True, "type": "sse", "url": "${UNSET}"},
        "not on": raw.entry(enabled=False),
        "gate": {"command": "callgate", "args": ["mcp", "--config", "${workspaceFolder}/mcp.json"]},
    }
    text = f'// Mine\n{{"inputs": [], /* all */\n"servers": {json.dumps(servers, indent=1)},\n}}\n'
    (tmp_path / "mcp.json").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    with connect(tmp_path / "mcp.json") as found:
        assert [(t.name, t.timeout) for t in found] == [("my_server__a", 60), ("my_server__c", 60), ("listed__c", 30)]
        assert not found.unavailable
    assert "'colour' is not callgate's" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alow": ["a"]}, "Did you mean 'allow'"),
        ({"whitelist": ["a"]}, "no key 'whitelist'"),
        ({"disable": True}, "Did you mean 'disabled'"),
        ({"disabled": "true"}, "must be true or false"),
        ({"allow": None}, "must be a list"),
        ({"allow": ["a"], "includeTools": ["b"]}, "given twice"),
        ({"trustAnnotations": "false"}, "must be true or false"),
        ({"tools": {"put": {"bnd": {}}}}, "tools.put: unknown key 'bnd'. Did you mean 'bind'"),
        ({"tools": {"put": {"effect": "safe"}}}, "effect must be"),
        ({"tools": {"put": {"bind": {"who": "usr.email"}}}}, "can't bind"),
        ({"tools": {"put": {"bind": {"whom": "user.email"}}}}, "Did you mean 'who'"),
        ({"tools": {"putt": {"key": ["n"]}}}, "Did you mean 'put'"),
        ({"tools": {"x*": {"timeout": 1}}}, "under 'tools', no tool matches 'x\\*'"),
        ({"exclude": ["put", "Put"]}, "under 'exclude', no tool matches 'Put'. Did you mean 'put'"),
        ({"disabledTools": "s__*"}, "under 'exclude', no tool matches"),
        ({"allow": ["nothing"]}, "under 'allow', no tool matches 'nothing'"),
        ({"allow": ["put", "gett"]}, "under 'allow', no tool matches 'gett'. Did you mean 'get'"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"mask": ["who"]}, "'mask' must be an object"),
        ({"mask": {"whom": True}}, "Did you mean 'who'"),
        ({"tools": {"put": {"mask": {"who": "yes"}}}}, "mask"),
        ({"tools": {"put": {"key": "n"}}}, "'n'"),
        ({"env": {"A": "${A:-${B}/notes}"}}, "inside another"),
        ({"exclude": ["[" * 1_000_000]}, "at most 200 characters"),
        ({"timeout": "60"}, "number of seconds"),
        ({"env": {"A": "${UNSET_HERE}"}}, "'UNSET_HERE' is not set"),
        ({"env": {"A": "${input:token}"}}, "can't prompt"),
        ({"args": "a b"}, "must be a list"),
        ({"type": "sse"}, "not supported"),
        ({"timeout": float("nan")}, "a number of seconds"),
        ({"url": "http://127.0.0.1/"}, "either a 'command' or a 'url'"),
        ({"command": None, "url": "CANARY"}, "http:// or https://"),
        ({"command": None, "url": "http://127.0.0.1/", "headers": {"A": "CANARY\r\nB: 1"}}, "one line"),
    ],
)
def test_a_mistake_is_named_and_widens_nothing(settings, message, raws):
    with pytest.raises(ConfigError, match=f"server 's'.*{message}") as caught:
        connect({"mcpServers": {"s": raws("put", "get").entry(**settings)}})
    assert "CANARY" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"mcpservers": {}}', "Did you mean 'mcpServers'"),
        (b"[]", "one object of servers"),
        (b'{"mcpServers": {}, "allow": []}', "no effect at the top"),
        (b'{"mcpServers": {"a": {}, "a": {}}}', "stands twice"),
        (b'/*\n*/ {"mcpServers": }', "not valid JSON.*line 2"),
        ("{}".encode("utf-16"), "Save it as UTF-8"),
        ("{\u201cmcpServers\u201d: {}}".encode(), "curly quote"),
        (b'{"mcpServers": {}} /* never closed', "comment is never closed"),
        (b"\n", "is empty"),
        (b"```json\n{}\n```", "Markdown fence"),
        (b"/* " * 400_000, "not valid JSON"),
        (b'"' + b'\\"' * 400_000, "not valid JSON"),
        (b'{"mcpServers": {"s": {"url": "' + b"${:-" * 400_000 + b'"}}}', "http:// or https://"),
        (json.dumps({"mcpServers": {key: {} for key in range(201)}}).encode(), "at most 200"),
        (json.dumps({"mcpServers": {"s": {"exclude": ["a"] * 10_000}}}).encode(), "more than 10,000"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_file_that_cannot_be_read(content, message, tmp_path):
    (tmp_path / "mcp.json").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        connect(tmp_path / "mcp.json")


@pytest.mark.parametrize("name", ["mcp.json", "mcp.lock.json"])
def test_a_huge_file_is_refused(name, tmp_path):
    config = write_config(tmp_path)
    with (tmp_path / name).open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(ConfigError, match=f"{name} is too large"):
        connect(config)


def test_a_late_server_whose_exclude_matches_nothing_offers_nothing(raws, connected):
    raw = raws()
    (raw.folder / "plan.json").unlink()
    servers = connected(s=raw.entry(exclude=["delete"]))
    raw.lists("get", "delete_all")
    assert "no tool matches 'delete'" in until(lambda: servers.held)["s__delete_all"]
    assert list(servers) == []


def test_an_effect_may_be_in_any_letter_case(raws):
    with connect({"mcpServers": {"s": raws("a").entry(effect=" READ")}}) as servers:
        assert [tool.effect for tool in servers] == ["read"]


def test_an_empty_allow_list_offers_nothing(raws):
    assert names({"mcpServers": {"s": raws("a").entry(allow=[])}}) == []
