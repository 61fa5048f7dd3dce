"""Queries do the same work on a ledger ten times the size. Work is SQLite's own count of steps."""

import time
from contextlib import closing
from functools import partial

from service.console.desk import waiting

from callgate.gate.gate import runtime_of
from callgate.ledger import (
    ConversationKey,
    Needs,
    Transaction,
    audit,
    integrity,
    queries,
    reports,
    sqlite,
    verification,
)
from callgate.ledger.conversation import load
from callgate.ledger.state import LimitKey
from callgate.ledger.verification import Report, check_next

_NUMBERED = {
    "callgate_runs": {"id": "'r' || n", "created_at": "created_at + n"},
    "callgate_calls": {
        "id": "id || n",
        "run_id": "'r' || n",
        "provider_id": "provider_id || n",
        "text_end": "-n * 2000",
    },
    "callgate_events": {"id": "NULL", "run_id": "'r' || n", "call_id": "call_id || n"},
}


def multiply(connection, run_id, numbers):
    for table, changed in _NUMBERED.items():
        columns = [row[1] for row in connection.execute(f"PRAGMA table_info({table})")]
        values, key = ", ".join(changed.get(c, c) for c in columns), "id" if table == "callgate_runs" else "run_id"
        sql = f"INSERT INTO {table} SELECT {values} FROM {table}, (SELECT ? AS n) WHERE {key} = ?"
        connection.executemany(sql, [(number, run_id) for number in numbers])


def steps(connection, query):
    counted = []
    connection.set_progress_handler(lambda: counted.append(1), 1)
    query(Transaction(connection))
    return len(counted)


def test_no_query_grows_with_the_ledger(sqlite_gate, tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "STRETCH", 50)
    monkeypatch.setattr(reports, "_CONVERSATION_STRETCH", 50)
    monkeypatch.setattr(verification, "STRETCH", 50)
    keys = runtime_of(sqlite_gate).ledger.chain_keys
    read = sqlite_gate.call_sync("read_mail", {"text": "a"}, user="minji")
    asked = waiting(sqlite_gate)
    run, one, any_digest = {read.run_id}, {(read.run_id, "x")}, {"x", "y"}
    flags = dict.fromkeys(["last_run", "untrusted_source", "last_message", "untold_calls"], True)
    digests = ["runs_ended_by", "open_fingerprints", "queued_fingerprints", "business_keys", "provider_ids", "breakers"]
    digests += ["exclusive_keys", "said_ids", "fragments"]
    everything = Needs(
        runs=run,
        calls={read.id},
        calls_of_runs=run,
        writes_of_replies=one,
        run_fingerprints=one,
        calls_in_states={"waiting"},
        unknown_of_tools={"read_mail"},
        limits={
            LimitKey(tools, per, None, 0.001, None, globs=globs): None
            for per in ("user", "tenant", "all")
            for tools, globs in [(("read_mail",), ()), (("read_mail", "pay"), ()), ((), ("read_*",))]
        },
        **flags,
        **dict.fromkeys(digests, any_digest),
    )
    work = {
        "untrusted": lambda tx: reports.untrusted_before(tx, queries.call(tx, asked.id), 5),
        "run": lambda tx: (reports.last_calls(tx, read.run_id, 9), reports.last_events(tx, read.run_id, 9)),
        "no such events": lambda tx: reports.EventSearch(None, lambda _: False, since=1).stretch(tx, None, 20),
        "a run's events": lambda tx: reports.EventSearch("", run=read.run_id).stretch(tx, None, 20),
        "overview": lambda tx: reports.moves_since(tx, "other", 0),
        "all tenants": lambda tx: (reports.moves_since(tx, None, 0), reports.open_calls(tx, None)),
        "troubles": lambda tx: (reports.failed_runs_since(tx, None, 0), reports.open_calls(tx, "")),
        "a call's check": lambda tx: integrity.differences(tx, keys, queries.call(tx, read.id)),
        "a run's check": lambda tx: integrity.message_differences(tx, keys, queries.run(tx, read.run_id)),
        **{
            f"check of {stage} for {tenant}": partial(check_next, keys=keys, so_far=Report(stage=stage), tenant=tenant)
            for stage in ("runs", "said", "events", "calls", "messages")
            for tenant in (None, "other")
        },
        "observed": lambda tx: reports.observed_since(tx, "", 0),
        "alerts": lambda tx: audit.Filter(tenant="", kind="alert").page(tx, 10, newest=True),
        "load": lambda tx: load(tx, ConversationKey("", "minji", read.conversation), everything),
    }
    with closing(sqlite.connect(tmp_path / "ledger.db", time.time)) as connection:
        connection.execute("BEGIN")
        multiply(connection, read.run_id, range(1, 300))
        small = {name: steps(connection, query) for name, query in work.items()}
        connection.set_progress_handler(None, 1)
        multiply(connection, read.run_id, range(300, 3000))
        grown = {name for name, query in work.items() if steps(connection, query) > 1.3 * small[name]}
    assert grown == set()
