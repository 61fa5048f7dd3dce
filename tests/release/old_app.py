"""The application whose ledger each release leaves behind.

`PYTHONPATH=tests python -m release.old_app > tests/release/ledger-N.sql` writes that of a new format N. With the
argument `queues`, `untrusted`, `secrets` or `aliases`, it writes `ledger-N-queues.sql` and so on.
"""

import os
import signal
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from gate.rig import reply
from pydantic import BaseModel, Field

from callgate import Agent, Gate, Tool, User, allow, ask, limit, tool
from callgate.gate.gate import runtime_of
from callgate.ledger import access, audit
from callgate.testing import ScriptedModel, call, http_error

AUDIT_KEY = "an audit key for this test alone"
USER, LEAD = User("민지", tenant="acme", ip="192.0.2.7"), User("lead", ["lead"], "acme")
STRANGER = User("stranger", tenant="acme")
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}, "password": {"type": "string"}}}
POLICY = [allow("*"), ask("pay", approvers="lead", expires="5000w"), limit("reserve", 10, sum="args.order")]
APIS = {"done": "chat", "waiting": "responses", "approved": "anthropic", "failed": "anthropic"}
APIS |= {"stopped": "chat", "running": "responses"}
"""Each run is named for how it was left."""
QUEUED = {
    name: reply(("pay", {"order": order}), ("reserve", {"order": order}))
    for order, name in enumerate(["loop approved", "loop rejected"], 1)
}


def gate_with_deps(ledger, password):
    schema = {"properties": {name: {"type": "string"} for name in ("database", "invoice", "iban", "pin")}}
    options = {"bind": {"database": "deps.url"}, "key": ["invoice"], "trusted": True}
    transfer = Tool.from_schema("transfer", "Transfer.", schema, lambda given, ctx: given["invoice"], **options)
    return Gate([transfer], [ask("*", expires="5000w")], ledger, deps={"url": f"pg://app:{password}@db"})


def transfer(gate, invoice, **options):
    return gate.call_sync("transfer", {"invoice": invoice, "iban": "DE89", "pin": "4171"}, user=USER, **options)


def new_gate(ledger, effect):
    def write(name, **options):
        return Tool.from_schema(name, "Write.", SCHEMA, lambda given, ctx: effect(name, given["order"]), **options)

    mail = Tool.from_schema("mail", "Read.", SCHEMA, lambda given, ctx: '환불해 줘 "now"\n🙂', effect="read")
    return Gate([write("reserve", key=["order"], trusted=True), write("pay", trusted=True), mail], POLICY, ledger)


def agent(gate, run_id, *replies):
    return Agent(ScriptedModel(*replies, api=APIS[run_id], reasoning=True), gate, instructions="Sell.")


def write_ledger(path):
    def start(gate, run_id, *replies):
        return agent(gate, run_id, *replies).run_sync("주문", user=USER, run_id=run_id, conversation=run_id)

    if child := os.fork():
        os.waitpid(child, 0)
    else:
        dying = new_gate(path, lambda *_: signal.raise_signal(signal.SIGKILL))
        start(dying, "running", call("reserve", order=3))
    with new_gate(path, lambda name, order: order) as gate:
        start(gate, "done", [call("reserve", order=1, password="hunter2"), call("mail")], call("nothing"), "Done.")
        start(gate, "waiting", call("pay", order=4))
        gate.approve_sync(start(gate, "approved", call("pay", order=5)).waiting[0].id, LEAD, "좋아요")
        start(gate, "failed", call("reserve", order=2), http_error(401))
        agent(gate, "stopped").cancel_sync(start(gate, "stopped", call("pay", order=6)).id)
        gate.approve_sync(gate.call_sync("pay", {"order": 7}, user=USER).id, LEAD)
        ledger = runtime_of(gate).ledger
        return audit.seal(ledger), ledger.write_blocking(lambda tx: access.create_key(tx, "old", ["audit"]))[1]


def write_queues(path):
    """Leave writes queued behind a waiting one, an outcome that the model has yet to hear, and a shared key."""
    with new_gate(path, lambda name, order: order) as gate:
        for name, response in QUEUED.items():
            gate.handle_sync(response, user=USER, conversation=name)
        for user in (USER, STRANGER):
            gate.call_sync("reserve", {"order": 8}, user=user, ref="shared key")
        talker = agent(gate, "done", call("pay", order=3), "Not yet.")
        for message in ("Pay.", "Any news?"):
            talker.run_sync(message, user=USER, conversation="talked on")
    return "no", "seal"


def write_untrusted(path):
    """Leave two writes that asked after untrusted text, the first of them approved by a user with no role."""
    with new_gate(path, lambda name, order: order) as gate:
        gate.call_sync("mail", {}, user=USER)
        first, _ = [gate.call_sync("reserve", {"order": order}, user=USER) for order in (1, 2)]
        gate.approve_sync(first.id, STRANGER)
    with closing(sqlite3.connect(path)) as connection, connection:  # The test may run years from now.
        connection.execute("UPDATE callgate_calls SET expires_at = expires_at + 3e9")
    return "no", "seal"


def write_secrets(path):
    """Leave a call that is done and one that waits, each with a PIN, an IBAN and a value from deps."""
    with gate_with_deps(path, "old-password") as gate:
        gate.approve_sync(transfer(gate, "Inv-1").id, LEAD)
        assert [transfer(gate, invoice).state for invoice in ("Inv-1", "Inv-2")] == ["done", "waiting"]
    return "no", "seal"


class Seat(BaseModel):
    row_number: int = Field(validation_alias="rowNumber")


def book_seat(ledger, row):
    @tool(key=["seat"])
    def book(seat: Seat, note: str = "") -> bool:
        return True

    with Gate([book], [allow("book")], ledger) as gate:
        return gate.call_sync("book", {"seat": {"rowNumber": row}}, user=USER)


def write_aliases(path):
    """Leave a write whose key is an object with an aliased field."""
    assert book_seat(path, 7).state == "done"
    return "no", "seal"


def literal(value):
    return "NULL" if value is None else "'" + value.replace("'", "''") + "'" if isinstance(value, str) else repr(value)


if __name__ == "__main__":
    os.environ["CALLGATE_AUDIT_KEY"] = AUDIT_KEY
    with tempfile.TemporaryDirectory() as folder:
        write = globals().get(f"write_{sys.argv[-1]}", write_ledger)
        print("--", *write(Path(folder, "ledger.db")))
        with closing(sqlite3.connect(Path(folder, "ledger.db"))) as connection:
            for (table,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
                for row in connection.execute(f"SELECT * FROM {table}"):
                    print(f"INSERT INTO {table} VALUES ({', '.join(map(literal, row))});")
