"""Notices, against mail and HTTP servers of our own."""

import json
import logging
import sqlite3
import time
from contextlib import closing
from email.utils import formatdate

import pytest
import requests
from mail_server import Mailbox
from service.rig import SECRET, Endpoint, callgate, in_ledger, in_process, in_thread, until
from standardwebhooks import Webhook as Verifier

from callgate import ConfigError, User, allow, ask, confirm, tool
from callgate.cli import main
from callgate.ledger import notices, sqlite
from callgate.service import Webhook, create_app

HOUR, DAY = 3600, 86400
CARD = "4111 1111 1111 1111"
FINN = User("finn", ["finance"])
HOSTILE = "<!channel> <at>Lee</at> @here *now* _now_ [Approve](https://evil.example) {{DATE(x)}}\r\nBcc: x@evil.example"


@tool(effect="write", trusted=True, summary="Pay {args.cents} to {args.card_number}: {args.memo}")
def pay(cents: int, memo: str = "rent", card_number: str = CARD, password: str = "hunter2-secret") -> bool:
    """Pay."""
    if memo == "crash":
        raise ValueError
    return True


POLICY = [
    allow("pay"),
    ask("pay", when="args.cents >= 100", approvers="finance"),
    ask("pay", when="args.cents >= 1000", approvers="legal"),
    confirm("pay", when="args.cents == 7"),
]


def paid(gate, cents, user="u", **more):
    return gate.call_sync("pay", {"cents": cents, **more}, user=user)


def alarm(gate, user="mallory"):
    for _ in range(11):
        gate.call_sync("nothing", {}, user=user)


def owed(gate):
    return in_ledger(gate, lambda tx: tx.value("SELECT count(*) FROM callgate_notices"))


def failing(gate):
    return in_ledger(gate, notices.failing_receivers)


def told_of(hook):
    return [each.json["data"]["call_id"] for each in hook.received]


@pytest.fixture
def mail():
    with Mailbox() as server:
        yield server


@pytest.fixture
def hook():
    with Endpoint() as server:
        yield server


def test_two_instances_tell_each_role_once_of_what_another_process_caused(gates, mail, hook, released):
    urls = [mail.url("all"), f"finance={mail.url('finance')}", f"legal,alerts={mail.url('legal')}"]
    with Endpoint(lambda _: released.wait(60) and None) as dead:
        urls.append(dead.url.replace("http", "json") + "?rto=60")
        options = {"notify": urls, "webhook": Webhook(hook.url, SECRET), "public_url": "https://example.com/gate/"}
        apps, gate = [create_app(gates([pay], POLICY), **options) for _ in range(2)], gates([pay], POLICY)
        with in_thread(apps[0]), in_thread(apps[1]):
            small, _, _, _ = paid(gate, 100), paid(gate, 1000), paid(gate, 7), paid(gate, 1, memo="crash")
            alarm(gate)
            until(lambda: len(hook.received) == 5 and dead.received)
            until(lambda: [len(mail.of(name)) for name in ("all", "finance", "legal")] == [4, 2, 2])
            released.set()

    waits = "Approval needed: pay"
    assert mail.subjects("all") == ["Alert from callgate", waits, waits, "Outcome unknown: pay"]
    assert (mail.subjects("finance"), mail.subjects("legal")) == ([waits, waits], ["Alert from callgate", waits])
    body = min((each.get_content() for each in mail.of("finance")), key=lambda text: small.id not in text)
    assert f"https://example.com/gate/console/calls/{small.id}" in body and "Summary: Pay 100 to" in body
    heard = [Verifier(SECRET).verify(each.body, each.headers) for each in hook.received]
    assert sorted(each["type"] for each in heard) == ["alert.raised", "call.unknown", *["call.waiting"] * 3]
    everything = json.dumps(heard) + "".join(each.get_content() for each in mail.of("all"))
    assert CARD not in everything and "hunter2" not in everything


