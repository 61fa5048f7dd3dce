"""The inbox's queries do the same work on a ledger ten times the size. Work is SQLite's own count of steps."""

import time
from contextlib import closing
from types import SimpleNamespace

from service.console.finance import LEE, Finance, planted_payment, refund
from service.console.test_size import multiply, steps

from callgate.gate.gate import runtime_of
from callgate.ledger import inbox_queries, sqlite
from callgate.service.applications import Applications
from callgate.service.console import listing
from callgate.service.console.cards import cards_of
from callgate.service.console.identity import Viewer
from callgate.service.console.standing import Reader


def test_no_query_of_the_inbox_grows_with_the_ledger(sqlite_gates, tmp_path, monkeypatch):
    monkeypatch.setattr(inbox_queries, "ANSWERS_STRETCH", 50)
    finance = Finance()
    gate = sqlite_gates(finance.tools, finance.policy)
    _, payment = planted_payment(gate)
    direct, answered = refund(gate, user="jo"), gate.reject_sync(refund(gate, user="sam").id, by=LEE)
    viewer = Viewer(LEE, frozenset(["approve"]), sees_all_tenants=True)
    visit = SimpleNamespace(viewer=viewer, service=SimpleNamespace(runtime=runtime_of(gate), apps=Applications(gate)))
    ids = [payment.id, direct.id]
    work = {
        "one tenant's": lambda tx: inbox_queries.pending(tx, ""),
        "search": lambda tx: listing.Filters("müller").apply(reader := Reader(tx, visit), listing.listed(reader)),
        "cards": lambda tx: cards_of(reader := Reader(tx, visit), reader.standings(ids)),
        "poll": lambda tx: inbox_queries.versions(tx, ids),
        "answers": lambda tx: inbox_queries.answers_by(tx, "lee", None, None, 20),
        "a namesake's answers": lambda tx: inbox_queries.answers_by(tx, "lee", "acme", None, 20),
        "no answers": lambda tx: inbox_queries.answers_by(tx, "dana", "", 10**9, 20),
    }
    with closing(sqlite.connect(tmp_path / "ledger.db", time.time)) as connection:
        connection.execute("BEGIN")
        multiply(connection, answered.run_id, range(1, 100))
        small = {name: steps(connection, query) for name, query in work.items()}
        connection.set_progress_handler(None, 1)
        multiply(connection, answered.run_id, range(100, 1000))
        grown = {name for name, query in work.items() if steps(connection, query) > 1.3 * small[name]}
    assert grown == set()
