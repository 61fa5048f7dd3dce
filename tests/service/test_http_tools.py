"""Tools that live in the user's own service, and the webhook."""

import socket
import time

import pytest
from service.rig import SECRET, Endpoint, until
from standardwebhooks import Webhook as Verifier

from callgate import Agent, ConfigError, Gate, User, allow, http_tool
from callgate.service import Webhook, config

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}


@pytest.fixture
def endpoint():
    with Endpoint() as server:
        yield server


@pytest.fixture
def refund(endpoint, sqlite_gates):
    def run(arguments=None, url=None, **options):
        made = http_tool(
            "refund", "Refund an order.", SCHEMA, url or f"{endpoint.url}/refund", secret=SECRET, **options
        )
        user = User("u1", ["customer"], "acme", email="u1@example.com")
        return sqlite_gates([made], [allow("*")]).call_sync("refund", arguments or {"order": 7}, user=user)

    return run


def test_the_post_is_signed_as_standard_webhooks_and_says_who_asks(refund, endpoint):
    done = refund()
    (received,) = endpoint.received
    body = Verifier(SECRET).verify(received.body, received.headers)
    assert (done.state, done.result) == ("done", {"ok": True})
    assert (body["type"], body["tool"], body["arguments"]) == ("tool.call", "refund", {"order": 7})
    assert (body["user"]["id"], body["user"]["tenant"], body["user"]["email"]) == ("u1", "acme", "u1@example.com")
    assert body["idempotency_key"] == received.headers["Idempotency-Key"] == done.id


def test_a_bad_argument_is_never_sent(refund, endpoint):
    assert (refund({"order": "7"}).state, endpoint.received) == ("invalid", [])


@pytest.mark.parametrize(
    ("answer", "state", "output"),
    [
        ((200, b"Done.", {"Content-Type": "text/plain"}), "done", "Done."),
        ((200, b"{broken"), "done", "{broken"),
        ((200, b"x" * 2_000_000), "done", "larger than 1,000,000 bytes"),
        ((404, {"error": "No such order."}), "failed", "No such order."),
        ((403, b"<h1>/var/www/app.php</h1>", {"Content-Type": "text/html"}), "failed", "HTTP 403"),
        ((500, {"error": "oops"}), "unknown", "Do not repeat"),
        ((408, {}), "unknown", "Do not repeat"),
        ((307, {}, {"Location": "/elsewhere"}), "unknown", "Do not repeat"),
        (None, "unknown", "Do not repeat"),
    ],
    ids=["text", "garbled", "huge", "404", "page", "500", "408", "redirect", "hung up"],
)
def test_what_each_answer_to_a_write_means(refund, endpoint, answer, state, output):
    endpoint.answer = lambda received: answer
    call = refund()
    assert (call.state, [each.path for each in endpoint.received]) == (state, ["/refund"])
    assert output in call.output and "app.php" not in call.output


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("text/plain; charset=ISO-8859-1", "Müller".encode("latin-1")),
        ('text/plain; Charset="utf-16"', "Müller".encode("utf-16")),
        ("application/json; charset=windows-1252", '"Müller"'.encode("cp1252")),
        ("application/json; charset=utf-8", '"Müller"'.encode("utf-8-sig")),
        ("text/plain", "Müller".encode()),
    ],
)
def test_an_answer_is_read_in_the_charset_that_it_declares(refund, endpoint, content_type, body):
    endpoint.answer = lambda received: (200, body, {"Content-Type": content_type})
    assert refund(trusted=True).result == "Müller"
    endpoint.answer = lambda received: (422, body, {"Content-Type": content_type})
    assert "Müller" in refund().output


@pytest.mark.parametrize("content_type", ["text/plain", "text/plain; charset=ascii", "text/plain; charset=nonsense"])
def test_an_answer_that_cannot_be_decoded_is_refused_but_a_write_has_happened(refund, endpoint, content_type):
    endpoint.answer = lambda received: (200, b"M\xfcller", {"Content-Type": content_type})
    calls = [refund(trusted=True), refund(effect="read", trusted=True)]
    assert [(call.state, "not text in the charset" in call.output) for call in calls] == [
        ("done", True),
        ("failed", True),
    ]
    endpoint.answer = lambda received: (422, b"M\xfcller", {"Content-Type": content_type})
    assert refund().state == "failed"


def test_no_connection_is_a_failure(refund):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert refund(url=f"http://127.0.0.1:{closed.getsockname()[1]}/").state == "failed"


