"""Sound input, spoilt at random. Whatever comes of it, it is a result or one of callgate's own errors.

`FUZZ_ROUNDS` and `FUZZ_SEED` make a longer or another run.
"""

import copy
import json
import os
import random
import tomllib
from contextlib import suppress
from importlib.resources import files

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from callgate import Agent, Budget, CallgateError, ConfigError, Gate, Model, Tool, evals, review, tool
from callgate.cli import main
from callgate.examples.support import app as support
from callgate.mcp.config import read_config
from callgate.testing import FakeProvider, call

ROUNDS, SEED = int(os.environ.get("FUZZ_ROUNDS", 50)), int(os.environ.get("FUZZ_SEED", 1))
APIS = {
    "responses": ("openai", "responses"),
    "chat": ("chat", "chat/completions"),
    "anthropic": ("anthropic", "messages"),
}
ODD = [
    None,
    True,
    False,
    0,
    -1,
    1.5,
    2**70,
    1e308,
    "",
    " ",
    "x" * 300,
    "환불\n",
    "\0",
    "#",
    "*",
    "[",
    [],
    [[]],
    [1],
    [""],
]
ODD += [{}, {"": 1}, {"type": {}}, [{}], [None], "\ud800", float("nan"), "9" * 400 + "d"]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def spoilt(document):
    chance = random.Random(SEED)
    for _ in range(ROUNDS):
        mutant = copy.deepcopy(document)
        for _ in range(chance.randint(1, 3)):
            found = list(places(mutant)) or [(mutant, None)]
            (parent, key), (other, other_key) = chance.choice(found), chance.choice(found)
            if key is None:
                break
            if (move := chance.random()) < 0.2:
                del parent[key]
            else:
                parent[key] = copy.deepcopy(other[other_key] if move < 0.4 else chance.choice(ODD))
        yield mutant


def as_toml(value, top=True):
    if isinstance(value, dict):
        pairs = [f"{json.dumps(key)} = {as_toml(item, False)}" for key, item in value.items()]
        return "\n".join(pairs) if top else f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(as_toml(item, False) for item in value)}]"
    return json.dumps(value).replace("NaN", "nan") if value is not None else "1979-05-27"


def example(path):
    return tomllib.loads((files("callgate.examples") / path).read_text(encoding="utf-8"))


@tool(effect="read")
def get_ticket(ticket_id: int) -> int:
    """Read a ticket."""
    return ticket_id


@tool
def create_ticket(subject: str, severity: str) -> int:
    """Open a ticket."""
    raise AssertionError("no rule lets this run")


async def sound_reply(api, stream):
    request = {"model": "m", "stream": stream, "max_tokens": 99}
    request["input" if api == "responses" else "messages"] = [{"role": "user", "content": "Hi"}]
    headers = {"x-api-key": "k", "Authorization": "Bearer k", "anthropic-version": "2023-06-01"}
    with FakeProvider(["Looking.", call("get_ticket", ticket_id=1), call("get_ticket", ticket_id=2)]) as fake:
        async with aiohttp.request("POST", f"{fake.url}/v1/{APIS[api][1]}", json=request, headers=headers) as response:
            response.raise_for_status()
            text = await response.text()
    if stream:
        return [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]
    return json.loads(text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
async def test_a_providers_reply(api, stream, sqlite_gates):
    async def answer(request):
        assert json.loads(await request.read())
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in reply) if stream else json.dumps(reply)
        return web.Response(text=text)

    (app := web.Application()).router.add_post("/{path:.*}", answer)
    gate, statuses = sqlite_gates([get_ticket, create_ticket]), set()
    async with TestServer(app) as server:
        model = Model(f"{APIS[api][0]}:m", base_url=str(server.make_url("/v1")), retries=0)
        agent = Agent(model, gate, budget=Budget(steps=2))
        for number, reply in enumerate(spoilt(await sound_reply(api, stream))):
            user = f"u{number}"
            run = [event async for event in agent.stream("Hi", user=user)][-1]
            statuses.add(run.status)
            assert all(c.state != "done" or type(c.arguments["ticket_id"]) is int for c in run.calls), reply
            assert await gate.history(run.conversation, user)
            if not stream:
                with suppress(CallgateError):
                    json.dumps((await gate.handle(reply, user=user, conversation=user)).items)
    assert {"stopped"} <= statuses <= {"stopped", "failed", "done"}


