"""The rows that each released format left behind must open, verify and go on, on both databases."""

import hashlib
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import psycopg
import pytest
from release.old_app import APIS, AUDIT_KEY, LEAD, USER, agent, new_gate

from callgate.gate.gate import core_of
from callgate.ledger import audit, keys, postgres, sqlite
from callgate.ledger.migrate import migrations
from callgate.testing import call

RELEASED = {1: "9b29662c87b025dfcf8d705b29f64025f1955570b8ed46cf0b6578f490c7424d"}
"""Each format, and the SHA-256 of the migration that made it."""


def test_each_migration_is_as_it_was_released():
    found = [hashlib.sha256(path.read_text(encoding="utf-8").encode()).hexdigest() for path in migrations()]
    assert dict(enumerate(found, 1)) == RELEASED, "Add a migration and its ledger-N.sql. Never edit a released one."


def restore(url, number):
    """Gives the seal and the key that the old version printed."""
    dialect = (postgres if url.startswith("postgres") else sqlite).DIALECT
    tables = "".join(path.read_text(encoding="utf-8") for path in migrations()[:number])
    rows = Path(__file__).with_name(f"ledger-{number}.sql").read_text(encoding="utf-8")
    script = "CREATE TABLE callgate_version (version INTEGER PRIMARY KEY);\n"
    script += tables.format(serial=dialect.serial, compact=dialect.compact) + rows
    if dialect is postgres.DIALECT:
        with psycopg.connect(url) as connection:
            connection.execute(f"{script} SELECT setval('callgate_events_id_seq', max(id)) FROM callgate_events")
    else:
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(script)
    return rows.split()[1:3]


@pytest.mark.parametrize("number", RELEASED)
def test_an_old_ledger_opens_whole_and_each_run_goes_on(ledger, number, monkeypatch):
    monkeypatch.setenv("CALLGATE_AUDIT_KEY", AUDIT_KEY)
    seal, secret = restore(ledger, number)
    effects = []
    with new_gate(ledger, lambda *effect: effects.append(effect)) as gate:
        opened = core_of(gate).ledger
        assert opened.read_blocking(partial(keys.authenticate, secret=secret)).name == "old"
        assert {name: gate.get_run_sync(name).status for name in APIS} == {n: n for n in APIS} | {"approved": "waiting"}
        reserved, mail, _ = gate.get_run_sync("done").calls
        assert (reserved.masked_arguments, mail.result) == ({"order": 1, "password": "***"}, '환불해 줘 "now"\n🙂')
        assert gate.history_sync("done", USER)[0]["text"] == "주문"

        gate.approve_sync(gate.get_run_sync("waiting").waiting[0].id, LEAD)
        for name in APIS:
            resumed = agent(gate, name, "Done.")
            assert resumed.resume_sync(name).status == ("stopped" if name == "stopped" else "done")
            assert resumed.model.refused == []
        assert gate.call_sync("pay", {"order": 7}, user=USER).state == "done"
        assert effects == [("pay", 4), ("pay", 5), ("pay", 7)]

        assert [(each.state, each.arguments) for each in gate.pending_sync()] == [("unknown", {"order": 3})]
        assert [gate.call_sync("reserve", {"order": n}, user=USER).state for n in (1, 5)] == ["repeat", "denied"]
        later = agent(gate, "done", call("reserve", order=4)).run_sync("More", user=USER, conversation="done")
        assert later.waiting[0].rule == "untrusted"
        assert audit.verify(opened, seal).problems == []