def test_a_time_out_is_unknown(refund, endpoint):
    endpoint.answer = lambda received: time.sleep(2)
    assert refund(timeout=0.5).state == "unknown"


def test_an_idempotent_write_is_sent_again_with_its_key(refund, endpoint):
    endpoint.answer = lambda received: (503 if len(endpoint.received) == 1 else 200, {})
    assert refund(idempotent=True).state == "done"
    first, second = (each.json["idempotency_key"] for each in endpoint.received)
    assert first == second


@pytest.mark.parametrize(("status", "found", "state"), [(200, False, "no_effect"), (500, True, "done")])
def test_a_verify_url_has_the_last_word(refund, endpoint, status, found, state):
    endpoint.answer = lambda received: (200, found) if received.path == "/check" else (status, {})
    assert refund(verify_url=f"{endpoint.url}/check").state == state


FILE = """
base_url = "{url}"

[[tool]]
name = "refund"
description = "Refund an order."
url = "/refund"
effect = "read"
parameters = {{ type = "object", properties.order.type = "integer" }}
"""


@pytest.fixture
def load(tmp_path, monkeypatch, endpoint):
    monkeypatch.setenv("CALLGATE_TOOL_SECRET", SECRET)
    monkeypatch.setenv("CALLGATE_LEDGER", ":memory:")

    def load(old="", new=""):
        text = FILE.format(url=endpoint.url).replace(old, new, 1)
        (tmp_path / "app.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return config.load(tmp_path / "app.toml")

    return load


def test_a_file_as_windows_saves_it_declares_a_gate_or_an_agent(load):
    with load() as gate:
        assert isinstance(gate, Gate) and gate.call_sync("refund", {"order": 7}, user="u").state == "done"
    agent = load("", 'model = "chat:any"')
    with agent.gate:
        assert isinstance(agent, Agent)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("effect", "efect", "tool 1: unknown key 'efect'. Did you mean"),
        ('"read"', "true", "effect must be one of read, write"),
        ('"/refund"', "7", "tool 1: url must be text in quotes."),
        ("effect", 'trusted = "yes"\neffect', "tool 1: trusted must be true or false, without quotes."),
        ("effect", "key = [1]\neffect", "tool 1: key must be a list of arguments' names"),
        ("effect", 'policy = "p.toml"\neffect', "tool 1: policy belongs at the top of the file"),
        ("", "budget.step = 3", "unknown key 'step'. Did you mean 'steps'?"),
        ("", 'headers = { Authorization = "whsec_abc" }', "with headers_env."),
        ("", 'ledger = ["whsec_abc"]', "ledger must be text in quotes."),
        ('url = "/refund"', "", "url is missing"),
        ("/refund", "/orders/{order}", "takes no {placeholder}"),
        ("[[tool]]", "[tool]", "double brackets"),
        ("", 'secret = "whsec_abc"', "secrets stay out of this file"),
        ("", 'secret_env = "NOT_SET"', "NOT_SET is not set"),
    ],
)
def test_a_mistake_in_the_file_is_named(load, old, new, message):
    with pytest.raises(ConfigError, match=r"app\.toml") as raised:
        load(old, new)
    assert message in str(raised.value) and "whsec_abc" not in str(raised.value)


def test_the_webhook_hears_of_waiting_and_unknown_calls_and_alerts(desk, endpoint):
    site = desk.serve(webhook=Webhook(endpoint.url, SECRET))
    site.start("low"), site.start("critical"), site.start("crash")
    for _ in range(10):
        site.app.post("/v1/calls", json={"tool": "nothing", "user": "u1"})
    until(lambda: len(endpoint.received) == 3)
    heard = [Verifier(SECRET).verify(each.body, each.headers) for each in endpoint.received]
    assert sorted(each["type"] for each in heard) == ["alert.raised", "call.unknown", "call.waiting"]
    assert {each["data"]["user"] for each in heard} == {"u1"}


def test_a_webhook_that_is_down_holds_up_no_run_and_is_told_later(desk, endpoint):
    endpoint.answer = lambda received: (500 if len(endpoint.received) < 3 else 204, b"")
    site = desk.serve(webhook=Webhook(endpoint.url, SECRET, waits=(0.01, 0.01, 0.01)))
    waiting = site.waiting_call()
    until(lambda: len(endpoint.received) == 3)
    assert len({each.headers["webhook-id"] for each in endpoint.received}) == 1
    assert endpoint.received[-1].json["data"]["call_id"] == waiting["id"]
