import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from fastapi import FastAPI
from service.rig import client, desk_reply, in_ledger, in_thread, new_key, problem, signed, until

from callgate import Agent, User
from callgate.ledger import access
from callgate.service import create_app, sse
from callgate.testing import ScriptedModel, delay, http_error

STREAM = {"Accept": "text/event-stream"}


def events_of(response):
    frames = [frame.split("\n") for frame in response.text.strip().split("\n\n")]
    return [(name.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for name, _, data in frames]


def test_a_run_is_answered_whole_and_can_be_read_again(site):
    user = {"id": "u1", "roles": ["customer"], "email": "u1@example.com", "self": "an attribute like any other"}
    run = site.start("low", user=user, conversation="c/1", headers={"X-Request-Id": "r-1"}).json()

    assert (run["status"], run["text"]) == ("done", 'Result: {"ticket":1}')
    assert site.tickets == [(User(**user, ip="127.0.0.1", request_id="r-1"), "low")]
    assert site.app.get(f"/v1/runs/{run['id']}").json() == run
    described = site.app.get("/openapi.json").json()["components"]["schemas"]
    assert [set(run), set(run["calls"][0])] == [set(described[name]["properties"]) for name in ("Run", "Call")]
    history = site.app.get("/v1/conversations/c/1", params={"user": "u1"}).json()["messages"]
    assert [history[0]["text"], history[-1]["text"]] == ["low", run["text"]]
    problem(site.app.get("/v1/conversations/c/1", params={"user": "u2"}), 403)


@pytest.mark.parametrize("how", [{"headers": STREAM}, {"stream": True}])
def test_a_run_streams(site, how):
    response = site.start("low", **how)
    events = events_of(response)

    assert response.headers["content-type"].startswith("text/event-stream")
    assert [name for name, _ in events if name != "text"] == ["started", "proposed", "decided", "finished", "run"]
    assert "".join(data["text"] for name, data in events if name == "text") == events[-1][1]["text"]
    assert events[0][1]["run_id"] == events[-1][1]["id"]


def test_a_quiet_stream_has_a_heartbeat_and_no_event_holds_a_line_break(desk, monkeypatch):
    monkeypatch.setattr(sse, "_HEARTBEAT_SECONDS", 0.02)
    text = "a\u2028b\u2029c\x85d\r\ne"
    desk.agent = Agent(ScriptedModel(delay(0.3, text)), desk.gate)
    lines = desk.serve().start("Hello", stream=True).text.splitlines()

    assert ": still working" in lines
    assert all(line.startswith((": ", "event: ", "data: ", "id: ")) for line in lines if line)
    assert json.loads(lines[-2].removeprefix("data: "))["text"] == text


def test_a_stream_that_cannot_start_is_an_http_error(site):
    site.start("low", conversation="c1")
    assert "another user" in problem(site.start("low", conversation="c1", user="u2", headers=STREAM), 403)


@pytest.mark.parametrize("stream", [True, False])
def test_a_dropped_connection_stops_nothing(site, stream):
    body, headers = {"message": "hold", "user": "u1", "stream": stream}, {"Idempotency-Key": "k"}
    with pytest.raises(httpx2.ReadTimeout):
        site.app.post("/v1/runs", json=body, headers=headers, timeout=httpx2.Timeout(60, read=0.3))
    until(site.holding.is_set)

    retried = site.start("hold", headers=headers)
    assert (retried.status_code, retried.json()["status"]) == (202, "running")
    site.release.set()
    until(lambda: site.status(retried.json()["id"]) == "done")
    assert [call.state for call in site.gate.get_run_sync(retried.json()["id"]).calls] == ["done"]


def test_an_idempotency_key_holds_across_instances_and_rotation(pair):
    secret, headers = new_key(pair[0].gate, "shop")[1], {"Idempotency-Key": "order-1"}
    with ThreadPoolExecutor(6) as pool:
        sent = pool.map(lambda site: site.start("low", client(site.url, secret), headers), pair * 3)
    (run_id,) = {response.json()["id"] for response in sent}

    successor = client(pair[1].url, in_ledger(pair[0].gate, lambda tx: access.rotate_key(tx, "shop", 60))[1])
    assert pair[1].start("low", successor, headers).json()["id"] == run_id
    for other in ({"message": "critical"}, {"message": "low", "user": "u2"}, {"message": "low", "conversation": "c"}):
        assert "another request" in problem(pair[1].start(by=successor, headers=headers, **other), 422)
    assert len(pair[0].tickets + pair[1].tickets) == 1
    assert pair[0].start("low", headers=headers).json()["id"] != run_id  # Another application's key.


def test_a_run_goes_on_once_after_an_answer_given_anywhere(pair):
    first, second = pair
    by_http, by_python = first.waiting_call(), first.waiting_call()
    assert [call["id"] for call in second.lead.get("/v1/pending").json()["calls"]] == [by_http["id"], by_python["id"]]

    assert second.lead.post(f"/v1/calls/{by_http['id']}/approve").json()["approver"] == "lee"
    first.gate.approve_sync(by_python["id"], by=User("kim", ["lead"]))

    until(lambda: {first.status(call["run_id"]) for call in (by_http, by_python)} == {"done"})
    assert len(first.tickets + second.tickets) == 2


def test_a_slow_run_holds_up_no_other(desk):
    def reply(asked):
        answer = desk_reply(asked)
        return delay(60, answer) if asked.results and "slow" in asked.results[0] else answer

    site = desk.serve(Agent(ScriptedModel(reply, repeat=True), desk.gate))
    slow, quick = site.waiting_call(), site.waiting_call()
    site.lead.post(f"/v1/calls/{slow['id']}/reject", json={"reason": "slow"})
    until(lambda: site.status(slow["run_id"]) == "running")
    site.lead.post(f"/v1/calls/{quick['id']}/reject", json={"reason": "Too small a matter."})

    until(lambda: site.status(quick["run_id"]) == "done")
    assert "Too small a matter." in site.gate.get_run_sync(quick["run_id"]).text
    assert site.status(slow["run_id"]) == "running"
    assert site.app.post(f"/v1/runs/{slow['run_id']}/cancel").json()["status"] == "stopped"


@pytest.mark.parametrize(("answer", "body"), [("approve", {}), ("reject", {}), ("resolve", {"happened": True})])
def test_a_second_answer_conflicts_unless_it_is_a_retry(site, answer, body):
    call = site.start("crash" if answer == "resolve" else "critical").json()["calls"][0]
    path, headers = f"/v1/calls/{call['id']}/{answer}", {"Idempotency-Key": "k"}

    assert [site.lead.post(path, json=body, headers=headers).status_code for _ in range(2)] == [200, 200]
    problem(site.lead.post(path, json=body), 409)
    problem(site.lead.post(path, json=body, headers={"Idempotency-Key": "another"}), 409)
    problem(site.lead.post(f"/v1/calls/other/{answer}", json=body, headers=headers), 422)


def test_the_application_withdraws_a_call_for_its_user(site):
    call = site.app.post(f"/v1/calls/{site.waiting_call()['id']}/withdraw").json()
    assert (call["state"], call["approver"]) == ("rejected", "u1")
    until(lambda: site.status(call["run_id"]) == "done")


@pytest.mark.parametrize("stream", [True, False])
def test_a_failed_run_is_resumed(desk, stream):
    site = desk.serve(Agent(ScriptedModel(http_error(500), "Here now."), desk.gate))
    run = site.start("hello").json()
    response = site.app.post(f"/v1/runs/{run['id']}/resume", headers=STREAM if stream else {})
    resumed = events_of(response)[-1][1] if stream else response.json()
    assert (run["status"], resumed["status"], resumed["text"]) == ("failed", "done", "Here now.")


def test_a_run_that_a_shutdown_interrupts_goes_on_in_the_next_instance(desk):
    model = ScriptedModel(delay(60, "Too late."), "From the next one.")
    with in_thread(create_app(Agent(model, desk.gate))) as url:
        started = desk.start("hello", client(url, new_key(desk.gate)[1]), wait=False)
        until(lambda: model.requests)
    assert started.status_code == 202

    desk.serve(Agent(model, desk.gate))
    until(lambda: desk.gate.get_run_sync(started.json()["id"]).text == "From the next one.")


def test_a_model_that_is_not_set_up_is_no_fault_of_the_request(desk):
    assert "OPENAI_API_KEY" in problem(desk.serve(Agent("openai:any", desk.gate)).start("hello"), 503)


def test_mounted_under_a_prefix_it_works_without_a_lifespan(desk):
    host, loops = FastAPI(), []
    host.mount("/ai gate", create_app(desk.agent))

    @host.get("/loop")
    async def loop():
        loops.append(asyncio.get_running_loop())

    async def instructions(user):
        loops.append(asyncio.get_running_loop())

    desk.agent.instructions = instructions
    with in_thread(host) as url:
        client(url).get("/loop")
        url += "/ai%20gate"
        call = desk.waiting_call(client(url, new_key(desk.gate)[1]))
        desk.gate.approve_sync(call["id"], User("kim", ["lead"]))
        until(lambda: desk.status(call["run_id"]) == "done")

        headers = signed(*new_key(desk.gate, signing=True), "GET", "/v1/tools?api=chat")
        assert client(url).get("/v1/tools?api=chat", headers=headers).status_code == 200
        assert client(url).get("/").headers["location"] == "/ai%20gate/console"
    assert len(loops) == 3
    assert len(set(loops)) == 1  # The host's async clients work in a run that goes on by itself.
