"""Hung functions, Ctrl-C, forks, threads, and what is on the disk before a write starts."""

import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from faults.forms import short_form_on
from faults.shop import PATIENCE, WRITES, Shop, problems_of, wait_for
from servers import missing

from callgate import Gate, Tool
from callgate.gate.gate import runtime_of


@contextmanager
def program(name, shop, *wrapper):
    command = [*wrapper, sys.executable, "-m", "faults.programs", name, shop.folder, shop.ledger]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def ends_well(process):
    errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0, errors


@short_form_on("sqlite")
def test_hung_functions_starve_no_call_and_let_the_process_exit(shop):
    with program("hung_calls", shop) as process:
        ends_well(process)
    assert shop.effects() == [(name, 0) for name in WRITES]


@pytest.mark.parametrize("name", ["under_run_sync", "under_asyncio_run"])
@short_form_on("sqlite")
def test_a_second_ctrl_c_leaves_a_run_that_can_go_on_at_once(shop, name):
    with program(name, shop) as process:
        wait_for(shop.effects)
        process.send_signal(signal.SIGINT)
        assert "Waiting for the write reserve" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE)[1].endswith("KeyboardInterrupt\n")
    with shop.gate() as gate:
        run = gate.get_run_sync("order0")
        assert (run.status, [call.state for call in run.calls[2:]]) == ("failed", ["unknown", "skipped"])
        assert shop.advance(gate, 0).status == "done"
    assert sorted(shop.effects()) == sorted((name, 0) for name in WRITES)


@pytest.mark.parametrize(
    ("caller", "name", "state"),
    [
        ("call_sync", "plain", "done"),
        ("stream_sync", "awaiting", "done"),
        ("awaited", "awaiting", "done"),
        ("in_another_task", "plain", "done"),
        ("left_at_the_end", "awaiting", "done"),
        ("call_sync", "awaiting", "unknown"),
        ("awaited", "awaiting", "unknown"),
    ],
)
def test_a_started_write_is_finished_and_recorded_unless_ctrl_c_comes_twice(tmp_path, caller, name, state):
    ledger, pipe = f"sqlite:///{tmp_path}/ledger.db", subprocess.PIPE
    command = [sys.executable, "-m", "faults.interrupted", caller, name, ledger]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdin=pipe, stdout=pipe, stderr=pipe) as process:
        try:
            assert process.stdout.readline() == b"started\n"
            if caller != "left_at_the_end":
                process.send_signal(signal.SIGINT)
            assert f"Waiting for the write {name}".encode() in process.stderr.readline()
            if state == "done":
                process.stdin.write(b"\n")
                process.stdin.flush()
            else:
                process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == (0 if caller == "left_at_the_end" else -signal.SIGINT)
            assert b"Waiting" not in process.stderr.read()
        finally:
            process.kill()
    with Gate([], ledger=ledger) as gate:
        assert [call.state for call in gate.get_run_sync("r").calls] == [state]


def test_one_gate_serves_forked_workers_and_many_threads(shop, fork):
    with shop.gate() as gate, ThreadPoolExecutor(16) as threads:
        shop.finish(gate, 0)
        # Each order is worked on by two threads and a process, which is forked while they work.
        runs = [threads.submit(shop.finish, gate, 1 + n // 2) for n in range(16)]
        workers = [fork(shop.finish, gate, order) for order in range(1, 9)]
        assert {one.result().status for one in runs + workers} == {"done"}
    assert sorted(shop.effects()) == sorted((name, order) for name in WRITES for order in range(9))


def test_a_worker_forked_while_a_thread_computes_an_attribute_can_compute_it_too(fork):
    inside, forked = threading.Event(), threading.Event()

    class Slow(str):
        def __iter__(self):
            inside.set()
            forked.wait(PATIENCE)
            return iter(())

    slow, quick = (Tool.from_schema(name, "Read.", {}, print, effect="read") for name in ("slow", "quick"))
    slow.schema.source = Slow()  # `parameters` copies this.
    with ThreadPoolExecutor(1) as threads:
        threads.submit(lambda: slow.parameters)
        assert inside.wait(PATIENCE)
        worker = fork(lambda: quick.parameters)
        forked.set()
    assert worker.result() == {}


@short_form_on("sqlite")
def test_a_worker_forked_during_a_query_keeps_its_records_when_the_parent_leaves(shop, fork):
    reading, forked = threading.Event(), threading.Event()

    def slow_query(tx):
        tx.value("SELECT count(*) FROM callgate_runs")
        reading.set()
        forked.wait(0.3)

    def work():
        shop.finish(gate, 1)
        wait_for((shop.folder / "parent has left").exists)
        shop.finish(gate, 2)

    with shop.gate() as gate, ThreadPoolExecutor() as threads:
        shop.finish(gate, 0)
        query = threads.submit(runtime_of(gate).ledger.read_blocking, slow_query)
        assert reading.wait(PATIENCE)
        worker = fork(work)
        forked.set()
        query.result()
        wait_for(lambda: ("ship", 1) in shop.effects())
    (shop.folder / "parent has left").touch()
    worker.result()
    with shop.gate() as gate:
        assert shop.orders(gate) == [0, 1, 2]


def test_on_sqlite_a_claim_is_synced_before_its_write_starts(tmp_path, fork):
    if not shutil.which("strace"):
        missing("strace")
    shop, trace = Shop(tmp_path, f"sqlite:///{tmp_path}/ledger.db"), tmp_path / "trace"

    def leave_an_idempotent_call():
        shop.before = lambda name: signal.raise_signal(signal.SIGKILL)
        shop.gate(lease=0.01).call_sync("charge", {"order": 2}, user="u")

    fork(leave_an_idempotent_call).wait_killed()
    strace = ["strace", "--seccomp-bpf", "-fyo", trace, "-e", "trace=write,pwrite64,fsync,fdatasync"]
    with program("every_kind_of_claim", shop, *strace) as process:
        ends_well(process)

    last_on_log, before_effects = None, []
    for name, path in re.findall(r"(\w+)\(\d+<(.*?)>", trace.read_text()):
        if path.endswith("ledger.db-wal"):
            last_on_log = "sync" if name.endswith("sync") else "write"
        elif path.endswith("/effects"):
            before_effects.append(last_on_log)
            last_on_log = None
    assert before_effects == ["sync"] * 6
    assert problems_of(shop) == []


def test_on_postgres_a_claim_is_flushed_even_where_commits_are_asynchronous(tmp_path, postgres):
    url, flushed = postgres.new_ledger(), []
    shop = Shop(tmp_path, f"{url}%20-csynchronous_commit%3Doff")
    with shop.gate() as gate, psycopg.connect(url, autocommit=True) as db:
        db.execute("""
            CREATE TABLE claims (position pg_lsn);
            CREATE FUNCTION note_claim() RETURNS trigger LANGUAGE plpgsql AS
                'BEGIN INSERT INTO claims VALUES (pg_current_wal_insert_lsn()); RETURN NULL; END';
            CREATE TRIGGER note_claim AFTER INSERT OR UPDATE OF state ON callgate_calls
                FOR EACH ROW WHEN (NEW.state = 'running') EXECUTE FUNCTION note_claim()
        """)
        query = "SELECT pg_current_wal_flush_lsn() > max(position) FROM claims"
        shop.before = lambda name: flushed.append(db.execute(query).fetchone()[0])
        shop.finish(gate, 0)
    assert flushed == [True] * len(WRITES)
    assert problems_of(shop) == []
