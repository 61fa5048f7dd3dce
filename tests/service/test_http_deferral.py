"""An HTTP tool that answers 202, and says later how the work ended."""

import asyncio
from datetime import UTC, datetime

import pytest
from service.rig import SECRET, Endpoint, client, in_thread, new_key, until
from standardwebhooks import Webhook as Verifier

from callgate import Agent, ConfigError, allow, http_tool, testing
from callgate.service import config, create_app

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
HTML = {"Content-Type": "text/html"}


@pytest.fixture(scope="module")
def server():
    with Endpoint() as made:
        yield made


@pytest.fixture
def endpoint(server):
    server.answer, server.received = lambda received: (202, b""), []
    return server


@pytest.fixture
def gate_with(endpoint, sqlite_gates):
    def make(url=endpoint.url, **options):
        return sqlite_gates([http_tool("refund", "Refund.", SCHEMA, url, secret=SECRET, **options)], [allow("*")])

    return make


def refund(gate, order=7):
    return gate.call_sync("refund", {"order": order}, user="u")


def hours_left(call):
    return round((call.expires_at - datetime.now(UTC)).total_seconds() / 3600)


@pytest.mark.parametrize("effect", ["write", "read"])
def test_the_signed_request_has_the_id_that_completes_the_call(gate_with, endpoint, effect):
    gate = gate_with(effect=effect, **({"key": ["order"]} if effect == "write" else {}))
    call = refund(gate)
    assert (call.state, hours_left(call)) == ("deferred", 24)
    (received,) = endpoint.received
    done = gate.complete_sync(Verifier(SECRET).verify(received.body, received.headers)["call_id"], {"cents": 5})
    assert (done.id, done.state, done.result) == (call.id, "done", {"cents": 5})


def test_any_202_defers_and_gives_what_can_be_read_of_it(gate_with, endpoint, caplog):
    gate = gate_with(deferred_timeout="3h", max_response=5)
    job = b'{"reference": "j1", "timeout": "2h"}'
    cases = [
        ([job], "j1", 2),
        ([job, HTML], "j1", 2),
        ([b"\n" + job + b"\n<b>Notice</b>: \xff"], "j1", 2),
        ([b"\xef\xbb\xbf" + job + b"\r\n"], "j1", 2),
        (['{"reference": "\xfc"}'.encode("cp1252"), {"Content-Type": "text/plain; charset=cp1252"}], "\xfc", 3),
        ([{"reference": 0, "timeout": 7200, "note": "CANARY"}], "0", 2),
        ([job, {"Location": "/jobs/1"}], "j1", 2),
        ([{"reference": "", "timeout": None}, {"Location": "/jobs/1"}], "/jobs/1", 3),
        ([{"reference": "x" * 5000}], "x" * 1000, 3),
        ([job, {"Content-Length": 500}], "j1", 2),
        ([job[:9], {"Content-Length": 500}], None, 3),
        ([job, {"Content-Type": "text/plain; charset=nonsense"}], None, 3),
        ([job, {"Content-Encoding": "gzip"}], None, 3),
        *(([body], None, 3) for body in (b"", b"CANARY", b"\xff", b"[" * 5000, b"x" * 2_000_000, [1], None, {})),
        *(([{"reference": bad, "timeout": "2h"}], None, 2) for bad in (True, 1.5, ["CANARY"], {})),
        *(
            ([{"reference": "j1", "timeout": bad}], "j1", 3)
            for bad in ("CANARY", "600", "1M", "", 0, -1, 1e99, True, [], float("nan"))
        ),
    ]
    for order, (answer, reference, hours) in enumerate(cases):
        endpoint.answer = lambda received, answer=answer: (202, *answer)
        call = refund(gate, order)
        assert (call.state, call.reference, hours_left(call)) == ("deferred", reference, hours), order
        assert "CANARY" not in call.output and "j1" not in call.output
    assert "`timeout` that can't be read" in caplog.text and "CANARY" not in caplog.text


async def test_a_script_that_keeps_the_connection_while_it_works_has_deferred(gate_with, monkeypatch):
    monkeypatch.setattr("callgate.tools.accepted._BODY_SECONDS", 0.05)

    async def work_on(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b'HTTP/1.1 202 Accepted\r\nConnection: close\r\n\r\n{"reference": "j1"}')
        await reader.read()
        writer.close()

    async with await asyncio.start_server(work_on, "127.0.0.1") as script:
        gate = gate_with(f"http://127.0.0.1:{script.sockets[0].getsockname()[1]}")
        call = await gate.call("refund", {"order": 7}, user="u")
    assert (call.state, call.reference) == ("deferred", "j1")


@pytest.mark.parametrize(("status", "state"), [(200, "done"), (202, "unknown")])
def test_the_check_is_asked_about_the_completion_and_cannot_defer(gate_with, endpoint, status, state):
    endpoint.answer = lambda received: (status if received.path == "/check" else 202, True)
    gate = gate_with(verify_url=f"{endpoint.url}/check")
    call = refund(gate)
    assert len(endpoint.received) == 1
    assert gate.complete_sync(call.id, "sent").state == state
    assert endpoint.received[1].json["result"] == "sent"


def test_facts_cannot_be_deferred(gate_with, endpoint):
    endpoint.answer = lambda received: (202, {"paid": True})
    assert refund(gate_with(facts_url=f"{endpoint.url}/facts")).state == "skipped"
    assert [each.path for each in endpoint.received] == ["/facts"]


def test_a_bad_default_time_out_is_refused_when_the_tool_is_made(gate_with):
    with pytest.raises(ConfigError, match="Tool 'refund': deferred_timeout needs a unit"):
        gate_with(deferred_timeout="90")


FILE = """
[[tool]]
name = "refund"
description = "Refund an order."
url = "{url}"
deferred_timeout = "2h"
parameters = {{ type = "object", properties.order.type = "integer" }}
"""


def test_a_tool_of_a_file_reports_back_to_the_service_which_goes_on_with_the_run(endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("CALLGATE_TOOL_SECRET", SECRET)
    (tmp_path / "policy.toml").write_text('[[rule]]\ntools = "refund"\nthen = "allow"\n')
    (tmp_path / "app.toml").write_text('policy = "policy.toml"\nledger = "l.db"\n' + FILE.format(url=endpoint.url))
    model = testing.ScriptedModel(
        [testing.call("refund", order=order) for order in range(3)], lambda asked: " ".join(asked.results)
    )

    def accept(received):
        if received.json["arguments"]["order"] == 0:
            report(received, "complete", result="Quicker than the 202.")
        return 202, {"reference": "j1"}

    def report(received, what, **body):
        return jobs.post(f"/v1/calls/{received.json['call_id']}/{what}", json=body).raise_for_status().json()

    endpoint.answer = accept
    with (
        config.load(tmp_path / "app.toml") as gate,
        in_thread(create_app(agent := Agent(model, gate))) as url,
        client(url, new_key(gate, "jobs", "complete")[1]) as jobs,
    ):
        run = agent.run_sync("Refund them.", user="u")
        assert (run.status, [hours_left(each) for each in run.deferred]) == ("deferred", [2, 2])
        _, second, third = endpoint.received
        assert report(second, "progress", message="Sent", done=1, total=2)["progress"]["message"] == "Sent"
        assert [report(second, "complete", result="Refunded.")["state"] for _ in range(2)] == ["done", "done"]
        report(third, "fail", reason="The card has expired.")
        text = until(lambda: gate.get_run_sync(run.id).text)
    assert text == "Quicker than the 202. Refunded. Error: the call failed. The card has expired."
    assert len(endpoint.received) == 3