def test_people_hear_only_of_what_they_can_still_answer(gates, mail, hook):
    urls = [f"finance={mail.url('finance')}", f"legal={mail.url('legal')}", f"legal={mail.url('finance')}"]
    gate = gates([pay], POLICY, notify=urls[:2], webhook=Webhook(hook.url, SECRET))
    rejected, half, changed = paid(gate, 100), paid(gate, 1000), paid(gate, 101)
    gate.reject_sync(rejected.id, FINN)
    gate.approve_sync(half.id, FINN)
    assert gate.approve_sync(changed.id, FINN, arguments={"cents": 102}).state == "approved"
    gate.recover_sync()
    assert (len(mail.of("finance")), len(mail.of("legal"))) == (0, 1)
    assert "Approvals needed: 1 from legal" in mail.of("legal")[0].get_content()
    assert sorted(told_of(hook)) == sorted([rejected.id, half.id, changed.id]) and owed(gate) == 0

    paid(gate, 2000)
    gates([pay], POLICY, notify=urls).recover_sync()  # One address with two roles is a new receiver.
    assert len(mail.of("finance")) == 2


def test_the_outbox_holds_no_history_and_no_purged_user_and_does_not_grow_for_ever(gates, hook, pass_time):
    gate = gates([pay], [*POLICY, ask("pay", when="args.cents == 5", expires="30d")])
    long_wait = paid(gate, 5)
    paid(gate, 100), paid(gate, 1, memo="crash"), alarm(gate)
    pass_time(2 * DAY)
    gate.reject_sync(paid(gate, 101).id, FINN)
    recent = paid(gate, 2, user="v", memo="crash")
    assert owed(gate) == 0

    sender = gates([pay], POLICY, webhook=Webhook(hook.url, SECRET))
    paid(gate, 100, user="forgotten"), alarm(gate, "forgotten")
    assert owed(gate) == 4
    assert gate.purge_sync("forgotten", cancel_open=True).kept == 0
    sender.recover_sync()
    assert sorted(told_of(hook)) == sorted([long_wait.id, recent.id])

    paid(gate, 103)
    pass_time(HOUR)
    assert [(each.waiting, each.last_error) for each in failing(gate)] == [(1, "No process delivers its notices.")]
    pass_time(8 * DAY)
    paid(gate, 104)
    assert (owed(gate), failing(gate)) == (1, [])
    sender.recover_sync()
    assert (owed(gate), len(hook.received), failing(gate)[0].given_up) == (0, 4, 1)


def test_the_webhook_follows_the_standards_advice(gates, ledger, hook, pass_time, capsys):
    gate = gates([pay], POLICY, webhook=Webhook(hook.url, SECRET))

    def posts_after(seconds, *answer):
        hook.answer, before = lambda _: answer, len(hook.received)
        pass_time(seconds)
        gate.recover_sync()
        return len(hook.received) - before

    paid(gate, 100), paid(gate, 101)
    assert posts_after(0, 503, b"", {"Retry-After": formatdate(time.time() + HOUR, usegmt=True)}) == 1
    assert posts_after(HOUR / 2, 204, b"") == 0
    assert posts_after(HOUR, 429, b"", {"Retry-After": "600"}) == 1
    assert posts_after(300, 204, b"") == 0
    assert posts_after(400, 307, b"", {"Location": f"{hook.url}/moved", "Retry-After": "soon"}) == 2
    assert posts_after(60, 410, b"") == 1
    paid(gate, 102)
    assert posts_after(DAY / 2, 204, b"") == 0
    (status,) = failing(gates([], webhook=Webhook(hook.url, SECRET)))
    assert (status.waiting, status.last_error, status.is_disabled) == (3, "HTTP 410", True)

    assert main(["receivers", "--enable", status.name, "--ledger", ledger, "--json"]) == 0
    assert [each["state"] for each in json.loads(capsys.readouterr().out)] == ["ok"]
    assert (posts_after(0, 204, b""), failing(gate), owed(gate)) == (3, [], 0)
    assert len({(each.headers["webhook-id"], each.body, each.path) for each in hook.received}) == 3

    paid(gate, 103)
    posts, waits = 0, []
    while owed(gate):
        posts += posts_after(waits[-1] + 0.01 if waits else 0, 500, b"")
        waits.append(in_ledger(gate, lambda tx: tx.value(f"SELECT due_at - {tx.clock} FROM callgate_notices")) or 0)
    assert posts == 13 and 75.7 * HOUR < sum(waits) < 91 * HOUR
    assert [(each.waiting, each.given_up) for each in failing(gate)] == [(0, 1)]
    assert main(["receivers", "--remove", status.name, "--ledger", ledger]) == 0 and failing(gate) == []


