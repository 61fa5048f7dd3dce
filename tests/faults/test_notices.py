"""Real SIGKILLs between an event and its notice, and in the middle of a delivery."""

import os
import random
import signal
import threading
import time
from collections import Counter
from itertools import count
from unittest.mock import patch

import pytest
from faults.forms import LONG, SEED, short_form_on
from faults.shop import PATIENCE, wait_for
from mail_server import Mailbox
from service.rig import SECRET, Endpoint, in_ledger

from callgate import Gate
from callgate.gate.gate import runtime_of
from callgate.service import Webhook


def die(*_):
    signal.raise_signal(signal.SIGKILL)


def sender(shop, hook, lease=0.3, **options):
    with patch.dict(os.environ, CALLGATE_LEASE_SECONDS=str(lease)):
        return Gate(shop.tools(), shop.policy, shop.ledger, webhook=Webhook(hook.url, SECRET), **options)


def deliver_all(gate):
    def is_empty():
        gate.recover_sync()
        return not in_ledger(gate, lambda tx: tx.value("SELECT count(*) FROM callgate_notices"))

    wait_for(is_empty)


def told_of(hook):
    return Counter(each.json["data"]["call_id"] for each in hook.received)


def test_a_kill_between_an_event_and_its_notice(shop, fork):
    """The process that dies has no receivers, and dies as soon as the event is committed."""

    def ask_and_die():
        gate = shop.gate()
        runtime_of(gate).listeners.append(lambda event: event.outcome == "waiting" and die())
        gate.call_sync("pay", {"order": 1}, user="u")

    def write_and_die():
        shop.after = die
        shop.gate(lease=0.1).call_sync("reserve", {"order": 2}, user="u")

    with Endpoint() as hook, Mailbox() as mail:
        sender(shop, hook, notify=mail.url("lead")).close()
        fork(ask_and_die).wait_killed()
        fork(write_and_die).wait_killed()
        with sender(shop, hook, notify=mail.url("lead")) as gate:
            wait_for(lambda: len(gate.pending_sync()) == 2)
            deliver_all(gate)
            assert told_of(hook) == Counter(each.id for each in gate.pending_sync())
        assert mail.subjects("lead") == ["Approval needed: pay", "Outcome unknown: reserve"]


def test_a_senders_notice_is_its_own_until_it_is_killed(shop, fork, released):
    with Endpoint(lambda _: released.wait(PATIENCE) and (204, b"")) as hook:
        with sender(shop, hook) as gate:
            waiting = gate.call_sync("pay", {"order": 1}, user="u")
        first = fork(lambda: sender(shop, hook, lease=2).recover_sync())
        wait_for(lambda: hook.received)
        with sender(shop, hook) as gate:
            due = lambda: in_ledger(gate, lambda tx: tx.value("SELECT due_at FROM callgate_notices"))  # noqa: E731
            leased_until = due()
            wait_for(lambda: due() > leased_until)
            gate.recover_sync()
            assert len(hook.received) == 1
            first.kill()
            released.set()
            deliver_all(gate)
    assert told_of(hook) == {waiting.id: 2}
    assert len({(each.headers["webhook-id"], each.body) for each in hook.received}) == 1


@pytest.mark.timeout(3600)
@short_form_on("postgres")
def test_kills_at_random_moments_lose_no_notice(shop, fork, figures):
    """Two workers make calls wait and deliver the notices. Each is killed a moment after some have arrived."""
    chance, kills, arrivals = random.Random(SEED), 300 if LONG else 6, threading.Semaphore(0)

    def work(first):
        gate = sender(shop, hook)
        for order in count(first):
            gate.call_sync("pay", {"order": order}, user=f"u{order}")
            if order % 3 == 0:
                gate.recover_sync()

    with Endpoint(lambda _: arrivals.release() or (204, b"")) as hook:
        with sender(shop, hook) as gate:
            gate.call_sync("pay", {"order": 0}, user="u")
            gate.recover_sync()  # What this imports, no forked process has to.
        for number in range(1, kills, 2):
            while arrivals.acquire(blocking=False):
                pass
            for worker in [fork(work, number * 10**6), fork(work, (number + 1) * 10**6)]:
                for _ in range(chance.randint(1, 4)):
                    assert arrivals.acquire(timeout=PATIENCE)
                time.sleep(chance.uniform(0, 0.004))
                worker.kill()
        with sender(shop, hook) as gate:
            deliver_all(gate)
            waiting = {each.id for each in gate.pending_sync()}
    assert told_of(hook).keys() == waiting
    figures(kills=kills, notices=len(waiting), sent_again=len(hook.received) - len(waiting))
