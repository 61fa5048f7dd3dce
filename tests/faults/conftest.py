import multiprocessing
import os
import re
import signal
import traceback
from collections import Counter, defaultdict

import pytest
from faults.bank import Bank
from faults.forms import LONG, SEED
from faults.shop import PATIENCE, Shop, problems_of


class Child:
    """A function at work in a forked process."""

    def __init__(self, function, *arguments):
        context = multiprocessing.get_context("fork")
        self._ours, theirs = context.Pipe(duplex=False)

        def work():
            try:
                theirs.send((function(*arguments), None))
            except BaseException:
                theirs.send((None, traceback.format_exc()))

        self._process = context.Process(target=work)
        self._process.start()
        theirs.close()

    def result(self):
        assert self._ours.poll(PATIENCE), "the process is stuck"
        result, error = self._ours.recv()
        assert error is None, error
        self._process.join()
        return result

    def kill(self):
        """Kill a process that must still be at work."""
        self._process.kill()
        self.wait_killed()

    def wait_killed(self):
        self._process.join(PATIENCE)
        assert self._process.exitcode == -signal.SIGKILL, f"it ended by itself: {self.result()}"
        self._ours.close()
        self._process.close()

    def was_killed(self):
        """Wait for its end. Unless it was killed, it must have ended well."""
        self._process.join(PATIENCE)
        if self._process.exitcode != -signal.SIGKILL:
            self.result()
            return False
        self.wait_killed()
        return True

    def stops(self):
        """Wait until it is stopped, or has ended without."""
        return os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED

    def wake(self):
        os.kill(self._process.pid, signal.SIGCONT)


@pytest.fixture
def fork():
    """Starts a `Child`. None outlives the test."""
    others = multiprocessing.active_children()
    yield Child
    for process in multiprocessing.active_children():
        if process not in others:
            process.kill()
            process.join()


@pytest.fixture
def shop(ledger, tmp_path):
    """Whatever the test did to it, the promises must hold at the end."""
    shop = Shop(tmp_path, ledger)
    yield shop
    assert problems_of(shop) == []


@pytest.fixture
def bank(ledger, tmp_path):
    """The same for the application that defers."""
    bank = Bank(tmp_path, ledger)
    yield bank
    assert problems_of(bank) == []


@pytest.fixture
def figures(request):
    """Reports what a test counted, for the long form's summary. That adds up a test's cases on each database."""
    return lambda **counts: request.node.user_properties.append(("figures", counts))


def pytest_terminal_summary(terminalreporter):
    if LONG:
        terminalreporter.section(f"figures (seed {SEED})")
        totals = defaultdict(Counter)
        for report in terminalreporter.stats.get("passed", []):
            test, _, case = report.head_line.partition("[")
            database = "".join(re.findall("sqlite|postgres", case))
            for name, counts in report.user_properties:
                if name == "figures":
                    totals[f"{test} {database}".strip()].update(counts)
        for test, counts in totals.items():
            terminalreporter.line(f"{test}: {dict(counts)}")
