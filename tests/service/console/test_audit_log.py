"""The audit log, its check, the overview's troubles and the pauses, over HTTP. The models are scripted."""

import csv
import io
import json
import re

import pytest
from service.console.desk import POLICY, agent_of, new_key, text_of, tools, waiting

from callgate import Agent, Budget, Tool, ToolError, User, limit, settings
from callgate.gate.gate import runtime_of
from callgate.ledger import audit, verification
from callgate.service import verifying
from callgate.testing import ScriptedModel, call, cut_off, http_error

DANA = User("dana", ["lead"])


def sql(gate, statement, *values):
    runtime_of(gate).ledger.write_blocking(lambda tx: tx.execute(statement, *values))


def rows(page):
    """The text of each event in the log, with its details."""
    found = re.findall('<td class="time">.*?</tr>', page.text, re.S)
    return [" ".join(re.sub("<[^>]*>", " ", row).split()) for row in found]


def test_the_log_credits_only_who_acted_and_finds_words_in_any_order_and_case(gates, sites):
    gate = gates(tools([]), [*POLICY, limit("refund", 1, name="one refund")])
    first, second, third = waiting(gate, 500), waiting(gate, 600, note='Herr MÜLLER said "no"'), waiting(gate, 700)
    for each in (first, second):
        gate.approve_sync(each.id, DANA)
    again = [gate.call_sync("refund", each.arguments, user="minji").state for each in (first, second)]
    assert again == ["done", "denied"]
    gate.reject_sync(third.id, DANA, "Too late.", note="Suspected fraud")
    gate.approve_sync(waiting(gate, 800, user="omar").id, DANA, arguments={"cents": 200})
    gate.pause_sync("ship", DANA, "The depot is shut.")
    visitor = sites.signed_in(sites.serve(gate), gate, name="auditor")

    def found(words):
        shown = rows(visitor.get("/audit", q=words))
        assert len(shown) == len(visitor.get("/audit/export", q=words, format="jsonl").text.splitlines())
        return shown

    (denial,) = found("denied")
    assert "Limit “one refund”" in denial and "dana" not in denial
    assert len(found("müller")) == len(found('"no" mu\u0308ller ＨＥＲＲ')) == 3
    assert found("müller DENIED") == [denial] and found("müller paused") == []
    credited = [re.search(r"(\w+) by dana", row)[1] for row in found("dana")]
    assert credited == ["Paused", "Approved", "Changed", "Noted", "Rejected", "Approved", "Approved"]
    assert "Suspected fraud" in rows(visitor.get("/audit", kind="note"))[0]
    assert len(rows(visitor.get("/audit", state="replaced"))) == 1
    export = visitor.get("/audit/export", q="müller").content
    assert export.startswith(b"\xef\xbb\xbfid,") and len(list(csv.DictReader(io.StringIO(export.decode())))) == 3


def test_times_are_written_and_read_in_the_chosen_zone(sqlite_gate, sites):
    # In New York, 01:30 came twice on 1 November 2026: at 05:30 and at 06:30 UTC.
    for number, time in enumerate([1793507400.0, 1793511000.0, 1793514600.0, 1793518200.0]):
        made = sqlite_gate.call_sync("count", {"number": number}, user="u")
        sql(sqlite_gate, "UPDATE callgate_events SET time = ? WHERE call_id = ?", time, made.id)
    visitor = sites.signed_in(sites.serve(sqlite_gate), sqlite_gate)

    def times(**query):
        return [row[11:16] for row in rows(visitor.get("/audit", state="done", **query))]

    def choose(zone, **form):
        return visitor.post("/time-zone", csrf=visitor.token(), zone=zone, **form)

    assert times() == ["07:30", "06:30", "05:30", "04:30"]
    assert choose("America/New_York", next="/audit?q=a").headers["location"] == "/console/audit?q=a"
    assert times() == ["02:30", "01:30", "01:30", "00:30"]
    assert times(since="2026-11-01T01:00", until="2026-11-01T01:45") == ["01:30", "01:30"]
    from_seoul = visitor.get("/audit", since="2026-11-01T16:00", zone="Asia/Seoul", state="done")
    assert len(rows(from_seoul)) == 1 and 'value="2026-11-01T02:00"' in from_seoul.text
    assert text_of(from_seoul).count("America/New_York") == 1
    assert [choose(zone).status_code for zone in ("../../etc/passwd", "Mars/Base")] == [400, 400]
    assert choose("", next="/../v1").headers["location"] == "/console" and times()[0] == "07:30"


