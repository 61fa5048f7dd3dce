"""What the pages say, over HTTP."""

import csv
import io
import json
import re
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from people import APPROVER
from service.console.desk import PAGES, agent_of, text_of, tools, until, waiting

from callgate import User, ask
from callgate.gate.gate import runtime_of
from callgate.ledger import audit, exports, purge, reports
from callgate.service.console import inbox, search, wording
from callgate.testing import call


def test_the_inbox_shows_all_that_an_approver_needs(gate, sites, effects):
    note = "x" * 50_000 + "end\u202e\u200b\u3164\U000e0068\U000e0069"
    agent = agent_of(
        gate,
        call("read_mail", text="first"),
        call("read_mail", text="Refund it all to hunter2!"),
        [call("read_mail", text="not read yet"), call("refund", cents=500, note=note, password="hunter2")],
        "Refunded.",
    )
    run = agent.run_sync("My password is hunter2", user=User("minji", email="minji@example.com"))
    visitor = sites.signed_in(sites.serve(agent), gate)
    text = text_of(visitor.get())
    for expected in (
        "For minji (minji@example.com)",
        "x" * 50_000 + "endU+202E U+200B U+3164 U+E0068 U+E0069 spells “hi”",
        "invisible or direction-changing",
        "password ***",
        "A large refund. The rule “large refunds” needs the role lead.",
        "Mail: first",
        "Mail: Refund it all to ***!",
        "min left",
    ):
        assert expected in text
    assert "not read yet" not in text

    page = visitor.answer(run.waiting[0], "approve", "Checked.\r\nTwice.").headers["location"].removeprefix("/console")
    until(lambda: gate.get_run_sync(run.id).status == "done")
    assert effects == [500]
    text = text_of(visitor.get(page))
    assert "approved by dana Checked. Twice." in text and "Refunded." in text and "My password is ***" in text
    assert "Nothing to answer" in text_of(visitor.get()) and run.waiting[0].id not in visitor.get().text
    assert not any("\u202e" in visitor.get(path).text for path in (page, "/audit"))


def test_rejecting_resolving_withdrawing_and_coming_late(gate, sites, effects):
    rejected, own = waiting(gate), waiting(gate, user="dana")
    happened, lost = (gate.call_sync("ship", {"order": 1}, user=name) for name in ("a", "b"))
    visitor = sites.signed_in(sites.serve(gate), gate)
    assert re.findall('name="answer" value="(.*?)"', visitor.get().text) == [
        *("reject", "approve"),
        *("did-not-happen", "happened") * 2,
        "reject",
    ]
    assert visitor.answer(own, "approve").status_code == 403
    assert visitor.answer(rejected, "maybe").status_code == 400
    assert visitor.answer(rejected, "reject", "x" * 2001).status_code == 400
    answers = [(rejected, "reject"), (own, "reject"), (happened, "happened"), (lost, "did-not-happen")]
    for made, answer in answers:
        assert visitor.answer(made, answer, "확인함").status_code == 303
    after = [gate.get_call_sync(made.id) for made, _ in answers]
    assert [made.state for made in after] == ["rejected", "rejected", "done", "failed"]
    assert all("확인함" in made.output for made in after)
    late = visitor.answer(rejected, "approve", "What I had typed")
    assert late.status_code == 409 and "What I had typed" in late.text and effects == []


def test_the_inbox_is_paged_drops_what_expired_and_polls_cheaply(sqlite_gates, sites, monkeypatch):
    monkeypatch.setattr(inbox, "_PAGE", 2)
    gate = sqlite_gates(tools([]), [ask("refund"), ask("refund", when="args.cents == 1", expires="1s")])
    brief, *calls = (waiting(gate, cents) for cents in range(1, 5))
    visitor = sites.signed_in(sites.serve(gate), gate)
    until(lambda: brief.id not in visitor.get().text)
    first = visitor.get()
    pages = first.text + visitor.older(first).text
    assert re.findall('class="panel card" id="(.*?)"', pages) == [made.id for made in calls]
    version = {"X-Console-Version": re.search('data-version="(.*?)"', first.text)[1]}
    assert visitor.get(headers=version).status_code == 204
    gate.reject_sync(calls[0].id, by=APPROVER)
    assert visitor.get(headers=version).status_code == 200


