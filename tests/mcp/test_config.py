"""The `mcpServers` file as people have it."""

import json

import pytest

from callgate import ConfigError, deny
from callgate.envfile import read_variables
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
        ({"env": {"A": "${A:-${B}/notes"}}, "lacks its closing brace"),
        ({"env": {"A": "${UNSET_HERE:-" * 50 + "}" * 50}}, "only 10 deep"),
        ({"exclude": ["[" * 1_000_000]}, "at most 200 characters"),
        ({"timeout": "60"}, "number of seconds"),
        ({"env": {"A": "${UNSET_HERE}"}, "required": True}, "'UNSET_HERE' is not set"),
        ({"env": {"A": "${UNSET_HERE}"}, "effect": "safe"}, "effect must be"),
        ({"args": ["token=" * 20_000]}, "may have 50,000 characters"),
        ({"args": "a b"}, "must be a list"),
        ({"type": "stdoi"}, "Did you mean 'stdio'"),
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


def test_an_entry_that_cannot_be_used_costs_only_itself(raws, tmp_path, sqlite_gates, caplog, monkeypatch):
    monkeypatch.setenv("EMPTY", "")
    raw = raws("put")
    unusable = {
        "old": ({"type": "sse", "url": "http://127.0.0.1/sse"}, "'sse' is not supported"),
        "socket": ({"transport": "websocket", "url": "ws://127.0.0.1"}, "'websocket' is not supported"),
        "unset": (raw.entry(env={"TOKEN": "${EMPTY:-${NOT_SET}}"}), "'NOT_SET' is not set"),
        "prompt": (raw.entry(env={"TOKEN": "${input:token}"}), "can't prompt"),
        "file": (raw.entry(envFile="absent.env"), "absent.env does not exist"),
        "empty": ({"url": "${EMPTY}"}, "http:// or https://"),
    }
    servers = connect(write_config(tmp_path, s=raw.entry(), **{name: entry for name, (entry, _) in unusable.items()}))
    assert list(sqlite_gates([servers], [deny("unset__put")]).tools) == ["s__put"]
    for name, (_, reason) in unusable.items():
        assert reason in servers.unavailable[name] and f"{name!r} is left out" in caplog.text


def test_a_default_may_hold_variables_and_braces(raws, tmp_path, sqlite_gates, monkeypatch):
    monkeypatch.setenv("DATA", "data")
    monkeypatch.setenv("BASE", "base")
    monkeypatch.setenv("ODD", "${BASE}")
    meanings = {
        "${DATA:-${BASE}/notes}": "data",
        "${NOT_SET:-${BASE}/notes}": "base/notes",
        "${DATA:-${NOT_SET}}": "data",
        "${NOT_SET:-${NOR_THIS:-a:-b}}-${BASE}": "a:-b-base",
        '${DATA:-{"a": {"b": 1}}}': "data",
        '{"a": ${NOT_SET:-{"b": 1}}}': '{"a": {"b": 1}}',
        "${ODD} ${": "${BASE} ${",
    }
    path = tmp_path / "vars.env"
    path.write_text("".join(f"FILE{n}='{text}'\n" for n, text in enumerate(meanings)))
    entry = raws("about").entry(
        env={f"ENV{n}": text for n, text in enumerate(meanings)}, envFile=str(path), effect="read"
    )
    gate = sqlite_gates([connect({"mcpServers": {"s": entry}})])
    env = json.loads(gate.call_sync("s__about", {}, user="u").output)["env"]
    for place in ("ENV", "FILE"):
        assert [env[f"{place}{n}"] for n in range(len(meanings))] == list(meanings.values())
    assert list(read_variables(path).values()) == list(meanings.values())


def test_an_effect_may_be_in_any_letter_case(raws):
    with connect({"mcpServers": {"s": raws("a").entry(effect=" READ")}}) as servers:
        assert [tool.effect for tool in servers] == ["read"]


def test_an_empty_allow_list_offers_nothing(raws):
    assert names({"mcpServers": {"s": raws("a").entry(allow=[])}}) == []
