"""`complete` in one process, against all else that can end a deferred call or its run in others."""

import multiprocessing
import random
import time
from collections import Counter
from threading import BrokenBarrierError

import pytest
from faults.bank import receipt
from faults.forms import LONG, SEED
from faults.shop import LEAD, PATIENCE

from callgate import Conflict
from callgate.gate.gate import runtime_of
from callgate.ledger import audit

ORDERS = range(200 if LONG else 6)


class Race:
    """For each order, one process prepares it, and then all are let go within a few milliseconds."""

    def __init__(self, bank, gate, fork):
        self.bank, self.gate, self._fork = bank, gate, fork

    def run(self, prepare, *racers):
        """Give, for each order, what each racer returned. A `Conflict` counts as "refused"."""
        self._barrier = multiprocessing.get_context("fork").Barrier(len(racers))
        children = [self._fork(self._work, number, prepare, racer) for number, racer in enumerate(racers)]
        answers = list(zip(*[child.result() for child in children], strict=True))
        assert len(answers) == len(ORDERS)
        return answers

    def start(self):
        self._barrier.wait(PATIENCE)
        time.sleep(self._chance.uniform(0, 0.008))

    def _work(self, number, prepare, racer):
        self._chance, results = random.Random(f"{SEED} {number}"), []
        try:
            for order in ORDERS:
                if number == 0 and prepare:
                    prepare(order)
                if number or prepare:  # With nothing to prepare, the first racer gives the start itself.
                    self.start()
                try:
                    results.append(racer(order))
                except Conflict:
                    results.append("refused")
                self._barrier.wait(PATIENCE)
        except BrokenBarrierError:
            pass  # Another racer has failed, and reports why.
        except BaseException:
            self._barrier.abort()
            raise
        return results

    def request(self, order):
        return self.bank.request(self.gate, order)

    def complete(self, order, result=None):
        return self.gate.complete_sync(self.bank.call_id(order), result or receipt(order)).state

    def recover(self, order):
        self.bank.recover(self.gate, order)

    def ended(self, order):
        """Give an order's run, once `recover` has had a last turn."""
        self.recover(order)
        return self.gate.get_run_sync(self.bank.run_id(order))

    def events(self, order, kind):
        matching = audit.Filter(run_id=self.bank.run_id(order), kind=kind)
        call_ids = None, self.bank.call_id(order)
        events = audit.events(runtime_of(self.gate).ledger, matching)
        return tuple(event.outcome for event in events if event.call_id in call_ids)


@pytest.fixture
def race(bank, fork):
    with bank.gate() as gate:
        yield Race(bank, gate, fork)


def test_of_several_answers_exactly_one_wins(race, figures):
    def fail(order):
        return race.gate.fail_sync(race.bank.call_id(order), "Returned.").state

    def complete_otherwise(order):
        return race.complete(order, "Another result.")

    winners = Counter()
    answers = race.run(race.request, race.complete, race.complete, complete_otherwise, fail, race.recover)
    for order, (*answered, _) in enumerate(answers):
        run = race.ended(order)
        winner = {receipt(order): "the same two", "Another result.": "the other", None: "fail"}[run.calls[0].result]
        expected = {
            "the same two": ["done", "done", "refused", "refused"],
            "the other": ["refused", "refused", "done", "refused"],
            "fail": ["refused", "refused", "refused", "failed"],
        }
        assert answered == expected[winner]
        assert race.events(order, "call") == ("running", "deferred", "failed" if winner == "fail" else "done")
        assert race.events(order, "run") == ("started", "deferred", "resumed", "done")
        assert race.bank.times_heard(race.gate, order) == (winner == "the same two")
        winners[winner] += 1
    figures(**winners)


def test_a_completion_that_meets_the_time_out_is_never_lost(race, figures):
    race.bank.timeout, orders = "1ms", Counter()
    answers = race.run(race.request, race.complete, race.recover, lambda order: len(race.gate.pending_sync()))
    for order, (answered, *_) in enumerate(answers):
        run, moves = race.ended(order), race.events(order, "call")[2:]
        assert (answered, run.status, run.calls[0].result) == ("done", "done", receipt(order))
        assert moves in (("done",), ("unknown", "done"))
        assert race.bank.times_heard(race.gate, order) == 1
        orders["time-out first" if "unknown" in moves else "completion first"] += 1
    assert race.gate.pending_sync() == []
    figures(**orders)


def test_a_completion_that_meets_a_cancel_is_recorded_and_restarts_nothing(race, figures):
    def cancel(order):
        while order % 2 and race.gate.get_run_sync(race.bank.run_id(order)).status == "deferred":
            time.sleep(0.001)  # Half of the cancels meet the resume, and not the completion.
        return race.bank.agent(race.gate, order).cancel_sync(race.bank.run_id(order)).status

    def complete_and_resume(order):
        race.complete(order)
        race.recover(order)

    ends = Counter()
    for order, (cancelled, _) in enumerate(race.run(race.request, cancel, complete_and_resume)):
        run, statuses = race.ended(order), race.events(order, "run")
        assert (run.status, run.calls[0].result) == (cancelled, receipt(order))
        assert statuses[2:] in (("stopped",), ("resumed", "stopped"), ("resumed", "done"))
        assert race.bank.times_heard(race.gate, order) == 1
        ends[" then ".join(statuses[2:])] += 1
    figures(**ends)


@pytest.mark.parametrize("ending", ["defers", "breaks", "returns"] if LONG else ["defers", "returns"])
def test_a_completion_that_meets_the_tools_own_end(race, figures, ending):
    def end(order):
        race.start()
        if ending == "breaks":
            raise ValueError()
        return "Its own result." if ending == "returns" else None

    race.bank.after_hand_over, answers = end, Counter()
    for order, (_, answered) in enumerate(race.run(None, race.request, race.complete)):
        run = race.ended(order)
        if ending == "returns":
            assert answered in ("running", "refused") and run.calls[0].result == "Its own result."
        else:
            assert answered in ("running", "done") and run.calls[0].result == receipt(order)
        assert (run.status, race.events(order, "call").count("done")) == ("done", 1)
        assert race.bank.times_heard(race.gate, order) == (ending != "returns")
        answers[answered] += 1
    figures(**answers)


def test_a_completion_that_meets_a_persons_finding_has_the_last_word(race, figures):
    def let_time_out(order):
        race.request(order)
        time.sleep(0.002)
        assert race.ended(order).calls[0].state == "unknown"

    def resolve(happened):
        return lambda order: race.gate.resolve_sync(race.bank.call_id(order), LEAD, happened).state

    first_by_findings = {("refused", "refused"): "completion", ("done", "refused"): "yes", ("refused", "failed"): "no"}
    race.bank.timeout, firsts = "1ms", Counter()
    for order, (answered, *findings) in enumerate(race.run(let_time_out, race.complete, resolve(True), resolve(False))):
        first = first_by_findings[tuple(findings)]
        assert (answered, race.ended(order).calls[0].result) == ("done", receipt(order))
        assert race.events(order, "alert") == ("late_success",) * (first == "no")
        firsts[first] += 1
    figures(**firsts)
