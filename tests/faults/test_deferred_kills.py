"""A real SIGKILL before and after each commit of a deferred call: its hand-over, its end, and the run's going on.

The ledger's clock is moved by hand, past the dead process's lease and past the call's time-out.
"""

from functools import partial
from itertools import count, product

import pytest
from faults.bank import DOORS, TIMEOUT, receipt
from faults.forms import LONG
from faults.shop import LEAD, die

from callgate.testing.crash import at_commit

ENDS = [*product(["early", "in time", "late"], ["complete", "fail"]), ("never", None)]
EVERY_STORY = [
    (ledger, door, kind, timing, answer)
    for ledger, door, kind, (timing, answer) in product(
        ["sqlite", "postgres"], DOORS, ["plain", "idempotent", "verified"], ENDS
    )
    if (kind, answer) != ("verified", "fail")  # The check would contradict the bank.
]
SOME_STORIES = [
    ("sqlite", "agent", "plain", "early", "complete"),
    ("postgres", "agent", "plain", "in time", "complete"),
    ("sqlite", "agent", "idempotent", "late", "fail"),
    ("postgres", "call", "verified", "late", "complete"),
    ("sqlite", "handle", "idempotent", "in time", "fail"),
]


@pytest.mark.parametrize(
    ("ledger", "door", "kind", "timing", "answer"), EVERY_STORY if LONG else SOME_STORIES, indirect=["ledger"]
)
def test_a_kill_at_every_commit_of_a_deferred_call(bank, fork, pass_time, figures, door, kind, timing, answer):
    def story(order):
        bank.request(gate, order)
        if timing in ("late", "never"):
            pass_time(TIMEOUT + 1)
            bank.recover(gate, order)
        if answer:
            bank.report(gate, order, answer)
        bank.recover(gate, order)

    def is_killed_in_story(point):
        def victim():
            at_commit(point, die)
            story(point + 1)

        return fork(victim).was_killed()

    def survive(order):
        if timing == "early":  # The bank tries again while the call still seems to be running.
            bank.report(gate, order, answer)
        pass_time(31)
        bank.recover(gate, order)
        story(order)

    def check(order):
        run, was_handed_over = gate.get_run_sync(bank.run_id(order)), bank.call_id(order) is not None
        transfer = run.calls[0]
        assert run.status == "done"
        assert {repeat.state for repeat in run.calls[1:]} <= {"repeat"}
        assert was_handed_over or kind != "idempotent"
        if was_handed_over and answer:
            assert transfer.state == {"complete": "done", "fail": "failed"}[answer]
            assert receipt(order) in transfer.output
            if door == "agent":  # A model that has heard of `verify`'s finding is not told the result as well.
                assert bank.times_heard(gate, order) in ((0, 1) if kind == "verified" else (1,))
        elif was_handed_over and kind == "verified":
            assert transfer.state == "done"
        else:
            assert [each.id for each in gate.pending_sync()] == [transfer.id]
            gate.resolve_sync(transfer.id, LEAD, was_handed_over)  # Or it would add commits to the next story.

    bank.door, bank.kind = door, kind
    with bank.gate() as gate:
        if timing == "early":
            bank.after_hand_over = partial(bank.report, gate, answer=answer)
        story(0)  # What this imports, no forked process has to.
        check(0)
        for point in count():
            if not is_killed_in_story(point):
                break  # The story has no more commits.
            survive(point + 1)
            check(point + 1)
    assert point >= 6
    figures(stories=1, kills=point, effects=len(bank.effects()))