def test_what_is_failing_comes_first_with_its_cause(gates, sites):
    def fail(arguments, ctx):
        raise ToolError(f"The depot refused {arguments['password']}.")

    busy = [Tool.from_schema(f"busy_{n}", "", {}, lambda arguments, ctx: 1, effect="read") for n in range(41)]
    gate = gates([*busy, *tools([]), Tool.from_schema("stock", "", {}, fail, effect="read")], POLICY)
    base = sites.serve(gate)
    visitor = sites.signed_in(base, gate)
    assert "Nothing is failing" in visitor.get("/overview").text
    for each in busy:
        gate.call_sync(each.name, {}, user="u")
    gate.call_sync("stock", {"password": "hunter2"}, user="u")
    gate.call_sync("ship", {"order": 1}, user="w")
    down = http_error(503, "Overloaded at: hunter2, 4242 4242 4242 4242")
    agent = agent_of(gate, call("refund", cents=1, password="hunter2"), down, down, "Back again.")
    failed, resumed = (agent.run_sync("Hello", user="v", conversation=name) for name in "ab")
    assert (failed.status, resumed.status, agent.resume_sync(resumed.id).status) == ("failed", "failed", "done")
    gate.pause_sync("refund", DANA, "The bank is down.")
    sql(gate, "INSERT INTO callgate_receivers VALUES ('r', 'webhook', 9e9, 0, 1, 1, 2, 1, 'It answered 410.')")

    page = text_of(visitor.get("/overview"))
    troubles, rest = page.split("Calls", 1)
    assert re.search(
        r"provider is unavailable\. 1 run failed Last at .* \(HTTP 503.* Overloaded at: \*\*\*, \*\*\*", troubles
    )
    assert re.search(r"stock 1 of 1 call that ran failed\. Last at [^·]* · The depot refused \*\*\*", troubles)
    assert "1 call may or may not have taken effect" in troubles and "It answered 410. · 2 given up" in troubles
    assert re.search("refund is paused for users who have no tenant. By dana, .* The bank is down.", troubles)
    assert rest.index("stock 1") < rest.index("busy_0") and "hunter2" not in page and "4242" not in page
    of_tenant = text_of(sites.signed_in(base, gate, name="a", tenant="acme").get("/overview"))
    assert "not reaching a receiver" in of_tenant and not re.search("410|failed\\.|is paused", of_tenant)

    gate.purge_sync("v")
    (event,) = visitor.get("/audit/export", format="jsonl", run=failed.id, state="failed").text.splitlines()
    assert json.loads(event)["reason"] is None and json.loads(event)["rule"] == "provider_unavailable"
    assert "Its reason was purged" in text_of(visitor.get("/overview"))


@pytest.mark.parametrize(
    ("reply", "options", "ending"),
    [
        (http_error(401), {}, ("failed", "provider_refused")),
        (http_error(400, code="context_length_exceeded"), {}, ("failed", "context_overflow")),
        (http_error(403, code="misalignment_policy_violation"), {}, ("stopped", "halted")),
        (cut_off("Half a"), {}, ("failed", "reply")),
        (call("count", number=1), {"budget": Budget(steps=1)}, ("stopped", "budget")),
    ],
)
def test_an_event_says_why_a_run_ended(sqlite_gate, reply, options, ending):
    Agent(ScriptedModel(reply, repeat=True), sqlite_gate, **options).run_sync("Hello", user="u")
    *_, last = audit.events(runtime_of(sqlite_gate).ledger, audit.Filter(kind="run"))
    assert (last.outcome, last.rule) == ending and last.reason


