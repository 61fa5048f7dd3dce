"""Who gets in, and what each may see."""

import re

import pytest
from fastapi import FastAPI, HTTPException
from service.console.desk import PAGES, POLICY, new_key, serving, text_of, tools, waiting

from callgate import User, ask
from callgate.gate.gate import runtime_of
from callgate.ledger import access
from callgate.service import create_app

PROXY = {"user_header": "X-User", "roles_header": "X-Roles", "tenant_header": "X-Tenant"}


def host_user(request):
    name = request.headers.get("x-staff")
    return name and User(name, ["lead"])


async def async_host_user(request):
    return host_user(request)


def test_only_the_sign_in_page_is_open(sqlite_gate, sites):
    call = waiting(sqlite_gate)
    stranger = sites.visitor(sites.serve(sqlite_gate))
    for path in (*PAGES, "/", f"/runs/{call.run_id}", "/nothing"):
        response = stranger.get(path)
        assert (response.status_code, response.text) == (303, "")
        assert response.headers["location"].startswith("/console/sign-in")
    sent = stranger.post(f"/calls/{call.id}", csrf=stranger.token("/sign-in"), answer="approve")
    assert sent.headers["location"] == "/console/sign-in"
    assert sqlite_gate.get_call_sync(call.id).state == "waiting"
    assert stranger.get(headers={"X-Requested-With": "console"}).status_code == 401
    assert stranger.get("/static/console.css").headers["content-type"].startswith("text/css")
    assert stranger.get("/static/site.py").status_code == 404


def test_signing_in(sqlite_gate, sites):
    base = sites.serve(sqlite_gate)
    visitor, key = sites.visitor(base), new_key(sqlite_gate)
    for wrong in ("", "x", key[:-1], "한\x00글"):
        assert visitor.sign_in(wrong).status_code == 401
    assert "only starts runs" in visitor.sign_in(new_key(sqlite_gate, "app", ["run"], [])).text
    before = visitor.http.cookies["callgate_console"]
    response = visitor.sign_in(f" {key}\n", next="/audit?tool=refund")
    assert response.headers["location"] == "/console/audit?tool=refund"
    assert {"HttpOnly", "SameSite=lax", "Path=/console"} <= set(response.headers["set-cookie"].split("; "))
    assert visitor.http.cookies["callgate_console"] != before
    assert sites.visitor(base, {"Cookie": f"callgate_console={before}"}).get().status_code == 303
    for elsewhere in ("//example.invalid", "https://example.invalid", "/runs/../../v1", "/runs/..", "/audit?\r\na: b"):
        assert visitor.get("/sign-in", next=elsewhere).headers["location"] == "/console"


@pytest.mark.parametrize("ending", ["sign-out", "revoked", "expired"])
def test_a_session_holds_on_every_instance_until_it_ends(gates, gate, sites, ending):
    visitor, ledger = sites.signed_in(sites.serve(gate), gate), runtime_of(gate).ledger
    secret = visitor.http.cookies["callgate_console"]
    other = sites.visitor(sites.serve(gates(tools([]), POLICY)), {"Cookie": f"callgate_console={secret}"})
    assert other.token() == visitor.token()
    assert secret not in str(ledger.read_blocking(lambda tx: tx.tuples("SELECT * FROM callgate_sessions")))
    if ending == "sign-out":
        assert other.post("/sign-out", csrf=visitor.token()).status_code == 303
    elif ending == "revoked":
        ledger.write_blocking(lambda tx: access.revoke_key(tx, "dana"))
    else:
        ledger.write_blocking(lambda tx: tx.execute("UPDATE callgate_sessions SET expires_at = expires_at - 43200"))
    assert (visitor.get().status_code, other.get().status_code) == (303, 303)


