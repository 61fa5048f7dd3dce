"""An owner that is slow, or stopped by SIGSTOP, and comes back after another process has gone on."""

import signal
import time
from contextlib import nullcontext
from itertools import count

import pytest
from faults.forms import short_form_on
from faults.shop import LEAD, WRITES, wait_for

from callgate import LedgerError
from callgate.gate.gate import runtime_of
from callgate.ledger import audit
from callgate.testing.crash import at_commit


def stop(gate):
    """Between two transactions: on SQLite, not in the middle of renewing a lease either."""
    with getattr(runtime_of(gate).ledger.database, "_lock", nullcontext()):
        signal.raise_signal(signal.SIGSTOP)


def history(gate, run):
    return gate.history_sync(run.conversation, run.user)


def test_an_owner_stopped_after_each_commit_repeats_nothing_and_adds_nothing(shop, fork, figures):
    def own(order):
        gate = shop.gate(lease=0.5)
        at_commit(2 * order + 1, lambda: stop(gate))
        return shop.advance(gate, order).status

    owners = []
    for order in count():
        if not (owner := fork(own, order)).stops():
            break  # The run has no more commits.
        owners.append(owner)
    assert owner.result() == "done" and len(owners) >= 12

    with shop.gate() as gate:
        for order, owner in enumerate(owners):
            run = shop.finish(gate, order)
            before = history(gate, run)
            owner.wake()
            assert owner.result() == "done"
            assert history(gate, run) == before
            assert len(gate.get_run_sync(run.id).calls) == len(run.calls)
            assert sorted(name for name, n in shop.effects() if n == order) == sorted(WRITES)
    figures(pauses=len(owners))


@pytest.mark.parametrize("side", ["before", "after"])
def test_an_owner_stopped_inside_a_write_settles_it_late(shop, fork, side):
    def own():
        gate = shop.gate(lease=0.3)
        setattr(shop, side, lambda name: name == "reserve" and stop(gate))
        return shop.advance(gate, 0).status

    owner = fork(own)
    assert owner.stops()
    with shop.gate() as gate:
        run = shop.finish(gate, 0)
        before, reserve = history(gate, run), run.calls[2]
        assert (reserve.tool, reserve.state) == ("reserve", "unknown")
        owner.wake()
        assert owner.result() == "done"
        assert history(gate, run) == before
        events = audit.events(runtime_of(gate).ledger)
        assert [event.outcome for event in events if event.call_id == reserve.id] == ["running", "unknown", "done"]
    assert shop.effects().count(("reserve", 0)) == 1


@short_form_on("sqlite")
def test_an_owner_that_wakes_corrects_a_person_who_said_that_nothing_happened(shop, fork):
    def own():
        gate = shop.gate(lease=0.2)
        shop.before = lambda name: stop(gate)
        return gate.call_sync("reserve", {"order": 7}, user="u").state

    owner = fork(own)
    assert owner.stops()
    with shop.gate() as gate:
        (unknown,) = wait_for(gate.pending_sync)
        gate.resolve_sync(unknown.id, LEAD, happened=False)
        owner.wake()
        assert owner.result() == "done"
        (alert,) = audit.events(runtime_of(gate).ledger, audit.Filter(kind="alert"))
    assert (alert.call_id, alert.outcome, shop.effects()) == (unknown.id, "late_success", [("reserve", 7)])


def test_an_owner_stopped_inside_a_transaction(shop, fork, time_limit):
    """PostgreSQL ends its session. On SQLite it keeps the file's lock, and others get a clear error."""
    on_sqlite = shop.ledger.startswith("sqlite")

    def own():
        gate = shop.gate(lease=0.3)
        at_commit(2, lambda: signal.raise_signal(signal.SIGSTOP))
        try:
            shop.advance(gate, 0)
        except LedgerError:
            assert not on_sqlite

    owner = fork(own)
    assert owner.stops()
    if on_sqlite:
        with shop.gate() as gate, pytest.raises(LedgerError, match="Another process holds its lock"):
            time_limit(0.3)
            shop.advance(gate, 0)
        time_limit(10)
        owner.wake()
    with shop.gate() as gate:
        run = shop.finish(gate, 0)
        before = history(gate, run)
        if not on_sqlite:
            owner.wake()
        owner.result()
        assert history(gate, run) == before
    assert sorted(shop.effects()) == sorted((name, 0) for name in WRITES)


@short_form_on("sqlite")
def test_a_slow_call_is_not_taken_for_dead(shop, fork):
    lease, go_on = 3, shop.folder / "go on"

    def own():
        shop.after = lambda name: wait_for(go_on.exists)
        return shop.finish(shop.gate(lease), 0).status

    owner = fork(own)
    wait_for(shop.effects)
    with shop.gate() as gate:
        time.sleep(2 * lease)
        run = shop.agent(gate).resume_sync("order0")
        assert (run.status, run.calls[2].state) == ("running", "running")
        assert shop.effects() == [("reserve", 0)]
        go_on.touch()
        assert owner.result() == "done"
        assert gate.get_run_sync("order0").calls[2].state == "done"
