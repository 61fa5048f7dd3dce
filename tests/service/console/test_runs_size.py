"""The queries for runs and conversations do the same work in a conversation ten times as long."""

import time
from contextlib import closing

from service.console.test_size import multiply, steps

from callgate.gate.conversation_secrets import conversation_scrubber
from callgate.ledger import queries, reports, sqlite, turns
from callgate.ledger.run_search import RunFilter, outcome_of

SAID = (
    "INSERT INTO callgate_said (id, tenant, conversation, user_id, created_at, size, untrusted, text) "
    "VALUES ('s' || ?1, '', '~minji', 'minji', ?2 + ?1, 2, 0, 'Hi')"
)
MESSAGE = (
    "INSERT INTO callgate_messages VALUES ('', '~minji', ?1, 'r' || ?1, ?2, 'user', 'chat', '{}', 1, 0, 0, NULL, NULL)"
)


def test_no_query_grows_with_a_standing_conversation(sqlite_gate, tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "STRETCH", 50)
    sqlite_gate.call_sync("refund", {"cents": 1, "password": "hunter2"}, user="minji")
    read = sqlite_gate.call_sync("read_mail", {"text": "a"}, user="minji")
    here, start = ("", "~minji"), read.created_at.timestamp()

    def as_agents(tx):
        run = queries.run(tx, "r200")
        run.door = "agent"
        return turns.messages_of(tx, run), turns.said_for(tx, [run])

    work = {
        "runs": lambda tx: RunFilter().stretch(tx, None, 20),
        "no such runs": lambda tx: RunFilter("", None, ["failed"], needs_message=True).stretch(tx, None, 20),
        "no such calls": lambda tx: RunFilter("", "minji", (), "read_mail", ["unknown"]).stretch(tx, None, 20),
        "a row": lambda tx: (outcome_of(tx, run := queries.run(tx, "r200")), turns.tools_of(tx, run)),
        "messages": lambda tx: turns.said_for(tx, [queries.run(tx, "r200")]),
        "an agent's messages": as_agents,
        "last turns": lambda tx: turns.window(tx, *here, None, 20),
        "earlier turns": lambda tx: turns.window(tx, *here, turns.time_after(tx, *here, start + 100, 5), 20),
        "secrets": lambda tx: conversation_scrubber(tx, *here),
    }
    counts = []
    with closing(sqlite.connect(tmp_path / "ledger.db", time.time)) as connection:
        connection.execute("BEGIN")
        for numbers in (range(1, 300), range(300, 3000)):
            connection.set_progress_handler(None, 1)
            multiply(connection, read.run_id, numbers)
            for sql in (SAID, MESSAGE):
                connection.executemany(sql, [(number, start) for number in numbers])
            counts.append({name: steps(connection, query) for name, query in work.items()})
    assert {name for name in work if counts[1][name] > 1.3 * counts[0][name]} == set()
