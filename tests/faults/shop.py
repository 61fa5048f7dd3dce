"""The application under test. Its effects are lines in a file, which the ledger knows nothing of."""

import json
import os
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from callgate import Agent, Budget, Conflict, Context, Gate, User, allow, ask, limit, tool
from callgate.gate.gate import runtime_of
from callgate.ledger import audit, queries
from callgate.testing import ScriptedModel, call
from callgate.testing.history import Refusal, checked_steps

PATIENCE = 120
APIS = ("responses", "chat", "anthropic")
READS = ("stock", "price")
WRITES = ("reserve", "charge", "pay", "ship")
STARTED = ("running", "deferred", "unknown", "done")
LEAD = User("lead", roles=["lead", "approver"])


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def die(*_):
    signal.raise_signal(signal.SIGKILL)


def append(path, line):
    """One system call, so that a kill leaves a whole line or none."""
    with open(path, "ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def new_gate(tools, policy, ledger, lease=30):
    with patch.dict(os.environ, CALLGATE_LEASE_SECONDS=str(lease)):
        return Gate(tools, policy, ledger)


def audit_problems(gate):
    return audit.verify(runtime_of(gate).ledger).problems


class Shop:
    """An order takes reads, a plain write, an idempotent one, one that needs approval and one with `verify`."""

    policy = (allow("*"), ask("pay", approvers="lead"), limit("*", 10**6, window="1m"))

    def __init__(self, folder, ledger):
        self.folder, self.ledger = Path(folder), ledger
        self.before = self.after = lambda name: None
        """Called inside each write, on either side of its effect."""

    def effects(self):
        """(tool, order) for each effect. The other side of `charge` honours its key; nothing else has one."""
        seen, found = set(), []
        for line in lines(self.folder / "effects"):
            name, order, _ = line.split()
            if name != "charge" or line not in seen:
                found.append((name, int(order)))
            seen.add(line)
        return found

    def tools(self):
        def write(name, order, ctx):
            self.before(name)
            append(self.folder / "effects", f"{name} {order} {ctx.idempotency_key}")
            self.after(name)
            return order

        @tool(effect="read")
        async def stock(order: int) -> int:
            """Count what is left."""
            return order + 1

        @tool(effect="read")
        def price(order: int) -> int:
            """Give the price."""
            return order * 100

        @tool(timeout=PATIENCE)
        def reserve(ctx: Context, order: int) -> int:
            """Reserve the goods."""
            return write("reserve", order, ctx)

        @tool(timeout=PATIENCE, idempotent=True)
        def charge(ctx: Context, order: int) -> int:
            """Charge the card."""
            return write("charge", order, ctx)

        @tool(timeout=PATIENCE)
        def pay(ctx: Context, order: int) -> int:
            """Pay the supplier."""
            return write("pay", order, ctx)

        @tool(timeout=PATIENCE, verify=lambda arguments, result, ctx: ("ship", arguments["order"]) in self.effects())
        async def ship(ctx: Context, order: int) -> int:
            """Ship the goods."""
            return write("ship", order, ctx)

        return [stock, price, reserve, charge, pay, ship]

    def gate(self, lease=30):
        return new_gate(self.tools(), self.policy, self.ledger, lease)

    def agent(self, gate, order=0):
        """Its scripted model is stubborn: before it answers, it asks for every write again."""
        turns = [["stock", "price"], ["reserve", "charge"], ["pay", "ship"], [*WRITES, "stock"]]

        def reply(asked):
            return [call(name, order=order) for name in turns[asked.turn]] if asked.turn < len(turns) else "Done."

        model = ScriptedModel(reply, repeat=True, api=APIS[order % 3])
        return Agent(model, gate, budget=Budget(failures=12, seconds=3600))

    def advance(self, gate, order):
        """Take an order as far as this process can: `done`, or `running` while another one has it."""
        agent = self.agent(gate, order)
        while True:
            run = agent.run_sync(f"Order {order}", user=f"user{order % 4}", run_id=f"order{order}")
            for reason in agent.model.refused:
                append(self.folder / "refused", reason)
            if run.status != "waiting":
                assert run.status in ("done", "running"), run
                return run
            for waiting in run.waiting:
                with suppress(Conflict):  # Another process has answered.
                    gate.approve_sync(waiting.id, LEAD)

    def finish(self, gate, order):
        return wait_for(lambda: (run := self.advance(gate, order)).status == "done" and run)

    def orders(self, gate):
        runs = runtime_of(gate).ledger.read_blocking(lambda tx: queries.recent_runs(tx, 10**6))
        return sorted(int(run.id.removeprefix("order")) for run in runs if run.id.startswith("order"))


def problems_of(shop):
    """Every way in which the ledger and the file of effects break a promise."""
    effects = Counter(shop.effects())
    problems = [f"repeated effect: {effect}" for effect, times in effects.items() if times > 1]
    problems += [f"refused history: {reason}" for reason in lines(shop.folder / "refused")]
    with shop.gate() as gate:
        problems += audit_problems(gate)
        events = list(audit.events(runtime_of(gate).ledger))
        late = [event for event in events if (event.kind, event.outcome) == ("late", "done")]
        recorded = {(event.tool, json.loads(event.arguments)["order"]) for event in late}
        answers = Counter(event.call_id for event in events if event.kind == "completion")
        problems += [f"more than one answer counted: {call_id}" for call_id, times in answers.items() if times > 1]
        for row in runtime_of(gate).ledger.read_blocking(lambda tx: queries.recent_runs(tx, 10**6)):
            run = gate.get_run_sync(row.id)
            if row.deferred != len(run.deferred):
                problems.append(f"{run.id} counts {row.deferred} deferred calls, and has {len(run.deferred)}")
            for one in run.calls:
                effect = one.tool, one.arguments["order"]
                if one.state in STARTED or one.id in answers:  # A hand-over may end as failed.
                    recorded.add(effect)
                if one.state in ("deferred", "done") and one.tool not in READS and effect not in effects:
                    problems.append(f"{one.state} without an effect: {effect}")
                if one.tool == "pay" and one.state in STARTED and one.approver != LEAD.id:
                    problems.append(f"ran without approval: {effect}")
            if run.status in ("done", "stopped") and run.id.startswith("order"):
                problems += _history_problems(gate, run, APIS[int(run.id.removeprefix("order")) % 3])
    return problems + [f"effect without a record: {effect}" for effect in effects.keys() - recorded]


def _history_problems(gate, run, api):
    items = [item for message in gate.history_sync(run.conversation, run.user) for item in message["items"]]
    try:
        checked_steps(api, {"input": items, "messages": items})
    except Refusal as refusal:
        return [f"broken history of {run.id}: {refusal}"]
    return []
