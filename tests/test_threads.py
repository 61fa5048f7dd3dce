"""A plain function that hangs holds a bounded number of threads, and takes nothing else down."""

import asyncio
import subprocess
import sys
import threading
from typing import Annotated

import pytest
from gate.rig import until
from pydantic import AfterValidator

from callgate import allow, settings, tool

POLICY = [allow("*"), settings(breaker_failures=1000)]


@pytest.fixture(autouse=True)
def few_threads(monkeypatch):
    monkeypatch.setattr("callgate.thread_limits.MAX_HUNG", 3)


@tool(effect="read")
def healthy() -> bool:
    """Answer at once."""
    return True


def calls(gate, name, count):
    return [gate.call_sync(name, {"n": n}, user=f"u{n}") for n in range(count)]


@pytest.mark.parametrize("options", [{"effect": "read"}, {"key": ["n"]}, {"idempotent": True}], ids=str)
def test_a_tool_that_hangs_is_refused_past_the_cap_until_its_threads_end(sqlite_gates, released, options, caplog):
    started = []

    @tool(timeout=0.2, **options)
    def stuck(n: int) -> bool:
        """Hang."""
        started.append(n)
        return released.wait()

    gate = sqlite_gates([stuck, healthy], POLICY)
    made = calls(gate, "stuck", 5)
    assert started == [0, 1, 2]
    assert [call.state for call in made] == ["failed" if stuck.effect == "read" else "unknown"] * 3 + ["failed"] * 2
    assert "not started: 3 of its earlier calls timed out" in made[-1].output and "make it async" in caplog.text
    assert gate.call_sync("healthy", {}, user="u").state == "done"
    released.set()
    until(lambda: gate.call_sync("stuck", {"n": 4}, user="u4").state == "done")


def test_a_read_that_hangs_is_tried_again_only_while_few_of_its_threads_do(sqlite_gates, released, monkeypatch):
    monkeypatch.setattr("callgate.thread_limits.MAX_HUNG", 24)
    started = []

    @tool(effect="read", timeout=0.1)
    def stuck(n: int) -> bool:
        """Hang."""
        started.append(n)
        return released.wait()

    calls(sqlite_gates([stuck], POLICY), "stuck", 3)
    assert started == [0, 0, 0, 1, 2]


def test_past_the_cap_for_the_process_only_a_tool_that_hangs_is_refused(sqlite_gates, released, monkeypatch):
    monkeypatch.setattr("callgate.thread_limits.MAX_HUNG_IN_ALL", 1)

    @tool(effect="read", timeout=0.2)
    def stuck(n: int) -> bool:
        """Hang."""
        return released.wait()

    gate = sqlite_gates([stuck, healthy], POLICY)
    assert "not started" in calls(gate, "stuck", 2)[1].reason
    assert gate.call_sync("healthy", {}, user="u").state == "done"


async def test_a_burst_waits_for_threads_and_gets_no_more(sqlite_gates, released, monkeypatch):
    monkeypatch.setattr("callgate.thread_limits.MAX_RUNNING", 2)
    barrier, started = threading.Barrier(2), []

    @tool(effect="read")
    def in_pairs(n: int) -> int:
        """Wait for one more call."""
        return barrier.wait(30)

    @tool(timeout=0.3)
    def stuck(n: int) -> bool:
        """Hang."""
        started.append(n)
        return released.wait()

    gate = sqlite_gates([in_pairs, stuck], POLICY)
    for name, states in ("in_pairs", ["done"] * 10), ("stuck", ["failed"] * 8 + ["unknown"] * 2):
        made = await asyncio.gather(*(gate.call(name, {"n": n}, user=f"u{n}") for n in range(10)))
        assert sorted(call.state for call in made) == states
    assert len(started) == 2


def test_a_verify_that_hangs_is_capped_too(sqlite_gates, released):
    asked = []

    @tool(timeout=0.2, verify=lambda *_: asked.append(1) or released.wait())
    async def pay(n: int) -> bool:
        """Pay."""
        return True

    assert {call.state for call in calls(sqlite_gates([pay], POLICY), "pay", 5)} == {"unknown"} and len(asked) == 3


@pytest.mark.parametrize("hook", ["when", "validator"])
def test_a_hook_that_hangs_for_one_tool_leaves_the_others_alone(sqlite_gates, released, monkeypatch, hook):
    monkeypatch.setattr("callgate.user_code.HOOK_SECONDS", 0.3)
    asked = []

    def hang(*given):
        asked.append(given)
        return released.wait()

    def make(name, check):
        number = Annotated[int, AfterValidator(lambda n: check(n))] if hook == "validator" else int

        def run(n: number) -> bool:
            return True

        return tool(run, name=name), allow(name, check if hook == "when" else None)

    gate = sqlite_gates(*map(list, zip(make("stuck", hang), make("fine", lambda *_: True), strict=True)))
    assert {call.state for call in calls(gate, "stuck", 5)} <= {"denied", "invalid"} and len(asked) == 3
    assert calls(gate, "fine", 1)[0].state == "done"


def test_a_thread_that_the_system_refuses_hangs_nothing():
    code = """if True:
        import threading
        from unittest.mock import patch
        from callgate import CallgateError, Gate, allow, tool

        def refusing(name, start=threading.Thread.start):
            def refuse(thread):
                if thread.name == name:
                    raise RuntimeError("can't start new thread")
                start(thread)

            return patch.object(threading.Thread, "start", refuse)

        gate = Gate([tool(lambda: 1, name="pay")], [allow("*")], "sqlite://")
        for name in "callgate-loop", "callgate-worker":
            with refusing(name):
                try:
                    call = gate.call_sync("pay", {}, user="u")
                    print(call.state, call.reason)
                except CallgateError as error:
                    print(error)
        print(gate.call_sync("pay", {}, user="u").state)
    """
    loop, worker, later = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).splitlines()
    assert "would not start a thread" in loop and worker.startswith("failed It was not started") and later == "done"
