"""PostgreSQL's connections break at the worst moment, or its server is replaced."""

import socket
import time
from contextlib import contextmanager

import pytest
from faults.bank import Bank
from faults.shop import problems_of, wait_for
from servers import FaultyNetwork, Postgres

from callgate import Gate, LedgerError, allow, tool
from callgate.gate.gate import runtime_of


@pytest.fixture
def network(postgres):
    with FaultyNetwork(postgres, postgres.new_ledger()) as relay:
        yield relay


@pytest.fixture
def paid():
    return []


@pytest.fixture
def gate_on(paid):
    @tool
    def pay(order: int) -> bool:
        """Pay for an order."""
        paid.append(order)
        return True

    return lambda url: Gate([pay], [allow("*")], url)


def pay(gate, order=1):
    return gate.call_sync("pay", {"order": order}, user="u")


def outcomes(gate):
    return runtime_of(gate).ledger.read_blocking(
        lambda tx: [row[0] for row in tx.tuples("SELECT outcome FROM callgate_events WHERE kind = 'call' ORDER BY id")]
    )


def lose_request(request, client, server):
    pass


def lose_answer(request, client, server):
    server.sendall(request)
    server.recv(1 << 16)


def deliver_late(request, client, server):
    client.shutdown(socket.SHUT_RDWR)
    time.sleep(0.2)  # The client finds the transaction still in progress.
    lose_answer(request, client, server)


def never_answer(request, client, server):
    lose_answer(request, client, server)
    client.recv(1)


@pytest.mark.parametrize("commits_before", [0, 1], ids=["claim", "outcome"])
@pytest.mark.parametrize("fault", [lose_request, lose_answer, deliver_late])
def test_a_commit_that_was_not_answered_is_looked_up(network, gate_on, paid, fault, commits_before):
    with gate_on(network.url) as gate:
        network.at_commits = [None] * commits_before + [fault]
        assert (pay(gate).state, paid, network.at_commits) == ("done", [1], [])
        assert outcomes(gate) == ["running", "done"]


@pytest.mark.parametrize("fault", [lose_request, lose_answer, deliver_late])
def test_a_completion_whose_commit_was_not_answered_counts_once(network, tmp_path, fault):
    bank = Bank(tmp_path, network.url)
    with bank.gate() as gate:
        (deferred,) = bank.request(gate, 0).deferred
        network.at_commits = [fault]
        assert (gate.complete_sync(deferred.id, "paid").result, network.at_commits) == ("paid", [])
        assert outcomes(gate) == ["running", "deferred", "done"]
        assert [run.status for run in bank.agent(gate).recover_sync()] == ["done"]
    assert problems_of(bank) == []


def test_a_commit_that_meets_silence_is_looked_up_within_the_limit(network, gate_on, paid):
    with gate_on(network.url) as gate:
        network.at_commits = [never_answer]
        assert (pay(gate).state, paid) == ("done", [1])


def test_a_commit_that_cannot_be_looked_up_starts_nothing(network, gate_on, paid, time_limit):
    def lose_everything(*exchange):
        network.is_silent = True
        lose_answer(*exchange)

    with gate_on(network.url) as gate:
        time_limit(4)
        network.at_commits = [lose_everything]
        with pytest.raises(LedgerError, match="not known whether the last change was stored"):
            pay(gate)
    assert paid == []


def test_after_a_crash_another_transaction_with_the_same_id_does_not_pass_for_ours(
    postgres, network, gate_on, paid, time_limit
):
    time_limit(120)  # A busy machine is slow to restart a server.

    def crash(*exchange):
        ((ours,),) = postgres.execute("SELECT max(backend_xid::text::bigint) FROM pg_stat_activity")
        postgres.stop()
        postgres.start()
        while postgres.execute("SELECT txid_current()")[0][0] < ours:
            pass
        statuses.append(postgres.execute(f"SELECT txid_status({ours})")[0][0])

    statuses = []
    with gate_on(network.url) as gate:
        # Now and then the server logs the ids in use before it crashes, and then doesn't give ours out again.
        while "committed" not in statuses:
            assert len(statuses) < 10
            network.at_commits = [crash]
            assert pay(gate, len(statuses)).state == "done"
        assert (paid, outcomes(gate)) == (list(range(len(statuses))), ["running", "done"] * len(statuses))


@pytest.fixture(scope="module")
def standby():
    with Postgres() as server:
        yield server


@contextmanager
def read_only(server):
    def switch(value):
        server.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        server.execute("SELECT pg_reload_conf()")
        wait_for(lambda: server.execute("SHOW default_transaction_read_only") == [(value,)])

    switch("on")
    try:
        yield
    finally:
        switch("off")


@pytest.mark.parametrize("address", ["one that moves", "two hosts"])
def test_a_gate_leaves_a_server_that_has_turned_read_only(postgres, standby, gate_on, paid, address):
    """The new primary is a second server with a ledger of its own."""
    old_url = postgres.new_ledger()
    new_url = old_url.replace(str(postgres.folder), str(standby.folder))
    standby.execute(f"CREATE SCHEMA {old_url.rpartition('%3D')[2]}")
    both = old_url.replace(str(postgres.folder), f"{postgres.folder},{standby.folder}")
    with (
        FaultyNetwork(postgres, old_url) as network,
        gate_on(both if address == "two hosts" else network.url) as gate,
        gate_on(new_url) as on_new_primary,
    ):
        assert pay(gate, 1).state == "done"
        with read_only(postgres):
            network.server = standby
            second = pay(gate, 2)
        assert (on_new_primary.get_call_sync(second.id).state, paid) == ("done", [1, 2])


def test_a_ledger_whose_only_server_is_read_only_can_be_read_and_goes_on_afterwards(postgres, gate_on, paid):
    with gate_on(postgres.new_ledger()) as gate:
        first = pay(gate, 1)
        with read_only(postgres):
            with pytest.raises(LedgerError, match="read-only"):
                pay(gate, 2)
            assert gate.get_call_sync(first.id).state == "done"
        assert (pay(gate, 3).state, paid) == ("done", [1, 3])
