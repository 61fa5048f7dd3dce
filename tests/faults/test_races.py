"""Sixteen processes, let go at the same moment."""

import multiprocessing
from collections import Counter
from itertools import chain

import pytest
from faults.forms import LONG, short_form_on
from faults.shop import LEAD, PATIENCE, append, audit_problems, lines

from callgate import Conflict, Gate, User, allow, ask, limit, tool

PROCESSES = 16
pytestmark = pytest.mark.parametrize("attempt", range(5 if LONG else 1))


@pytest.fixture
def race(fork):
    def run(make_gate, work):
        barrier = multiprocessing.get_context("fork").Barrier(PROCESSES)

        def racer(number):
            gate = make_gate()
            barrier.wait(PATIENCE)
            return work(gate, number)

        return [child.result() for child in [fork(racer, number) for number in range(PROCESSES)]]

    return run


@pytest.fixture
def desk(ledger, tmp_path):
    """Makes gates with one write, whose effect is a line."""

    def make(*limits, **options):
        @tool(**options)
        def open_ticket(order: int, cents: int = 0) -> int:
            """Open a ticket."""
            append(tmp_path / "tickets", f"{order} {cents}")
            return order

        return Gate([open_ticket], [allow("*"), *limits], ledger)

    yield make
    with make() as gate:
        assert audit_problems(gate) == []


def test_one_approval_is_given_once_and_resumed_once(shop, race, attempt):
    with shop.gate() as gate:
        (waiting,) = shop.agent(gate).run_sync("Order 0", user="user0", run_id="order0").waiting

    def approve_and_resume(gate, number):
        try:
            approved = bool(gate.approve_sync(waiting.id, LEAD))
        except Conflict:
            approved = False
        shop.finish(gate, 0)
        return approved

    assert sum(race(shop.gate, approve_and_resume)) == 1
    assert shop.effects() == [("reserve", 0), ("charge", 0), ("pay", 0), ("ship", 0)]


def test_one_approval_lets_one_direct_call_through(shop, race, attempt):
    def pay(gate, number=None):
        return gate.call_sync("pay", {"order": 7}, user="u").state

    with shop.gate() as gate:
        assert pay(gate) == "waiting"
        gate.approve_sync(gate.pending_sync()[0].id, LEAD)
        assert race(shop.gate, pay).count("done") == 1
        assert pay(gate) in ("waiting", "repeat")
    assert shop.effects() == [("pay", 7)]


def answer_and_call_again(answer):
    """Make a racer's work: answer the one waiting call, and then make that call again as its caller would."""

    def work(gate, number):
        try:
            answered = answer(gate, User(f"lead{number}", ["approver"]), number).state
        except Conflict:
            answered = "too late"
        gate.call_sync("open_ticket", {"order": 7}, user="u", ref="r")
        return answered

    return work


def test_of_many_approvers_exactly_three_count(desk, race, tmp_path, attempt):
    with desk(rule := ask("*", count=3)) as gate:
        waiting = gate.call_sync("open_ticket", {"order": 7}, user="u", ref="r")
        # Each person answers from two processes at once.
        work = answer_and_call_again(lambda gate, by, n: gate.approve_sync(waiting.id, User(f"p{n // 2}", by.roles)))
        assert Counter(race(lambda: desk(rule), work)) == {"waiting": 2, "approved": 1, "too late": 13}
        assert len({each.by for each in gate.get_call_sync(waiting.id).approvals}) == 3
    assert lines(tmp_path / "tickets") == ["7 0"]


def test_of_approvals_changes_and_rejections_one_wins(desk, race, tmp_path, attempt):
    def answer(gate, by, number):
        if number % 4 == attempt % 4:
            return gate.reject_sync(waiting.id, by)
        return gate.approve_sync(waiting.id, by, arguments={"cents": number} if number % 3 else None)

    with desk(rule := ask("*")) as gate:
        waiting = gate.call_sync("open_ticket", {"order": 7}, user="u", ref="r")
        answers = race(lambda: desk(rule), answer_and_call_again(answer))
        last = gate.get_run_sync(waiting.run_id).calls[-1]
    (winner,) = [number for number, state in enumerate(answers) if state != "too late"]
    assert (last.approver, last.state) == (f"lead{winner}", "done" if answers[winner] == "approved" else "rejected")
    assert lines(tmp_path / "tickets") == [f"7 {winner if winner % 3 else 0}"] * (last.state == "done")


def test_a_quota_of_one_ticket(desk, race, tmp_path, attempt):
    states = race(
        lambda: desk(limit("*", 1, per="conversation")),
        lambda gate, number: gate.call_sync("open_ticket", {"order": number}, user="u", conversation="c").state,
    )
    assert Counter(states) == {"done": 1, "denied": 15}
    assert len(lines(tmp_path / "tickets")) == 1


@pytest.mark.parametrize("per", ["user", "tenant"])
def test_sixty_a_minute(desk, race, tmp_path, per, attempt):
    def five_calls(gate, number):
        user = User("u" if per == "user" else f"u{number}", tenant="acme")
        orders = range(number * 5, number * 5 + 5)
        return [gate.call_sync("open_ticket", {"order": n}, user=user, conversation=f"c{n}").state for n in orders]

    states = race(lambda: desk(limit("*", 60, per=per, window="1m")), five_calls)
    assert Counter(chain(*states)) == {"done": 60, "denied": 20}
    assert len(lines(tmp_path / "tickets")) == 60


@short_form_on("postgres")
def test_a_sum_across_users(desk, race, tmp_path, attempt):
    states = race(
        lambda: desk(limit("*", 1000, per="all", sum="args.cents")),
        lambda gate, number: gate.call_sync("open_ticket", {"order": number, "cents": 300}, user=f"u{number}").state,
    )
    assert Counter(states) == {"done": 3, "denied": 13}
    assert len(lines(tmp_path / "tickets")) == 3


@short_form_on("postgres")
def test_a_business_key_across_users(desk, race, tmp_path, attempt):
    states = race(
        lambda: desk(key=["order"]),
        lambda gate, number: gate.call_sync("open_ticket", {"order": 7, "cents": number}, user=f"u{number}").state,
    )
    assert Counter(states) == {"done": 1, "repeat": 15}
    assert len(lines(tmp_path / "tickets")) == 1


@short_form_on("postgres")
def test_a_limit_for_each_value_across_users(desk, race, attempt):
    def open_ticket(gate, number):
        return number % 2, gate.call_sync("open_ticket", {"order": number % 2}, user=f"u{number}").state

    states = Counter(race(lambda: desk(limit("open_*", 2, per="tenant", by="args.order", together=True)), open_ticket))
    assert states == {(0, "done"): 2, (1, "done"): 2, (0, "denied"): 6, (1, "denied"): 6}


@short_form_on("postgres")
def test_an_exclusive_value_across_users(desk, race, tmp_path, attempt):
    # The check gives no answer, so whichever call comes first stays unknown and keeps the value.
    states = race(
        lambda: desk(exclusive=["order"], verify=lambda *given: None),
        lambda gate, number: gate.call_sync("open_ticket", {"order": 7}, user=f"u{number}").state,
    )
    assert Counter(states) == {"unknown": 1, "skipped": 15}
    assert len(lines(tmp_path / "tickets")) == 1


def test_creating_the_ledger_at_once(desk, race, tmp_path, attempt):
    def create_and_call(_, number):
        with desk() as gate:
            return gate.call_sync("open_ticket", {"order": number}, user="u").state

    assert race(lambda: None, create_and_call) == ["done"] * PROCESSES
    assert len(lines(tmp_path / "tickets")) == PROCESSES