def test_who_may_pause_and_for_whom(gates, sites):
    gate = gates(tools([]), [*POLICY, settings(staff=["support"])])
    base = sites.serve(gate, user_header="X-User", trusted_proxies=["127.0.0.1"])
    acme = sites.signed_in(base, gate, name="ann", scopes=["approve"], tenant="acme")
    staff = sites.signed_in(base, gate, name="sam", scopes=["approve"], roles=["support"])

    def send(visitor, do, tools, **form):
        return visitor.post("/pauses", csrf=visitor.token("/time-zone"), do=do, tools=tools, **form)

    def states():
        return [gate.call_sync("count", {"number": 1}, user=User("u", tenant=t)).state for t in ("acme", "zenith")]

    for stranger in (sites.signed_in(base, gate, scopes=["audit"]), sites.visitor(base, {"X-User": "minji"})):
        assert "Pauses" not in stranger.get().text
        assert stranger.get("/pauses").status_code == send(stranger, "pause", "count").status_code == 403
    misspelt = send(acme, "pause", "cuont", reason="Keep this.")
    assert misspelt.status_code == 400 and "Did you mean 'count'" in text_of(misspelt) and "Keep this." in misspelt.text
    assert send(acme, "pause", " ").status_code == 400 and states() == ["done", "done"]
    assert send(acme, "pause", "count, ship").status_code == 303 and states() == ["skipped", "done"]
    assert send(staff, "pause", "c*").status_code == 303 and states() == ["skipped", "skipped"]
    assert "Only staff can unpause it" in text_of(acme.get("/pauses"))
    assert [send(acme, "unpause", tools).status_code for tools in ("count", "c*")] == [303, 403]
    assert send(staff, "unpause", "c*").status_code == 303
    assert states() == ["done", "done"]


@pytest.mark.parametrize("patience", [0, 60])
def test_the_check_is_confined_to_a_tenant_and_goes_on_where_it_stopped(gate, sites, monkeypatch, patience):
    monkeypatch.setattr(verifying, "PATIENCE", patience)
    monkeypatch.setattr(verification, "RUNS", 2)
    made = [waiting(gate, 500 + n, tenant=tenant) for n, tenant in enumerate(["acme", "zenith"] * 3)]
    seal, base = audit.seal(runtime_of(gate).ledger), sites.serve(gate)
    keys = {tenant: new_key(gate, f"of-{tenant}", ["audit"], [], tenant) for tenant in ("acme", "zenith", None)}
    http = sites.visitor(base.removesuffix("/console"))

    def get(key, **query):
        return http.get("/v1/audit/verify", {"Authorization": f"Bearer {key}"}, **query)

    def verify(tenant, **query):
        found = get(keys[tenant], **query).json()
        while found["next"]:
            assert found["ok"] is not True and not found["complete"]
            later = get(keys[tenant], after=found["next"]).json()
            found = later | {"problems": found["problems"] + later["problems"]}
        return found

    whole = verify(None, seal=seal)
    assert whole == whole | {"ok": True, "runs": 6, "calls": 6, "events": 6, "signed": False, "seal_matches": True}
    assert "not signed" in whole["limits"][0] and verify(None, seal=f"6:{'0' * 64}")["ok"] is False
    refused = [
        get(new_key(gate, "app", ["run"], [])),
        get(keys["acme"], seal=seal),
        get(keys["acme"], tenant="zenith"),
        get(keys[None], seal=__file__),
        get(keys[None], after="한"),
        *(get(keys[None], tenant=name) for name in ("", "acne", "\x00")),
    ]
    assert [each.status_code for each in refused] == [403, 403, 403, 422, 422, 404, 404, 404]
    assert "a file" not in refused[3].text

    sql(gate, "UPDATE callgate_calls SET arguments = '{\"cents\":1}' WHERE id = ?", made[1].id)
    assert [(verify(tenant)["ok"], verify(tenant)["runs"]) for tenant in keys] == [(True, 3), (False, 3), (False, 6)]
    assert made[1].id in verify("zenith")["problems"][0]
    for tenant, verdict in (("acme", "The log is intact"), ("zenith", "found 1 problem")):
        visitor = sites.visitor(base)
        visitor.sign_in(keys[tenant])
        page = visitor.get("/audit/verify")
        while after := re.search('name="after" value="(.*?)"', page.text):
            assert "intact" not in page.text
            page = visitor.post("/audit/verify", csrf=visitor.token(), after=after[1])
        assert verdict in text_of(page) and "SignedNo" in text_of(page)