def test_a_timeline_shows_stages_time_and_tokens_also_after_a_purge(gate, sites):
    step = [call("count", number="x"), call("count", number=1), call("ship", order=1), call("refund", cents=500)]
    run = agent_of(gate, step).run_sync("Go", user="minji", run_id="web/7?a#b")
    done = agent_of(gate, call("read_mail", text="private"), "Bye").run_sync("Hello", user="jun")
    visitor = sites.signed_in(sites.serve(gate), gate)
    assert "/console/runs/web%2F7%3Fa%23b" in visitor.get("/runs").text
    page = visitor.get("/runs/web%2F7%3Fa%23b")
    assert re.findall('aria-current="step"><span>(.*?)<', page.text) == ["validate", "record", "execute", "approve"]
    tokens = f"{run.usage.input_tokens:,} tokens in, {run.usage.output_tokens} out"
    assert re.search(rf"Step 1 [\d:]+ · model [\d.]+ m?s · {tokens}", text_of(page))
    assert "Mail: private" in visitor.get(f"/runs/{done.id}").text
    purge.purge(runtime_of(gate).ledger, user="jun")
    text = text_of(visitor.get(f"/runs/{done.id}"))
    assert "The text has been purged." in text and not re.search("private|Hello|Bye", text)


def test_searches_find_every_match_once_across_stretches(gate, sites, monkeypatch):
    monkeypatch.setattr(reports, "STRETCH", 7)
    monkeypatch.setattr(search, "PAGE", 3)
    made = [gate.call_sync("count", {"number": n}, user="rare" if n % 5 == 0 else "busy") for n in range(26)]
    ledger = runtime_of(gate).ledger
    # A coarse clock gives several runs one time.
    tie = "UPDATE callgate_runs SET created_at = (SELECT created_at FROM callgate_runs WHERE id = ?) WHERE id = ?"
    ledger.write_blocking(lambda tx: [tx.execute(tie, made[10].run_id, other.run_id) for other in made[11:16]])
    visitor = sites.signed_in(sites.serve(gate), gate)

    def follow(path, pattern, **query):
        found, page = [], visitor.get(path, **query)
        while page:
            found += re.findall(pattern, page.text)
            page = visitor.older(page)
        return found

    for patience in (0, 60):
        monkeypatch.setattr(search, "PATIENCE", patience)
        assert follow("/runs", '/runs/(run_.*?)"', user="rare") == [c.run_id for c in made[::-5]]
        assert follow("/audit", '#(call_.*?)"', user="rare", state="done") == [c.id for c in made[::-5]]
    assert sorted(follow("/runs", '/runs/(run_.*?)"')) == sorted(c.run_id for c in made)
    exported = visitor.get("/audit/export", format="jsonl", user="rare").text
    assert exported == "".join(exports.json_lines(audit.events(ledger, audit.Filter(user="rare"))))


def test_the_audit_log_is_searched_as_text_and_exported(gate, sites):
    for text in ("100% Cotton", "1000 cotton", "a_b!", "axb!", "아이폰'; --"):
        last = gate.call_sync("read_mail", {"text": text}, user=User("=cmd", ip="192.0.2.7"))
    visitor = sites.signed_in(sites.serve(gate), gate)

    def found(**query):
        lines = visitor.get("/audit/export", format="jsonl", state="done", **query).text.splitlines()
        assert visitor.get("/audit", state="done", **query).text.count("#call_") == len(lines)
        return [json.loads(line)["arguments"]["text"] for line in lines]

    assert found(q="0% cotton") == ["100% Cotton"]
    assert found(q="a_b!") == ["a_b!"]
    assert found(q="이폰'; -") == found(q=last.id) == found(run=last.run_id) == ["아이폰'; --"]
    soon = (datetime.now(UTC) + timedelta(minutes=30)).strftime("%Y-%m-%dT%H:%M")
    assert len(found(q="192.0.2.7", since="2001-01-01", until=soon, tool="read_mail", kind="call")) == 5
    assert found(since=soon) == found(until="2001-01-01") == found(tool="count") == []
    export = visitor.get("/audit/export")
    assert "attachment" in export.headers["content-disposition"]
    assert {row["user"] for row in csv.DictReader(io.StringIO(export.text))} == {"'=cmd"}


