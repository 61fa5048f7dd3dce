"""Real SIGKILLs: at each commit, at random moments, and in the middle of a write."""

import json
import os
import random
import select
import time
from collections import Counter
from itertools import count

import pytest
from faults.bank import receipt
from faults.forms import LONG, SEED, short_form_on
from faults.shop import APIS, LEAD, PATIENCE, WRITES, Shop, append, die, lines, wait_for

from callgate import Agent, Conflict
from callgate.gate.gate import runtime_of
from callgate.ledger import audit
from callgate.testing import ScriptedModel, call, check_crashes


@pytest.mark.timeout(900)
@pytest.mark.parametrize("api", APIS if LONG else ["anthropic"])
def test_a_kill_before_and_after_every_commit(shop, request, api, figures):
    order = APIS.index(api)
    with shop.gate() as gate:
        shop.finish(gate, order)  # What this imports, no forked process has to.
    server = request.getfixturevalue("postgres") if shop.ledger.startswith("postgres") else None

    def make_agent(folder):
        if server and not (folder / "url").exists():
            (folder / "url").write_text(server.new_ledger())
        own = Shop(folder, (folder / "url").read_text() if server else None)
        return own.agent(own.gate(lease=1), order)

    report = check_crashes(make_agent, "Order", effects=lambda folder: Shop(folder, None).effects(), approver=LEAD)
    assert report.problems == []
    assert report.kills >= 24
    figures(kills=report.kills)


def kill_at_random_moments(shop, fork, advance, kills):
    """Two workers compete for the same orders, and each is killed some events and a moment later."""
    chance, finished = random.Random(SEED), shop.folder / "finished"

    def work(progress):
        gate = shop.gate(lease=0.3)
        runtime_of(gate).listeners.append(lambda event: os.write(progress, b"."))
        done = set(lines(finished))
        for order in count():
            if str(order) not in done and advance(gate, order).status == "done":
                append(finished, order)

    with shop.gate() as gate:
        assert advance(gate, 0).status == "done"
    for _ in range(kills // 2):
        events, progress = os.pipe()
        for worker in [fork(work, progress), fork(work, progress)]:
            for _ in range(chance.randint(1, 20)):
                if not select.select([events], [], [], PATIENCE)[0]:
                    worker.result()
                os.read(events, 1)
            time.sleep(chance.uniform(0, 0.004))
            worker.kill()
        os.close(events)
        os.close(progress)


@pytest.mark.timeout(3600)
def test_kills_at_random_moments(shop, fork, figures):
    kill_at_random_moments(shop, fork, shop.advance, kills := 1000 if LONG else 20)
    with shop.gate() as gate:
        orders = shop.orders(gate)
        states = Counter(one.state for n in orders for one in shop.finish(gate, n).calls if one.tool in WRITES)
        cut_short = sum(1 for _ in audit.events(runtime_of(gate).ledger, audit.Filter(state="unknown")))
    assert set(states) <= {"done", "repeat", "unknown"}
    assert states["done"] + states["unknown"] == len(orders) * len(WRITES)
    assert cut_short or not LONG, "no kill came in the middle of a write"
    figures(kills=kills, runs=len(orders), effects=len(shop.effects()), cut_short=cut_short, unknown=states["unknown"])


@pytest.mark.timeout(3600)
@short_form_on("sqlite")
def test_deferred_calls_under_kills_at_random_moments(bank, fork, figures):
    def advance(gate, order):
        timing = ("early", "in time", "late")[order // 3 % 3]
        bank.timeout = "1ms" if timing == "late" else "1h"
        bank.after_hand_over = lambda order: bank.report(gate, order) if timing == "early" else None
        bank.request(gate, order)
        bank.recover(gate, order)
        bank.report(gate, order)
        bank.recover(gate, order)
        return gate.get_run_sync(bank.run_id(order))

    kill_at_random_moments(bank, fork, advance, kills := 1000 if LONG else 10)
    with bank.gate() as gate:
        orders = bank.orders(gate)
        for order in orders:
            wait_for(lambda order=order: advance(gate, order).status == "done")
            transfer = gate.get_run_sync(bank.run_id(order)).calls[0]
            expected = ("done", receipt(order)) if bank.call_id(order) else ("unknown", None)
            assert (transfer.state, transfer.result) == expected
    figures(kills=kills, runs=len(orders), effects=len(bank.effects()))


@short_form_on("sqlite")
def test_orphaned_call_after_a_crash(shop, fork):
    def say(message, *replies):
        model = ScriptedModel(*replies, api="anthropic")
        agent = Agent(model, shop.gate(lease=0.3))

        def attempt():
            try:
                return agent.run_sync(message, user="u", conversation="c")
            except Conflict:  # The dead owner's lease has yet to end.
                return None

        assert wait_for(attempt).status == "done"
        return model.requests[-1]["messages"]

    def crash():
        shop.after = die
        say("Reserve order 7", call("reserve", order=7).with_id("toolu_1"))

    fork(crash).wait_killed()
    first = fork(say, "any news?", "A person will check.").result()
    (result,) = first[2]["content"]
    assert (result["type"], result["tool_use_id"], result["is_error"]) == ("tool_result", "toolu_1", True)
    assert "outcome is unknown" in json.dumps(result)
    assert len(first) == 4 and "any news?" in json.dumps(first[3])

    second = fork(say, "and now?", "Not yet.").result()
    assert second[:4] == first and len(second) == 6
    assert shop.effects() == [("reserve", 7)]


@short_form_on("sqlite")
def test_finished_work_repeats_after_a_pause(shop, fork):
    def agent(*replies):
        return Agent(ScriptedModel(*replies), shop.gate())

    def start():
        started = agent(call("reserve", order=7), call("pay", order=7))
        assert started.run_sync("Order 7", user="u", run_id="r").status == "waiting"
        (shop.folder / "sent").write_text(json.dumps(started.model.requests[-1]["messages"]))
        die()

    def resume():
        resumed = agent("Paid.")
        return resumed.resume_sync("r").text, resumed.model.requests

    fork(start).wait_killed()
    with shop.gate() as gate:
        gate.approve_sync(gate.pending_sync()[0].id, LEAD)
    text, (request,) = fork(resume).result()
    assert text == "Paid."
    assert request["messages"][:3] == json.loads((shop.folder / "sent").read_text())
    assert fork(resume).result() == ("Paid.", [])
    assert shop.effects() == [("reserve", 7), ("pay", 7)]


@pytest.mark.parametrize(
    ("name", "side", "state", "happens"),
    [
        ("reserve", "after", "unknown", True),
        ("charge", "before", "done", True),
        ("charge", "after", "done", True),
        ("ship", "before", "unknown", False),
        ("ship", "after", "done", True),
    ],
)
@short_form_on("sqlite")
def test_recover_settles_what_it_can_of_a_killed_direct_call(shop, fork, name, side, state, happens):
    def crash():
        setattr(shop, side, die)
        shop.gate(lease=0.1).call_sync(name, {"order": 7}, user="u")

    fork(crash).wait_killed()
    with shop.gate() as gate:
        (orphan,) = wait_for(gate.pending_sync)
        assert gate.call_sync(name, {"order": 7}, user="u").state == "repeat"
        gate.recover_sync()
        assert gate.get_call_sync(orphan.id).state == state
    assert shop.effects() == [(name, 7)] * happens
