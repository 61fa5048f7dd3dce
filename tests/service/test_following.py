"""Following a run over HTTP, with a key or with a browser's token. The model is scripted."""

import json

import pytest
from service.rig import client, in_ledger, in_thread, new_key, problem

from callgate.ledger import access
from callgate.service import create_app, sse


def frames_of(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    frames = [frame for frame in response.text.split("\n\n") if frame and not frame.startswith(":")]
    found = [dict(line.split(": ", 1) for line in frame.split("\n")) for frame in frames]
    return [frame | {"data": json.loads(frame["data"])} for frame in found]


def text_of(frames):
    return "".join(frame["data"]["text"] for frame in frames if frame["event"] == "text")


def test_another_instance_goes_on_from_any_frame_of_a_stream(pair):
    first, second = pair
    frames = frames_of(first.start("low", stream=True))
    path = f"/v1/runs/{frames[0]['data']['run_id']}/events"
    for had, frame in enumerate(frames[:-1], 1):
        rest = frames_of(second.app.get(path, params={"after": "older"}, headers={"Last-Event-ID": frame["id"]}))
        assert text_of(rest) == text_of(frames[had:])
        assert [each for each in rest if each["event"] in ("finished", "run")] == [
            each for each in frames[had:] if each["event"] in ("finished", "run")
        ]
    assert frames_of(second.app.get(path, params={"after": frames[-1]["id"]})) == frames[-1:]
    assert second.app.get(path, headers={"Last-Event-ID": frames[-1]["id"]}).status_code == 204


def test_a_token_gives_the_customers_form_of_one_run_across_an_approval(pair):
    first, second = pair
    call, browser = first.waiting_call(), client(second.url)
    made = first.app.post(f"/v1/runs/{call['run_id']}/tokens").json()
    response = browser.get(made["path"])
    frames = frames_of(response)
    assert [frame["event"] for frame in frames] == ["proposed", "decided", "waiting", "run"]
    assert (response.headers["access-control-allow-origin"], "lead" in response.text) == ("*", False)
    assert frames_of(first.app.get(f"/v1/runs/{call['run_id']}/events?view=customer")) == frames
    assert frames_of(client(second.url, made["token"]).get("/customer/events?view=full")) == frames
    assert made["token"][-64:] not in str(
        in_ledger(first.gate, lambda tx: tx.tuples("SELECT * FROM callgate_requests"))
    )

    again = {"Last-Event-ID": frames[-1]["id"]}
    assert frames_of(browser.get(made["path"], headers=again)) == frames[-1:]
    first.lead.post(f"/v1/calls/{call['id']}/approve", json={})
    rest = frames_of(browser.get(made["path"], headers=again))
    assert ([frame["event"] for frame in rest[:3]], rest[-1]["data"]["status"]) == (
        ["decided", "finished", "text"],
        "done",
    )


def test_what_may_not_be_followed_is_refused(site, pass_time):
    key, secret = new_key(site.gate, "shop")
    run_id, browser = site.start("low").json()["id"], client(site.url)
    events, tokens = f"/v1/runs/{run_id}/events", f"/v1/runs/{run_id}/tokens"
    short, revoked = site.app.post(tokens, json={"seconds": 60}).json(), client(site.url, secret).post(tokens).json()

    assert "not the id of an event" in problem(site.app.get(events, params={"after": "7"}), 422)
    assert "not the id of an event" in problem(browser.get(short["path"] + "&after=7"), 422)
    problem(site.app.post(tokens, json={"seconds": 10**6}), 422)
    problem(site.holder("ann", "audit").post(tokens), 403)
    problem(site.lead.get(events), 403)
    stranger = site.holder("other", tenant="other")
    problem(stranger.get(events), 404)
    problem(stranger.post(tokens), 404)
    problem(site.app.get(f"/v1/runs/{site.gate.call_sync('echo', {'text': 'a'}, user='u1').run_id}/events"), 409)
    problem(client(site.url, short["token"]).get(events), 401)
    problem(browser.get("/customer/events", params={"token": secret}), 401)
    assert "Last-Event-ID" in browser.options("/customer/events").headers["access-control-allow-headers"]

    in_ledger(site.gate, lambda tx: access.revoke_key(tx, key.id))
    problem(browser.get(revoked["path"]), 401)
    pass_time(61)
    problem(browser.get(short["path"]), 401)


@pytest.mark.parametrize("end", ["shutdown", "revocation"])
def test_a_quiet_stream_has_heartbeats_and_ends_cleanly(desk, monkeypatch, end):
    monkeypatch.setattr(sse, "_HEARTBEAT_SECONDS", 0.02)
    with in_thread(app := create_app(desk.agent)) as url:
        reader = client(url, new_key(desk.gate)[1])
        run_id = desk.start("hold", reader, wait=False).json()["id"]
        with reader.stream("GET", f"/v1/runs/{run_id}/events") as response:
            lines = response.iter_lines()
            assert ": still working" in lines
            if end == "shutdown":
                app.state.service.worker.is_stopping = True
            else:
                in_ledger(desk.gate, lambda tx: access.revoke_key(tx, "app"))
            assert "event: run" not in list(lines)
        assert desk.status(run_id) == "running"
        desk.release.set()
