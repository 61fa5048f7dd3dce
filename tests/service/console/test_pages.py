"""What the pages say, over HTTP."""

import csv
import io
import json
import re
from datetime import UTC, datetime, timedelta

from service.console.desk import PAGES, text_of, waiting

from callgate import User
from callgate.gate.gate import runtime_of
from callgate.ledger import audit, exports, reports
from callgate.service.console import search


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
    assert [visitor.get(path, **odd).status_code for path in PAGES] == [400, 200, 200, 200, 200]
    assert visitor.get(**odd | {"before": ""}).status_code == 200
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
        assert "breaker open stock 5 outages in a row" in text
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
