"""A call, a run, an event or a handled reply can be returned from a web handler as it is."""

import copy
import dataclasses
import json
import pickle

import pytest
from fastapi import FastAPI
from fastapi.encoders import jsonable_encoder
from gate.rig import reply
from pydantic import TypeAdapter
from pydantic_core import to_json
from starlette.testclient import TestClient

from callgate import Agent, Gate, tool
from callgate.testing import ScriptedModel, call

GIVEN = {"name": "kim", "password": "CANARY"}


@tool
def sign_in(name: str, password: str) -> bool:
    """Sign in."""
    return True


@pytest.fixture(scope="module")
def views():
    with Gate([sign_in], ledger="sqlite://") as gate:
        model = ScriptedModel([call("sign_in", GIVEN), call("sign_in", GIVEN | {"x": 1})])
        *events, run = Agent(model, gate).stream_sync("Go", user="u")
        handled = gate.handle_sync(reply(("sign_in", GIVEN)), user="u", conversation="c")
    return {"run": run, "call": run.calls[0], "invalid": run.calls[1], "event": events[0], "handled": handled}


@pytest.mark.parametrize("name", ["run", "call", "invalid", "event", "handled"])
def test_every_ordinary_form_is_masked(views, name):
    view, app = views[name], FastAPI()
    app.get("/plain")(lambda: view)
    app.get("/inside")(lambda: {"all": [view]})
    app.get("/typed", response_model=type(view))(lambda: view)
    client = TestClient(app)
    forms = [client.get(path).text for path in ("/plain", "/inside", "/typed")]
    forms += [jsonable_encoder(view), dataclasses.asdict(view), dataclasses.astuple(view), repr(view)]
    forms += [to_json(view), TypeAdapter(type(view)).dump_json(view), TypeAdapter(type(view)).dump_python(view)]
    for form in map(str, forms):
        assert "CANARY" not in form and "***" in form and "kim" in form
    assert client.get("/openapi.json").status_code == 200


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda view: pickle.loads(pickle.dumps(view))])
def test_the_real_values_are_still_there_and_in_a_copy(views, duplicate):
    copies = {name: duplicate(view) for name, view in views.items()}
    assert copies == views
    calls = copies["call"], copies["run"].calls[0], copies["event"].call, dataclasses.replace(views["call"], step=9)
    assert [each.arguments for each in calls] == [GIVEN] * 4
    assert "CANARY" in json.dumps(dataclasses.replace(copies["handled"], text="").items)
