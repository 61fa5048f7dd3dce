"""No client holds a connection by sending its request slowly."""

import select
import socket
import time

import pytest
from service.rig import callgate, in_process

APP = """
from callgate import Gate
from callgate.service import connection, limits

connection.HEADER_SECONDS = limits._BODY_SECONDS = 0.3
gate = Gate([], ledger="ledger.db")
"""
WHOLE = b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"
HALF = b"GET /healthz HTTP/1.1\r\nHost: a\r\nX-Slow: "


def post(length):
    return f"POST /v1/calls HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    (folder / "app.py").write_text(APP)
    with in_process(callgate("serve", "app.py", "--port", 0), folder / "log", cwd=folder) as (_, url):
        yield "127.0.0.1", int(url().rpartition(":")[2])
    assert "Traceback" not in (folder / "log").read_text()


@pytest.mark.parametrize(
    ("start", "drip", "answer"),
    [
        (b"", b"", b""),
        (HALF, b"", b"headers took more than"),
        (HALF, b"a", b" 408 "),
        (WHOLE + HALF, b"", b"headers took more than"),
        (post(1_000_000), b"", b"body took more than"),
        (post(1_000_000), b"a", b" 408 "),
        (post(10**9), b"a", b" 413 "),
    ],
    ids=["nothing", "half", "dripping", "half of a second", "no body", "dripping body", "dripping after a refusal"],
)
def test_a_request_that_never_ends_is_closed(address, start, drip, answer):
    received, deadline = b"", time.monotonic() + 60
    with socket.create_connection(address) as connection, pytest.raises((EOFError, ConnectionError)):
        connection.sendall(start)
        while time.monotonic() < deadline:
            if not select.select([connection], [], [], 0.05)[0]:
                connection.sendall(drip)
            elif data := connection.recv(65536):
                received += data
            else:
                raise EOFError
    assert answer in received


def test_the_limit_leaves_a_connection_alone_between_two_requests(address):
    with socket.create_connection(address, timeout=60) as connection:
        for _ in range(2):
            connection.sendall(WHOLE)
            received = b""
            while not received.endswith(b'"ok"}'):
                received += (data := connection.recv(65536))
                assert data
            assert not select.select([connection], [], [], 0.5)[0]
