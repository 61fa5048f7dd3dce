"""A ledger that can't be written: clear errors, nothing lost, and runs go on afterwards."""

import errno
import random
import resource
import sqlite3
import subprocess
import time
from contextlib import closing, contextmanager
from itertools import count

import psycopg
import pytest
from faults.bank import receipt
from faults.forms import LONG, SEED
from faults.shop import WRITES, Shop, append, lines, problems_of, wait_for

from callgate import LedgerError

LEASE = 0.5


@contextmanager
def small_disk(folder, owner=None):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size=4m,mode=700,uid={owner or 0}", "tmpfs", folder]
    try:
        subprocess.run(mount, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("mounting a small tmpfs is not allowed here")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def filled(disk):
    with open(disk / "ballast", "wb", buffering=0) as ballast, pytest.raises(OSError) as full:
        while True:
            ballast.write(bytes(4096))
    assert full.value.errno == errno.ENOSPC
    yield
    (disk / "ballast").unlink()


def work_through(shop, outage, message):
    """Take orders until the outage refuses one, and finish all of them after it."""
    with shop.gate(LEASE) as gate:
        first = shop.finish(gate, 0)
        with outage, pytest.raises(LedgerError, match=message):
            for order in range(1, 500):
                shop.finish(gate, order)
        assert gate.get_run_sync(first.id) == first
        for n in range(order + 2):
            shop.finish(gate, n)
    assert {(name, order + 1) for name in WRITES} <= set(shop.effects())
    assert problems_of(shop) == []


def test_a_full_disk_under_sqlite(tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        work_through(Shop(tmp_path, f"sqlite:///{disk}/ledger.db"), filled(disk), "disk is full. Free some disk space")


def test_a_full_disk_under_postgres(tmp_path, postgres):
    """The tables' disk. When that of its write-ahead log fills, the server stops, as in the restarts below."""
    with small_disk(postgres.folder / "disk", "nobody") as disk, psycopg.connect(postgres.url(), autocommit=True) as db:
        db.execute(f"CREATE TABLESPACE small LOCATION '{disk}'")
        url = postgres.new_ledger()
        try:
            work_through(Shop(tmp_path, f"{url}%20-cdefault_tablespace%3Dsmall"), filled(disk), "No space left")
        finally:
            db.execute(f"DROP SCHEMA {url.rpartition('%3D')[2]} CASCADE")
            db.execute("DROP TABLESPACE small")


def test_a_file_that_may_not_grow(tmp_path, fork):
    """A full disk, for machines that allow no mount."""

    @contextmanager
    def capped():
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "ledger.db-wal").stat().st_size + 200_000, before[1]))
        yield
        resource.setrlimit(resource.RLIMIT_FSIZE, before)

    fork(work_through, Shop(tmp_path, f"sqlite:///{tmp_path}/ledger.db"), capped(), "free space").result()


@contextmanager
def locked(url):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=60, check_same_thread=False)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield
    else:
        with psycopg.connect(url) as db:
            db.execute("LOCK TABLE callgate_events IN EXCLUSIVE MODE")
            yield


def outlast_blocked_changes(url):
    """A busy server can give up after its client does. Unlocking before then would let the change through."""
    if url.startswith("postgres"):
        waiters = "SELECT virtualtransaction FROM pg_locks WHERE relation = 'callgate_events'::regclass AND NOT granted"
        with psycopg.connect(url, autocommit=True) as db:
            blocked = set(db.execute(waiters))
            wait_for(lambda: blocked.isdisjoint(db.execute(waiters)))


@pytest.fixture
def outage(ledger, time_limit):
    @contextmanager
    def outage():
        with locked(ledger):
            time_limit(10 if LONG else 0.3)
            yield
            outlast_blocked_changes(ledger)
            time_limit(10)

    return outage


def test_a_locked_ledger_stops_a_call_and_keeps_an_outcome(shop, outage):
    with shop.gate(LEASE) as gate:
        with outage(), pytest.raises(LedgerError, match="lock"):
            gate.call_sync("reserve", {"order": 0}, user="u")
        assert shop.effects() == []

        lock = outage()
        shop.after = lambda name: lock.__enter__()
        with pytest.raises(LedgerError, match="lock"):
            shop.advance(gate, 0)
        shop.after = lambda name: None
        lock.__exit__(None, None, None)
        wait_for(lambda: gate.get_run_sync("order0").calls[2].state == "done")
        shop.finish(gate, 0)
    assert shop.effects() == [(name, 0) for name in WRITES]


def test_a_locked_ledger_keeps_a_hand_over_and_refuses_a_completion_until_it_is_back(bank, outage, pass_time):
    with bank.gate() as gate:
        lock = outage()
        bank.after_hand_over = lambda order: lock.__enter__()
        with pytest.raises(LedgerError, match="don't make it again"):
            bank.request(gate, 0)
        lock.__exit__(None, None, None)
        (deferred,) = wait_for(lambda: gate.get_run_sync("order0").deferred)

        with outage(), pytest.raises(LedgerError, match="lock"):
            bank.report(gate, 0)
        assert gate.get_call_sync(deferred.id) == deferred
        bank.report(gate, 0)
        pass_time(31)
        (run,) = bank.agent(gate).recover_sync()
        assert (run.status, run.calls[0].result) == ("done", receipt(0))


@pytest.mark.timeout(900)
def test_postgres_restarted_under_load(tmp_path, postgres, fork, figures):
    shop, chance, workers = Shop(tmp_path, postgres.new_ledger()), random.Random(SEED), 4
    finished, errors, enough = tmp_path / "finished", tmp_path / "errors", tmp_path / "enough"

    def work(gate, first):
        for order in count(first, workers):
            if enough.exists():
                return
            while True:
                try:
                    run = shop.finish(gate, order)
                    break
                except LedgerError as error:
                    append(errors, error)
                    time.sleep(0.05)
            append(finished, f"{order} {len(run.calls)}")

    def some_more_finish():
        before = len(lines(finished))
        wait_for(lambda: len(lines(finished)) >= before + workers)

    modes = ["immediate", "fast"] * (10 if LONG else 1)
    with shop.gate(LEASE) as gate:
        children = [fork(work, gate, number) for number in range(workers)]
        for mode in modes:
            some_more_finish()
            time.sleep(chance.uniform(0, 0.05))
            seen = len(lines(errors))
            postgres.stop(mode)
            try:
                wait_for(lambda seen=seen: len(lines(errors)) > seen)
            finally:
                postgres.start()
        some_more_finish()
        enough.touch()
        for child in children:
            child.result()
        for order, calls in map(str.split, lines(finished)):
            run = gate.get_run_sync(f"order{order}")
            assert (run.status, len(run.calls)) == ("done", int(calls))
    assert all("The ledger postgresql://" in error for error in lines(errors))
    assert problems_of(shop) == []
    figures(restarts=len(modes), runs=len(lines(finished)), effects=len(shop.effects()), errors=len(lines(errors)))