def test_a_schema_and_its_arguments():
    item = {"type": "object", "properties": {"sku": {"type": "string", "pattern": "^a+$"}}, "required": ["sku"]}
    properties = {
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}, "maxItems": 3, "description": "What."},
        "when": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}], "default": None},
        "kind": {"enum": ["a", "b"], "default": "a"},
        "pin": {"allOf": [{"type": ["integer", "string"]}], "writeOnly": True},
    }
    schema = {"type": "object", "properties": properties, "required": ["items"], "$defs": {"item": item}}
    arguments, states = {"items": [{"sku": "a"}], "when": "2026-01-02", "kind": None, "pin": 1}, set()
    for mutant, given in zip(spoilt(schema), spoilt(arguments), strict=True):
        try:
            order = Tool.from_schema("get_order", "Read.", mutant, lambda arguments, ctx: 1, effect="read")
        except ConfigError:
            continue
        with Gate([order], ledger="sqlite://") as gate:
            assert all(gate.definitions(api) for api in APIS)
            review.check(gate)
            states |= {gate.call_sync("get_order", each, user="u").state for each in (arguments, json.dumps(given))}
    assert states == {"done", "invalid"}


def test_a_policy_file(tmp_path):
    policy, loaded = example("support/policy.toml"), 0
    tools = [get_ticket, create_ticket, support.close_ticket, support.send_refund]
    policy["limit"].append({"tools": "get_*", "sum": "args.ticket_id", "max": 5, "window": "1h", "per": "tenant"})
    for mutant in spoilt(policy | {"block_after_alert": "1h", "breaker_failures": 2}):
        (tmp_path / "policy.toml").write_text(as_toml(mutant))
        with suppress(ConfigError), Gate(tools, tmp_path / "policy.toml", "sqlite://") as gate:
            loaded += 1
            review.check(gate)
            gate.call_sync("get_ticket", {"ticket_id": 1}, user="u").as_dict()
            gate.call_sync("create_ticket", {"subject": "s", "severity": "critical"}, user="u").as_dict()
    assert 0 < loaded < ROUNDS


def test_a_file_of_cases(tmp_path):
    cases, loaded = example("support/cases.toml"), 0
    for mutant in spoilt(cases | {"case": cases["case"][::4]}):
        (tmp_path / "cases.toml").write_text(as_toml(mutant))
        with suppress(ConfigError):
            loaded += bool(evals.read_cases(tmp_path / "cases.toml"))
    assert 0 < loaded < ROUNDS


def test_an_mcp_configuration():
    tools = {"log": {"effect": "read", "bind": {"who": "user.id"}, "key": ["id"], "max_result": 900}}
    local = {"command": "git", "args": ["-v"], "env": {"A": "b"}, "cwd": ".", "allow": ["log"], "tools": tools}
    remote = {"type": "http", "url": "http://127.0.0.1/mcp", "headers": {"A": "b"}, "timeout": 9, "prefix": "p"}
    loaded = 0
    for mutant in spoilt({"mcpServers": {"local": local, "remote": remote}}):
        with suppress(ConfigError):
            loaded += bool(read_config(mutant))  # Not `connect`, which would run what the mutant names.
    assert 0 < loaded < ROUNDS


def test_a_file_of_http_tools(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BLOG_URL", "http://127.0.0.1")
    monkeypatch.setenv("CALLGATE_TOOL_SECRET", "whsec_" + "A" * 44)
    monkeypatch.setenv("CALLGATE_LEDGER", "sqlite://")
    app = {key: value for key, value in example("blog/php/app.toml").items() if key != "policy"}
    errors = set()
    for mutant in spoilt(app):
        (tmp_path / "app.toml").write_text(as_toml(mutant))
        main(["check", "app.toml", "--json"])
        errors.add(error := json.loads(capsys.readouterr().out).get("error"))
        assert error in (None, "ConfigError"), mutant
    assert errors == {None, "ConfigError"}
