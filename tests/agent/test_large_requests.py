"""Earlier files and tools give way when a request is too large. The models are scripted."""

import json

import pytest

from callgate import Agent, File, Router, Tool
from callgate.models import ModelError
from callgate.testing import ScriptedModel, http_error

OVERFLOW = http_error(400, code="context_length_exceeded")


def images(count):
    return [File(b"%100d" % number, "image/png") for number in range(count)]


def files_in(body):
    return json.dumps(body).count("base64")


@pytest.mark.parametrize(("own", "api"), [(8, "chat"), (0, "anthropic")])
def test_an_earlier_file_is_left_out_if_the_message_fits_without_it(sqlite_gates, own, api):
    gate = sqlite_gates([])
    Agent(ScriptedModel("Seen.", api=api), gate).run_sync(images(1), user="u1", conversation="c")
    model = ScriptedModel(lambda asked: OVERFLOW if files_in(asked.body) > own else "Fine.", repeat=True, api="chat")
    assert Agent(model, gate).run_sync(["And now?", *images(own)], user="u1", conversation="c").text == "Fine."
    assert files_in(model.requests[-1]) == own


@pytest.mark.parametrize(("size", "status"), [(1_000_000, "done"), (100, "failed")])
def test_a_large_file_is_left_out_once_the_connection_has_broken_for_two_messages(sqlite_gates, size, status):
    lost = ModelError("The connection broke.", "transient")
    model = ScriptedModel(lambda asked: lost if files_in(asked.body) else "Fine.", repeat=True, api="chat")
    agent = Agent(model, sqlite_gates([]))
    assert agent.run_sync(File(b"x" * size, "image/png"), user="u1", conversation="c").error == "transient"
    assert agent.run_sync("Hello?", user="u1", conversation="c").status == status


def test_the_files_of_a_request_are_bounded_though_the_server_takes_any_size(sqlite_gates, monkeypatch):
    for module in ("turns", "window"):
        monkeypatch.setattr(f"callgate.agent.{module}.MAX_FILE_BYTES", 100)
    model = ScriptedModel("Seen.", repeat=True, api="chat")
    agent = Agent(model, sqlite_gates([]))
    for image in images(4):
        agent.run_sync(image, user="u1", conversation="c")
    assert [files_in(body) for body in model.requests] == [1, 2, 2, 2]


def test_the_tools_of_earlier_messages_make_room_for_those_of_a_new_topic(sqlite_gates):
    def make(number):
        return Tool.from_schema(f"t{number}", f"topic{number // 5}x", {"type": "object"}, lambda arguments, ctx: 1)

    tools = [make(number) for number in range(25)]
    model = ScriptedModel(lambda asked: OVERFLOW if len(asked.tools) > 15 else "Fine.", repeat=True, api="chat")
    agent = Agent(model, sqlite_gates(tools), router=Router(tools))
    for topic in range(5):
        assert agent.run_sync(f"topic{topic}x", user="u1", conversation="c").text == "Fine."
        assert f"topic{topic}x" in json.dumps(model.requests[-1]["tools"])
    assert "topic0x" in json.dumps(model.requests[-1]["messages"])