@pytest.mark.parametrize("mode", ["key", "host", "async host", "proxy"])
def test_an_answer_needs_our_own_form_in_every_mode(sqlite_gate, sites, mode):
    call = waiting(sqlite_gate)
    options = {
        "key": {},
        "host": {"identify": host_user},
        "async host": {"identify": async_host_user},
        "proxy": {**PROXY, "trusted_proxies": ["127.0.0.1"]},
    }[mode]
    base = sites.serve(sqlite_gate, **options)
    visitor = sites.visitor(base, {"X-Staff": "dana", "X-User": "dana", "X-Roles": "staff, lead"})
    if mode == "key":
        assert visitor.post("/sign-in", key=new_key(sqlite_gate)).status_code == 403
        visitor.sign_in(new_key(sqlite_gate))
    token, path = visitor.token(), f"/calls/{call.id}"
    refused = [
        visitor.post(path, answer="approve"),
        visitor.post(path, answer="approve", csrf="한"),
        visitor.post(path, answer="approve", csrf=sites.visitor(base).token("/sign-in")),
        visitor.post(path, {"Sec-Fetch-Site": "same-site"}, answer="approve", csrf=token),
        visitor.post(path, {"Origin": "http://example.invalid"}, answer="approve", csrf=token),
        visitor.post(path, {"Origin": "null"}, answer="approve", csrf=token),
        visitor.post("/sign-out"),
    ]
    assert [response.status_code for response in refused] == [403] * len(refused)
    assert visitor.get(path, answer="approve", csrf=token).status_code == 200
    assert sqlite_gate.get_call_sync(call.id).state == "waiting"
    assert visitor.post(path, {"Origin": base.removesuffix("/console")}, answer="approve", csrf=token).is_redirect
    assert sqlite_gate.get_call_sync(call.id).approver == "dana"


def test_a_proxys_headers_count_only_from_that_proxy(sqlite_gate, sites):
    waiting(sqlite_gate, tenant="acme", note="for acme")
    headers = {"X-User": "민지".encode(), "X-Roles": "auditor", "X-Tenant": "acme", "X-Forwarded-Proto": "https"}
    direct = sites.visitor(sites.serve(sqlite_gate, **PROXY, trusted_proxies=["192.0.2.1"]), headers)
    assert direct.get().status_code == 303
    assert "Secure" not in direct.get("/sign-in").headers["set-cookie"]
    base = sites.serve(sqlite_gate, **PROXY, trusted_proxies=["127.0.0.0/8"])
    page = sites.visitor(base, headers).get()
    assert "민지 in acme" in text_of(page) and "for acme" in page.text and "Sign out" not in page.text
    assert "Secure" in page.headers["set-cookie"]
    assert sites.visitor(base, headers).get("/overview").status_code == 200
    assert sites.visitor(base, {"X-User": "dana"}).get("/overview").status_code == 403
    assert sites.visitor(base, [("X-User", "a"), ("X-User", "b")]).get().status_code == 403
    assert sites.visitor(base, {"X-User": b"\xff"}).get().status_code == 400


def test_a_host_that_fails_lets_nobody_in(sqlite_gate, sites):
    def identify(request):
        if "broken" in request.query_params:
            raise RuntimeError("the host's secret")
        if "odd" in request.query_params:
            return True
        raise HTTPException(303, headers={"Location": "/login"})

    visitor = sites.visitor(sites.serve(sqlite_gate, identify=identify))
    assert visitor.get().headers["location"] == "/login"
    for response in (visitor.get(broken=1), visitor.get(odd=1)):
        assert response.status_code == 500 and "secret" not in response.text


def test_what_each_scope_and_role_may_see(gate, sites):
    call, other = waiting(gate), gate.call_sync("count", {"number": 1}, user="minji")
    base = sites.serve(gate)
    lead = sites.signed_in(base, gate, name="lead", scopes=["approve"])
    clerk = sites.signed_in(base, gate, name="clerk", scopes=["approve"], roles=[])
    auditor = sites.signed_in(base, gate, name="auditor", scopes=["audit"])
    paths = (*PAGES, f"/runs/{call.run_id}", f"/runs/{other.run_id}")
    assert [lead.get(path).status_code for path in paths] == [200, 403, 403, 403, 403, 200, 404]
    assert [clerk.get(path).status_code for path in paths] == [200, 403, 403, 403, 403, 404, 404]
    assert [auditor.get(path).status_code for path in paths] == [200] * 7
    assert call.id not in clerk.get().text
    assert call.id in auditor.get().text and 'name="answer"' not in auditor.get().text
    assert [visitor.answer(call, "approve").status_code for visitor in (clerk, auditor)] == [403, 403]
    assert lead.answer(call, "approve").status_code == 303
    assert lead.get(f"/runs/{call.run_id}").status_code == 200