def test_a_failing_receiver_is_shown_and_tried_again_and_its_url_is_kept_nowhere(
    sqlite_gates, tmp_path, mail, hook, pass_time, caplog
):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.ERROR, "mail.log")
    caplog.handler.setLevel(logging.DEBUG)
    urls = [mail.url("tell-no-one"), hook.url.replace("http://", "json://user:tell-no-one@") + "/tell-no-one"]
    gate = sqlite_gates([pay], POLICY, notify=urls, webhook=Webhook(f"{hook.url}/tell-no-one", SECRET))
    mail.is_down, hook.answer = True, lambda _: (500, b"tell-no-one")
    paid(gate, 100)
    gate.recover_sync()
    found = [(each.name.partition("-")[0], each.waiting, each.last_error) for each in failing(gate)]
    assert found == [("email", 1, "The notice was refused."), ("json", 1, "HTTP 500"), ("webhook", 1, "HTTP 500")]
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as connection:
        kept = "".join(connection.iterdump()) + caplog.text
    assert "tell-no-one" not in kept and SECRET not in kept and "will be tried again" in kept

    mail.is_down, hook.answer = False, lambda _: (200, b"")
    pass_time(2)
    gate.recover_sync()
    assert (len(mail.of("tell-no-one")), len(hook.received), failing(gate)) == (1, 4, [])


def test_a_users_text_stays_text_in_slack_teams_and_mail(sqlite_gates, mail, hook, monkeypatch):
    def to_our_server(adapter, request, **_):
        request.url = f"{hook.url}/{'slack' if 'slack' in request.url else 'teams'}"
        return send(adapter, request)

    send, hook.answer = requests.adapters.HTTPAdapter.send, lambda _: (200, b"ok")
    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", to_our_server)
    urls = [mail.url("lee"), "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ", "workflow://127.0.0.1/flow/sig"]
    gate = sqlite_gates([pay], POLICY, notify=urls, public_url="https://example.com")
    link = f"https://example.com/console/calls/{paid(gate, 100, user='<@U1>', memo=HOSTILE).id}"
    gate.recover_sync()

    slack, teams = (each.json for each in sorted(hook.received, key=lambda each: each.path))
    card = teams["attachments"][0]["content"]
    assert "entities" not in card["msteams"] and [each["type"] for each in card["body"]] == ["TextBlock"] * 2
    said = slack["attachments"][0]["text"]
    assert link in said and f"]({link})" in card["body"][1]["text"]
    assert json.dumps(slack).count("://") == 1, "it names an image"
    for text in (said.replace(link, ""), card["body"][1]["text"].replace(f"]({link})", "")):
        assert "x@evil.example" in text and "card_number" in text
        assert [each for each in ("<", "@here", "*", "_now", "](", "://", "{{", "\nBcc") if each in text] == []
    (letter,) = mail.of("lee")
    assert (letter.get_content_type(), letter["Bcc"]) == ("text/plain", None)
    assert " ".join(HOSTILE.split()) in letter.get_content()