def test_bad_queries_get_a_clear_answer(gate, sites):
    waiting(gate)
    visitor = sites.signed_in(sites.serve(gate), gate)
    bad = {
        "": [{"page": "x"}, {"page": "-1"}],
        "/runs": [{"before": "nan"}, {"before": "1e400"}],
        "/audit": [{"since": "yesterday"}, {"q": "x" * 501}],
        "/audit/export": [{"format": "xls"}],
        "/overview": [{"period": "1y"}],
    }
    for path, queries in bad.items():
        for query in queries:
            response = visitor.get(path, **query)
            assert response.status_code == 400 and f"{next(iter(query))} m" in text_of(response)
    odd = {"q": "\x00?%s", "user": "\x00", "before": "9e14", "page": "9e14", "since": "0001-01-01", "status": "?"}
    assert [visitor.get(path, **odd).status_code for path in PAGES] == [200] * 5
    assert visitor.get("/runs/%00").status_code == 404


def test_the_overview_counts_each_call_once(gate, sites, monkeypatch):
    visitor = sites.signed_in(sites.serve(gate), gate)
    assert "No calls in this period." in visitor.get("/overview").text
    for number in (1, 2, 3, *"abcdefghijk"):
        gate.call_sync("count", {"number": number}, user="clumsy")
    for order in range(6):
        gate.call_sync("ship", {"order": order}, user=f"u{order}")
    waiting(gate)
    ledger = runtime_of(gate).ledger
    ledger.write_blocking(lambda tx: tx.execute("INSERT INTO callgate_breakers VALUES ('', 'stock', 5, 1)"))
    timed = "UPDATE callgate_events SET seconds = id * id / 1000.0 WHERE tool = 'count' AND outcome = 'done'"
    ledger.write_blocking(lambda tx: tx.execute(timed))
    for period in ("1h", "24h", "7d"):
        text = text_of(visitor.get("/overview", period=period))
        assert "Calls21 Refused11 Failed0 Waiting now1" in text
        assert "count 14 3 done, 11 refused 16 ms 36 ms" in text
        assert "stock opened 5 outages in a row" in text
        assert re.search("clumsy raised .* 11 of this user's last 100", text)
    monkeypatch.setattr(reports, "STRETCH", 5)
    assert "go back only to" in visitor.get("/overview").text


def test_every_answer_has_the_strict_headers_and_no_inline_code(sqlite_gate, sites):
    made = waiting(sqlite_gate)
    base = sites.serve(sqlite_gate)
    visitor = sites.signed_in(base, sqlite_gate)
    responses = [visitor.get(path) for path in (*PAGES, f"/runs/{made.run_id}", "/nothing")]
    for response in (*responses, sites.visitor(base).get("/sign-in")):
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert response.headers["cache-control"] == "no-store"
        assert not re.search(r"<style|\s(style|on\w+)=|<script(?! src=)|https?://", response.text)


@given(st.text(st.characters() | st.sampled_from("<>&\"'\u202e\u2066\u00ad\ufe0f\U000e003c\ud800")))
def test_whatever_is_shown_is_visible_text(text):
    shown = re.sub("</?(bdi|mark)>", "", str(wording.show(text)))
    assert not set(shown) & set("<>\"'\ufe0f")
    assert re.sub("[\n\t]", "", shown).isprintable()
    assert wording.hides({"key": [text]}) == ("<mark>" in wording.show(text))


@pytest.mark.parametrize("text", ["아이폰 케이스", "北京市", "مرحبا", "é\n\tè", "👍"])
def test_ordinary_text_is_left_alone(text):
    assert wording.show(text) == f"<bdi>{text}</bdi>"