def test_tenants_never_see_each_other(gate, sites):
    calls = {}
    for tenant in ("acme", "zenith", None):
        name = f"of-{tenant}"
        calls[tenant] = waiting(gate, user=name, tenant=tenant)
        for _ in range(11):  # Enough for an alert.
            gate.call_sync(f"tool-{name}", {}, user=User(name, tenant=tenant))
        runtime_of(gate).ledger.write_blocking(
            lambda tx, row=(tenant or "", f"broken-{name}"): tx.execute(
                "INSERT INTO callgate_breakers VALUES (?, ?, 5, 1)", *row
            )
        )
    base = sites.serve(gate, **PROXY, trusted_proxies=["127.0.0.1"])
    for tenant in calls:
        visitor = sites.visitor(base, {"X-User": "dana", "X-Roles": "lead, auditor", "X-Tenant": tenant or ""})
        assert "of-acme" not in visitor.get("/audit", tenant="acme").text or tenant == "acme"
        for path in PAGES:
            assert set(re.findall("of-(acme|zenith|None)", visitor.get(path).text)) == {str(tenant)}
        for call in (call for owner, call in calls.items() if owner != tenant):
            assert visitor.get(f"/runs/{call.run_id}").status_code == 404
            assert visitor.answer(call, "approve").status_code == 404
            assert "No events found" in visitor.get("/audit", run=call.run_id).text
    of_acme, of_all = (sites.signed_in(base, gate, name=f"a-{t}", scopes=["audit"], tenant=t) for t in ("acme", None))
    assert "in all tenants" in text_of(of_all.get("/audit")) and "Tenant" not in of_acme.get("/audit").text
    for path in ("/audit", "/audit/export", "/overview"):
        views = [of_acme.get(path), *(of_all.get(path, tenant=tenant) for tenant in ("zenith", "(none)", ""))]
        seen = [set(re.findall("of-(acme|zenith|None)", view.text)) for view in views]
        assert seen == [{"acme"}, {"zenith"}, {"None"}, {"acme", "zenith", "None"}]


@pytest.mark.parametrize("how", ["mounted", "behind a proxy that strips it"])
def test_under_a_prefix_every_link_keeps_it(sqlite_gate, sites, how):
    call = waiting(sqlite_gate)
    if how == "mounted":
        host = FastAPI()
        host.mount("/ops/gate", create_app(sqlite_gate))
        visitor = sites.visitor(sites.enter_context(serving(host)) + "/ops/gate/console")
    else:
        url = sites.enter_context(serving(create_app(sqlite_gate), root_path="/ops/gate"))
        visitor = sites.visitor(url + "/console")
        visitor.http.event_hooks["response"] = [_keep_cookie(visitor)]
    assert visitor.get("/runs").headers["location"] == "/ops/gate/console/sign-in?next=%2Fruns"
    signed = visitor.sign_in(new_key(sqlite_gate), next="/runs")
    assert signed.headers["location"] == "/ops/gate/console/runs"
    assert "Path=/ops/gate/console" in signed.headers["set-cookie"]
    for path in ("", "/runs", "/audit", "/audit/verify", "/overview", "/pauses", f"/runs/{call.run_id}", "/nothing"):
        links = re.findall('(?:href|src|action)="([^#].*?)"', visitor.get(path).text)
        assert len(links) > 8 and all(link.startswith("/ops/gate/console") for link in links)
    assert visitor.answer(call, "approve").headers["location"] == f"/ops/gate/console/calls/{call.id}"


def _keep_cookie(visitor):
    """The browser's paths have the prefix, so it would send the cookie."""

    def keep(response):
        if cookie := response.headers.get("set-cookie"):
            visitor.http.headers["Cookie"] = cookie.partition(";")[0]

    return keep


@pytest.mark.parametrize("door", ["an old page", "a retried request"])
def test_an_answer_from_before_a_new_ask_does_not_approve_it(gates, sites, effects, door):
    listed = []
    gate = gates(tools(effects), [*POLICY, ask("refund", lambda *_: bool(listed), reason="Sanctions list")])
    base, call = sites.serve(gate), waiting(gate)
    visitor, key = sites.signed_in(base, gate), new_key(gate, "kim")

    def prepare():
        if door == "an old page":
            seen_at = re.search('name="seen_at" value="(.*?)"', visitor.get().text)[1]
            return lambda: visitor.post(f"/calls/{call.id}", csrf=visitor.token(), answer="approve", seen_at=seen_at)
        headers = {"Authorization": f"Bearer {key}", "Idempotency-Key": str(listed)}
        return lambda: visitor.http.post(f"{base.removesuffix('/console')}/v1/calls/{call.id}/approve", headers=headers)

    approve = prepare()
    assert approve().status_code < 400
    listed.append(True)
    assert waiting(gate).id == call.id
    assert (approve().status_code, gate.get_call_sync(call.id).state) == (409, "waiting")
    assert prepare()().status_code < 400 and gate.get_call_sync(call.id).state == "approved"
