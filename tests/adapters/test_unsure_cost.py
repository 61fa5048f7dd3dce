"""The check for repeats in a run that may be the rest of an earlier one. This counts SQLite's steps."""

from dataclasses import replace
from functools import partial

from faults.test_deferred_cost import steps_of  # noqa: F401

from callgate import Deferred, allow, tool
from callgate.adapters.langchain import GateTools
from callgate.blocking import run_blocking
from callgate.gate.gate import runtime_of
from callgate.ledger import queries
from callgate.ledger.sql import insert


@tool(trusted=True)
def transfer(cents: int) -> Deferred:
    """Hand a transfer to the bank."""
    return Deferred()


def test_old_calls_of_a_long_conversation_add_no_work(steps_of, sqlite_gates):  # noqa: F811
    gate = sqlite_gates([transfer], [allow("*")])
    first = gate.complete_sync(gate.call_sync("transfer", {"cents": 7}, user="u", conversation="c").id, "sent")
    invoke, costs = GateTools(gate, user="u", conversation="c").tools[0].invoke, []

    def add_runs(tx, numbers):
        run, call = queries.run(tx, first.run_id), queries.call(tx, first.id)
        for number in numbers:
            tx.send(insert(replace(run, id=f"run_{number}", updated_at=1.0, created_at=1.0)))
            tx.send(insert(replace(call, id=f"call_{number}", run_id=f"run_{number}", started_at=1.0, text_end=None)))

    def ask_again():
        assert (
            "was done earlier"
            in invoke({"type": "tool_call", "id": "1", "name": "transfer", "args": {"cents": 7}}).text
        )

    for numbers in range(150), range(150, 600):
        run_blocking(runtime_of(gate).ledger.write(partial(add_runs, numbers=numbers)))
        costs.append(steps_of(ask_again))
    assert costs[1] < costs[0] * 1.1