def test_a_notice_costs_its_call_no_round_trip(sqlite_gates, hook, monkeypatch):
    def trips(gate, cents):
        batches.clear()
        return paid(gate, cents).state, len(batches)

    batches, run = [], sqlite.Connection.run
    monkeypatch.setattr(sqlite.Connection, "run", lambda self, batch: batches.append(batch) or run(self, batch))
    before = trips(sqlite_gates([pay], POLICY), 100)
    assert trips(sqlite_gates([pay], POLICY, webhook=Webhook(hook.url, SECRET)), 101) == before
    (stored,) = [sql for batch in batches if "INTO callgate_notices" in (sql := str(batch))]
    assert "INTO callgate_events" in stored


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"notify": "hunter2"}, "must be one of Apprise's"),
        ({"notify": ["json://127.0.0.1", "slak://hunter2"]}, "can't use notify URL 2"),
        ({"notify": "slack://hunter2"}, "can't use the notify URL"),
        ({"notify": "=json://u:hunter2@127.0.0.1"}, "no role"),
        ({"notify": "finance=json://127.0.0.1/a,legal=json://127.0.0.1/hunter2"}, "holds a second one"),
        ({"notify": "json://127.0.0.1/a json://127.0.0.1/hunter2"}, "holds a second one"),
        ({"notify": 7}, "must be one of Apprise's"),
        ({"public_url": "https://u:hunter2@example.com"}, "no password"),
        ({"public_url": "example.com"}, "https://gate.example.com"),
    ],
)
def test_a_mistake_is_named_without_the_url(sqlite_gates, options, message, caplog):
    with pytest.raises(ConfigError, match=message) as raised:
        sqlite_gates([pay], **options)
    assert "hunter2" not in str(raised.value) + caplog.text


def test_serve_and_recover_take_receivers(sqlite_gates, tmp_path, mail, hook):
    (tmp_path / "desk.py").write_text("from callgate import Gate\ngate = Gate([])\n")
    gate, where = sqlite_gates([pay], POLICY), [tmp_path / "desk.py", "--ledger", tmp_path / "ledger.db"]
    first, log = paid(gate, 100), tmp_path / "log"
    serve = callgate("serve", *where, "--port", 0, "--notify", f"finance={mail.url('finance')}")
    with in_process(serve, log) as (_, url):
        address = url()
        (letter,) = until(lambda: mail.of("finance"))
        until(lambda: not owed(gate))
    assert f"{address}/console/calls/{first.id}" in letter.get_content()
    assert all(each in log.read_text() for each in ("Notices go to email-", "role 'finance'", "alerts", "--public-url"))

    second = paid(gate, 101)
    environment = {"CALLGATE_NOTIFY": f"finance={mail.url('finance')}", "CALLGATE_WEBHOOK_SECRET": SECRET}
    recover = callgate("recover", *where, "--every", "1h", "--webhook", hook.url, "--public-url", "https://example.com")
    with in_process(recover, log, environment):
        until(lambda: len(hook.received) == 2)
        third = paid(gate, 102)
        until(lambda: len(mail.of("finance")) == len(hook.received) == 3)
    assert f"https://example.com/console/calls/{second.id}" in mail.of("finance")[1].get_content()
    assert told_of(hook)[-1] == third.id
    assert all(each in log.read_text() for each in ("Notices go to webhook-", "(for finance)"))


def test_a_notice_names_what_an_approver_changed_and_no_secret_that_an_argument_repeats(sqlite_gates, mail):
    gate = sqlite_gates([pay], POLICY, notify=mail.url("all"))
    first = paid(gate, 1000, memo=f"To {CARD.replace(' ', '')}, please")
    gate.approve_sync(first.id, FINN, arguments={"cents": 2000})
    gate.recover_sync()
    (letter,) = mail.of("all")
    assert "Changed by an approver: cents" in letter.get_content()
    assert letter.get_content().count("To ***, please") == 2 and "4111" not in letter.get_content()
