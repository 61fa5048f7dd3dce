"""Limits, and input that must never give a 5xx."""

import copy
import json
import sqlite3
import subprocess

import pytest
from servers import CACHE, missing
from service.rig import client, new_key, problem

from callgate.testing import FakeProvider, call

JSON = {"Content-Type": "application/json"}
ODD = [
    *('"\\u0000"', '"\\ud800"', '"\\u2028\\u0085"', '""', '" "', '"~u2"', json.dumps("가" * 300)),
    *("1e999", "NaN", "9" * 400, "9" * 5000, "-1", "null", "true", "[]", "[{}]", "[null]", "{}"),
    *('{"a":1,"a":2}', '{"\\u0000":"\\u0000"}', "[" * 150 + "]" * 150, "[" * 50_000, '{"a":' * 150 + "1" + "}" * 150),
]


def with_each_value_replaced(body, values):
    """The body as JSON text, once for each place in it and each of `values`."""

    def places(value, path):
        members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        for key, member in members:
            yield (*path, key)
            yield from places(member, (*path, key))

    for *parents, last in places(body, ()):
        inner = changed = copy.deepcopy(body)
        for key in parents:
            inner = inner[key]
        inner[last] = "HERE"
        for value in values:
            yield json.dumps(changed).replace('"HERE"', value).encode()


def keeping_alive(site, *grants):
    holder = site.holder(*grants)
    return type(holder)(base_url=site.url, headers={**holder.headers, **JSON}, timeout=60, trust_env=False)


def test_odd_json_anywhere_in_a_body_is_no_server_error(ledger, desks):
    site = desks(ledger).serve()
    user = {"id": "u1", "roles": ["r"], "tenant": "t", "ip": "x"}
    bodies = {
        "/v1/runs": {"message": "low", "user": user, "conversation": "c", "tool_choice": "auto"},
        "/v1/calls": {"tool": "echo", "arguments": {"text": "x"}, "user": "u2", "run_id": None},
        f"/v1/calls/{site.waiting_call()['id']}/reject": {"reason": "x", "by": {"id": "kim", "roles": ["lead"]}},
    }
    with keeping_alive(site) as app, keeping_alive(site, "office", "delegate", ["lead"]) as office:
        for path, body in bodies.items():
            for number, text in enumerate(with_each_value_replaced(body, ODD)):
                holder = office if "reject" in path else app
                response = holder.post(path, content=text, headers={"Idempotency-Key": f"{path}{number}"})
                assert response.status_code < 500, (path, text[:200])
        for path in ("runs/%00", "calls/%ED%A0%80", "conversations/%00?user=u", "conversations/c?user=%00"):
            assert app.get(f"/v1/{path}").status_code in (404, 422)
    assert site.holder("ann", "audit").get("/v1/audit?user=%00&tenant=%00").json() == {"events": []}


@pytest.mark.parametrize("path", ["responses", "chat/completions", "messages"])
def test_a_garbled_provider_reply_is_no_server_error(desk, path):
    site = desk.serve(rate_limit=10**6)
    said = {
        "model": "m",
        "max_tokens": 9,
        "input" if path == "responses" else "messages": [{"role": "user", "content": "x"}],
    }
    with FakeProvider(["Let me see.", call("echo", text="x")]) as provider:
        headers = {"Authorization": f"Bearer {provider.env['OPENAI_API_KEY']}", "anthropic-version": "2023-06-01"}
        reply = client(provider.url).post(f"/v1/{path}", json=said, headers=headers).json()
    with keeping_alive(site) as app:

        def send(text):
            return app.post("/v1/replies", content=b'{"user":"u1","conversation":"c","response":%b}' % text)

        assert send(json.dumps(reply).encode()).json()["calls"][0]["state"] == "done"
        for text in with_each_value_replaced(reply, ['"\\u0000"', "9" * 30, "1e999", "null", "[{}]", "{}"]):
            assert send(text).status_code < 500, text


def test_bad_json_is_refused_with_its_cause(site):
    def send(arguments):
        return site.app.post(
            "/v1/calls", content=b'{"tool":"echo","user":"u1","arguments":%b}' % arguments, headers=JSON
        )

    assert "duplicate" in problem(send(b'{"text":"a","text":"b"}'), 400)
    assert "not valid JSON" in problem(send(b'{"text":"\xff"}'), 400)
    assert "duplicate" in send(json.dumps('{"text":"a","text":"b"}').encode()).json()["reason"]
    assert send('{"text":"<b>아이폰</b>\'; --"}'.encode()).json()["result"] == "<b>아이폰</b>'; --"
    assert "Content-Type" in problem(site.app.post("/v1/calls", data={"tool": "echo"}), 415)
    detail = problem(site.app.post("/v1/runs", json={"mesage": "hunter2", "user": "u1"}), 422)
    assert "message: Field required" in detail
    assert "hunter2" not in detail
    problem(site.app.delete("/v1/runs"), 405)


def test_a_body_over_the_limit_is_refused_declared_or_not(desk):
    site = desk.serve(max_body=1000)
    body = json.dumps({"tool": "echo", "arguments": {"text": "x"}, "user": "u1"}).encode()
    assert site.app.post("/v1/calls", content=body.ljust(1000), headers=JSON).status_code == 200
    for path in ("/v1/calls", "/console/sign-in"):
        for content in (body.ljust(1001), iter([body.ljust(600)] * 2)):
            assert "1,000 bytes" in problem(site.app.post(path, content=content, headers=JSON), 413)


def test_the_rate_is_limited_for_each_key_and_for_each_address_without_one(desk):
    site = desk.serve(rate_limit=2)
    nobody = client(site.url)
    assert [site.app.get("/v1/tools").status_code for _ in range(3)] == [200, 200, 429]
    guesses = [nobody.get("/v1/tools", headers={"X-Forwarded-For": f"192.0.2.{n}"}).status_code for n in range(3)]
    assert guesses == [401, 401, 429]
    refused = nobody.get("/console")
    assert "2 requests a minute" in problem(refused, 429)
    assert 0 < int(refused.headers["retry-after"]) <= 30
    assert (site.lead.get("/v1/tools").status_code, nobody.get("/healthz").status_code) == (200, 200)


def test_a_ledger_that_is_out_gives_503_and_keeps_its_name_to_itself(site, tmp_path):
    with sqlite3.connect(tmp_path / "ledger.db") as connection:
        connection.executescript("DROP TABLE callgate_keys")
    assert "ledger.db" not in problem(site.start("low"), 503)


def test_schemathesis_finds_no_server_error(desk, tmp_path):
    if not (program := CACHE / "schemathesis/bin/schemathesis").exists():
        missing("schemathesis (scripts/schemathesis.sh)")
    site = desk.serve(rate_limit=10**6)
    site.waiting_call()
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    answers = "/(approve|reject|resolve|pause|unpause|pauses)$"
    running = [
        subprocess.Popen(
            [
                *(program, "run", f"{site.url}/openapi.json", "--checks", checks),
                *("--header", f"Authorization: Bearer {new_key(site.gate, 'fuzz', scopes)[1]}", which, answers),
                *("--seed", "1", "--max-examples", "15", "--phases", "fuzzing", "--generation-database", "none"),
                *("--suppress-health-check", "all", "--request-timeout", "60", "--no-color"),
            ],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for scopes, which in (("run audit", "--exclude-path-regex"), ("delegate", "--include-path-regex"))
    ]
    outputs = [process.communicate()[0] for process in running]
    print(*outputs)
    assert [process.returncode for process in running] == [0, 0]
    assert site.holder("ann", "audit").get("/v1/audit?state=invalid").json()["events"]  # It got past the door.
