"""The model here is scripted: these tests show the handling of its answers, not their quality."""

import asyncio
import json

import pytest
from router.catalogue import TOOLS, make, names

from callgate.router import Router, picker
from callgate.testing import FakeProvider, ScriptedModel, cut_off, delay, http_error


async def test_without_a_model_it_is_the_ranking_of_those_allowed():
    router = Router(TOOLS)
    assert await router.pick("lamp") == router.search("lamp")
    assert names(await router.pick("lamp", 2, among={"t1", "ping", "turn_off", "gone"})) == [
        "turn_off",
        "ping",
    ]
    assert await router.pick("lamp", among=[]) == []


@pytest.mark.parametrize("api", ["responses", "chat", "anthropic"])
@pytest.mark.parametrize(
    "answer",
    [
        '["t2", "ping"]',
        '```json\n{"tools": ["t2", "t2", "made_up", "ping", "t1"]}\n```',
        "These:\r\n1. t2\r\n2. `ping`",
        "t2, ping",
    ],
)
async def test_the_model_narrows_the_list(api, answer):
    router = Router(TOOLS, model=ScriptedModel(answer, api=api))
    assert names(await router.pick("lamp", k=2)) == ["t2", "ping"]


async def test_the_model_sees_a_longer_list_and_cannot_leave_it():
    def answer(asked):
        shown.extend(tool["name"] for tool in json.loads(asked.message)["tools"])
        return '["tool0", "tool90", "tool25"]'

    shown, tools = [], [make(f"tool{number}") for number in range(100)]
    found = await Router(tools, model=ScriptedModel(answer)).pick("zzz", k=5, among=names(tools[1:]))
    assert shown == names(tools[1:31])
    assert names(found) == ["tool25"]


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "[]",
        '["made_up"]',
        "I can't ping anyone.",
        cut_off('["t2", "t'),
        http_error(500, "quoting the lamp"),
        delay(30, '["t2"]'),
    ],
)
async def test_failure_and_nonsense_fall_back_to_the_ranking(reply, monkeypatch, caplog):
    monkeypatch.setattr(picker, "_SECONDS", 0.2)
    router = Router(TOOLS, model=ScriptedModel(reply))
    assert await router.pick("lamp", k=3) == router.search("lamp", k=3)
    assert "the ranking is used" in caplog.text and "lamp" not in caplog.text


async def test_a_cancel_is_not_swallowed():
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(Router(TOOLS, model=ScriptedModel(delay(30, "t2"))).pick("lamp"), 0.05)


async def test_a_model_by_name_is_asked_by_pick_alone(monkeypatch):
    with FakeProvider('["t2"]') as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        router = Router(TOOLS, model="chat:small")
        assert router.search("lamp")[0].name == "turn_on"
        assert names(await router.pick("lamp")) == ["t2"]
