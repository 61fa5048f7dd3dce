"""A caller with a loop of its own."""

import json

import pytest
from service.rig import problem


@pytest.fixture
def site(desk):
    return desk.serve(desk.gate)


def chat_reply(severity):
    function = {"name": "create_ticket", "arguments": json.dumps({"severity": severity})}
    message = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "c1", "type": "function", "function": function}],
    }
    return {"id": "r1", "choices": [{"index": 0, "finish_reason": "tool_calls", "message": message}]}


def test_tools_are_listed_plainly_or_for_a_provider(site):
    tools = site.app.get("/v1/tools").json()["tools"]
    assert [(tool["name"], tool["effect"]) for tool in tools] == [("create_ticket", "write"), ("echo", "read")]
    assert site.app.get("/v1/tools?api=anthropic").json()["tools"] == site.gate.definitions("anthropic")


def test_a_refusal_is_a_call(site):
    response = site.app.post("/v1/calls", json={"tool": "create_ticket", "arguments": {"severity": 1}, "user": "u1"})
    assert (response.status_code, response.json()["state"], site.tickets) == (200, "invalid", [])


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "k"}])
def test_the_same_request_runs_the_approved_call(site, headers):
    body = {"tool": "create_ticket", "arguments": '{"severity": "critical"}', "user": "u1"}
    waiting = site.app.post("/v1/calls", json=body, headers=headers).json()
    site.lead.post(f"/v1/calls/{waiting['id']}/approve")
    done = site.app.post("/v1/calls", json=body, headers=headers).json()

    assert (waiting["state"], done["state"], done["id"]) == ("waiting", "done", waiting["id"])
    assert site.app.get(f"/v1/calls/{done['id']}").json() == done
    assert len(site.tickets) == 1


def test_a_retried_call_runs_once_across_instances(pair):
    body, headers = {"tool": "create_ticket", "arguments": {"severity": "low"}, "user": "u1"}, {"Idempotency-Key": "k"}
    first, second = (site.app.post("/v1/calls", json=body, headers=headers).json() for site in pair)
    assert first == second
    problem(pair[1].app.post("/v1/calls", json=body | {"arguments": {"severity": "hold"}}, headers=headers), 422)
    assert len(pair[0].tickets + pair[1].tickets) == 1


def test_calls_join_a_run_that_the_service_named(site):
    body = {"tool": "create_ticket", "arguments": {"severity": "low"}, "user": "u1"}
    run_id = site.app.post("/v1/calls", json=body).json()["run_id"]
    assert site.app.post("/v1/calls", json=body | {"run_id": run_id}).json()["state"] == "repeat"
    problem(site.app.post("/v1/calls", json=body | {"run_id": "my-own"}), 404)


def test_a_providers_reply_is_gated(site):
    body = {"response": chat_reply("critical"), "user": "u1", "conversation": "c1"}
    (waiting,) = site.app.post("/v1/replies", json=body).json()["waiting"]
    site.lead.post(f"/v1/calls/{waiting['id']}/approve")
    for _ in range(2):
        items = site.app.post("/v1/replies", json=body).json()["items"]
        assert items[-1] == {"role": "tool", "tool_call_id": "c1", "content": '{"ticket":1}'}


def test_a_gate_alone_starts_no_runs_but_cancels_them(site):
    assert "no model" in problem(site.start("hello"), 404)
    body = {"tool": "create_ticket", "arguments": {"severity": "critical"}, "user": "u1"}
    run = site.app.post(f"/v1/runs/{site.app.post('/v1/calls', json=body).json()['run_id']}/cancel").json()
    assert (run["status"], run["calls"][0]["state"]) == ("stopped", "skipped")
