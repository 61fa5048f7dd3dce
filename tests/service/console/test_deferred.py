"""Deferred calls and progress on the console's pages."""

import re
import time
from contextlib import closing

import handovers
import pytest
from handovers import SECRET, defer, every_kind
from service.console.desk import text_of
from service.console.test_size import multiply, steps

from callgate import User
from callgate.ledger import inbox_queries, queries, reports, sqlite
from callgate.ledger.deferred_queries import DeferredFilter, any_deferred


@pytest.fixture
def gate(sqlite_gates):
    return sqlite_gates(handovers.tools(), handovers.POLICY)


def listed(response):
    return re.findall(r"<code><bdi>TR-(.*?)</bdi>", response.text)


def test_each_page_tells_how_each_kind_of_call_stands(gate, sites, pass_time):
    calls = every_kind(gate, pass_time)
    dana = sites.signed_in(sites.serve(gate), gate, roles=["lead", "approver"])
    histories = {
        "deferred": ["Handed over to an outside system.", "Clearing <b>now</b> 3 of 10"],
        "completed": ["Handed over", "bank reported its result.", "Succeeded."],
        "failed": ["The outside system reported its failure.", "Failed.", "No funds."],
        "early": ["bank reported its result.", "Handed over", "Succeeded."],
        "overdue": ["Handed over", "unknown, because it was overdue."],
        "late": ["overdue", "bank reported its result.", "Succeeded."],
        "resolved": ["kim recorded that it did not happen.", "bank reported its result.", "Succeeded late"],
        "cancelled": ["Handed over"],
        "approved": ["kim approved it.", "lee approved it.", "Handed over"],
    }
    for name, sentences in histories.items():
        call = getattr(calls, name)
        for path in (f"/calls/{call.id}", f"/runs/{call.run_id}"):
            page = text_of(dana.get(path))
            assert re.search(".*".join(map(re.escape, sentences)), page), (name, page)
            assert f"Outside reference TR-{name}" in page.replace("referenceTR", "reference TR")
            assert not re.search("differs from|Became |Recorded: |Resumed|The tool said", page), (name, page)
        assert f"transfer {call.state}" in text_of(dana.get(f"/conversations/{call.conversation}"))

    assert "Deferred A call was handed over" in text_of(dana.get(f"/runs/{calls.deferred.run_id}"))
    assert "Still under way" in text_of(dana.get(f"/runs/{calls.cancelled.run_id}"))
    inbox = dana.get(q="tr-overdue")
    assert "1 of 1 open call" in text_of(inbox) and "A late report from there settles it." in text_of(inbox)
    assert [dana.get("/runs", **{by: "deferred"}).text.count('<td class="time">') for by in ("status", "call")] == [
        2,
        3,
    ]
    overview = text_of(dana.get("/overview"))
    assert re.search(r"Calls9 .* Deferred now3 oldest \d+ s Unknown now1", overview)
    assert "4 done, 3 open, 1 failed, 1 unknown" in overview
    log = text_of(dana.get("/audit", kind="completion"))
    assert (log.count("Reported by bank"), log.count("Reported by the outside system")) == (4, 1)
    assert dana.get("/audit/export", kind="completion", format="jsonl").text.count("\n") == 5


def test_the_list_has_pages_and_filters_and_keeps_to_a_tenant(gates, sites, monkeypatch):
    monkeypatch.setattr("callgate.service.console.deferred.PAGE", 2)
    gate = gates(handovers.tools(), handovers.POLICY)
    calls = [defer(gate, name, User("u", tenant="acme"), seconds=1000 * (9 - at)) for at, name in enumerate("edcba")]
    other = defer(gate, "other", User("v", tenant="globex"))
    base = sites.serve(gate)
    dana, staff = sites.signed_in(base, gate, tenant="acme"), sites.signed_in(base, gate, name="sam")

    first = dana.get("/deferred", tenant="globex")
    assert listed(first) == ["a", "b"] and "5 calls" in text_of(first)
    gate.complete_sync(calls[3].id, "paid")  # The call at which the next page begins.
    assert listed(second := dana.older(first)) == ["c", "d"]
    assert listed(last := dana.older(second)) == ["e"] and not dana.older(last)
    assert listed(found := dana.get("/deferred", reference="TR-b")) == ["b"] and "done" in text_of(found)

    assert listed(dana.get("/deferred", reference="TR-other")) == []
    assert dana.get("/deferred", after=other.id).status_code == dana.get("/deferred", after="\0").status_code == 400
    assert listed(staff.get("/deferred", user="v", tool="transfer", tenant="globex")) == ["other"]
    assert sites.signed_in(base, gate, name="lee", scopes=["approve"]).get("/deferred").status_code == 403


def test_a_report_and_a_reference_are_masked_by_the_conversations_secrets(gate, sites):
    gate.call_sync("sign_in", {"password": SECRET}, user="minji", conversation=f"about-{SECRET[::-1]}")
    call = gate.call_sync("transfer", {"invoice": SECRET}, user="minji", conversation=f"about-{SECRET[::-1]}")
    gate.progress_sync(call.id, f"Trying {SECRET}\u202e")
    dana = sites.signed_in(sites.serve(gate), gate)
    for path in (f"/calls/{call.id}", f"/runs/{call.run_id}", "/deferred"):
        page = dana.get(path).text
        assert "Trying" in page and "U+202E" in page and SECRET not in page
    assert call.id not in dana.get("/deferred", reference=f"TR-{SECRET}").text


def test_a_result_that_verify_does_not_confirm_leaves_the_card_open_and_says_why(sqlite_gates, sites, pass_time):
    gate = sqlite_gates(handovers.tools(verify=lambda args, result, ctx: False), handovers.POLICY)
    call = defer(gate, "7")
    pass_time(3601)
    gate.recover_sync()
    assert gate.complete_sync(call.id, "paid").state == "unknown"
    page = text_of(sites.signed_in(sites.serve(gate), gate).get(f"/calls/{call.id}"))
    assert "The reported result did not settle it" in page and "may still be running" not in page


def test_many_deferred_calls_add_no_work_to_the_inbox_or_to_a_page_of_their_list(gate, tmp_path):
    call, matching = defer(gate, "7"), DeferredFilter("")
    work = {
        "inbox": lambda tx: inbox_queries.pending(tx, None),
        "a tenant's inbox": lambda tx: inbox_queries.pending(tx, ""),
        "sweep": lambda tx: (queries.conversations_with_overdue_calls(tx), queries.overdue_deferred_calls(tx, 9)),
        "open calls": lambda tx: reports.open_calls(tx, None),
        "any": lambda tx: (any_deferred(tx, None), any_deferred(tx, "acme")),
        "first page": lambda tx: matching.page(tx, 20),
        "later page": lambda tx: matching.page(tx, 20, queries.call(tx, call.id)),
        "reference": lambda tx: matching.with_reference(tx, "TR-8", 20),
    }
    with closing(sqlite.connect(tmp_path / "ledger.db", time.time)) as connection:

        def measure(copies):
            connection.set_progress_handler(None, 1)
            multiply(connection, call.run_id, copies)
            connection.execute("UPDATE callgate_calls SET deferred_until = ? + rowid", [time.time() + 3600])
            return {name: steps(connection, query) for name, query in work.items()}

        connection.execute("BEGIN")
        small, large = measure(range(1, 100)), measure(range(100, 1000))
    assert {name for name in work if large[name] > 1.3 * small[name]} == set()
