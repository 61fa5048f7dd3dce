"""What reaches the log holds no credential, no control character and no line of an outsider's making."""

import logging
import re
from pathlib import Path

import pytest
from gate.rig import until

import callgate
from callgate import allow, tool

FORGED = "no\n2026-01-01 ERROR callgate: forged\r\x1b[2J\x9b\u202e\u2028\x85\x00\udce9"
LEAKS = [
    "GET https://api.example/v1?page=2&api_key=CANARY&x=1 failed",
    "Max retries exceeded with url: /v1?sig=CANARY (Caused by a time-out)",
    "https://example.com/back#access_token=CANARY",
    "postgresql://app:CANARY@db.example/shop",
    "amqp://app:p/@CANARY@mq.example",
    "https://CANARY@git.example/repo",
    "Authorization: Basic CANARY",
    "sent bearer CANARY.x",
    "host=db password=CANARY user=app",
    "password='two CANARY words'",
    """{"detail": "bad", "client_secret": "a \\" CANARY"}""",
    '{\\"token\\":\\"CANARY\\"}',
    "{'X-Api-Key': b'CANARY'}",
    "[('authorization', 'CANARY')]",
    "Cookie: a=1; session=CANARY",
    "Incorrect API key provided: sk-proj-0123456789CANARY",
]


@pytest.fixture
def logged(sqlite_gates, caplog):
    def logged(error):
        @tool
        def pay(password: str) -> bool:
            """Fail."""
            raise error

        sqlite_gates([pay], [allow("*")]).call_sync("pay", {"password": "two\nlines"}, user="u")
        assert [record.exc_info for record in caplog.records] == [None]
        return caplog.records[0].getMessage()

    return logged


def assert_unforged(text):
    assert all(line.isprintable() and not line.strip(" |").startswith("2026") for line in text.split("\n")), text


def test_credentials_in_an_exceptions_text_are_masked(logged):
    text = logged(ConnectionError("\n".join([*LEAKS, "gave two\nlines"])))
    assert "CANARY" not in text and "gave ***" in text
    for useful in "https://api.example/v1?page=", "@db.example/shop", "user=app", '"detail": "bad"', "Caused by":
        assert useful in text


def test_no_part_of_a_traceback_forges_a_line(logged):
    error = ExceptionGroup(FORGED, [ValueError(FORGED), ExceptionGroup("inner", [OSError("password=CANARY")])])
    error.add_note(FORGED)
    error.__cause__ = KeyError("the cause")
    text = logged(error)
    assert_unforged(text)
    assert all(part in text for part in ("test_logs.py", "raise error", "KeyError: 'the cause'", "OSError", "\\u202e"))
    assert "CANARY" not in text


@pytest.mark.parametrize("piece", ["a", "://", "://a:", "?a", "token='", "token=[", "password: ", "\x1b"])
def test_a_vast_text_is_cut(logged, piece):
    assert len(logged(ValueError(piece * 10**5))) < 30_000


def test_a_hooks_exception_is_as_safe(sqlite_gates, caplog):
    def on_alert(event):
        raise ConnectionError(LEAKS[0] + FORGED)

    gate = sqlite_gates([], on_alert=on_alert)
    for _ in range(11):
        gate.call_sync("nothing", {}, user="u\u202e")
    until(lambda: "ConnectionError" in caplog.text)
    assert_unforged(caplog.text)
    assert "CANARY" not in caplog.text


def test_every_logger_of_ours_cleans_its_records(caplog):
    sources = "".join(path.read_text("utf-8") for path in Path(callgate.__file__).parent.rglob("*.py"))
    assert "getLogger(__name__)" not in sources
    for name in set(re.findall(r'getLogger\("(callgate[\w.]*)"\)', sources)):
        logging.getLogger(name).error("It said: %s", LEAKS[0] + FORGED)
    assert_unforged(caplog.text)
    assert caplog.records and "CANARY" not in caplog.text
