"""The service on a loopback socket, in a thread or a process, and a stand-in for the user's own endpoints."""

import base64
import hashlib
import hmac
import json
import os
import re
import secrets
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal, NamedTuple

import httpx2
import uvicorn

from callgate import Agent, Context, Gate, allow, ask, tool
from callgate.gate.gate import runtime_of
from callgate.ledger import access
from callgate.service import server
from callgate.testing import ScriptedModel, call

SECRET = "whsec_" + base64.b64encode(b"a secret for these tests only").decode()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def desk_reply(asked):
    return f"Result: {asked.results[0]}" if asked.results else call("create_ticket", severity=asked.message)


class Desk:
    """A help desk with a scripted model. The message names the ticket's severity, or `hold` or `crash`."""

    def __init__(self, ledger):
        self.tickets, self.holding, self.release = [], threading.Event(), threading.Event()

        @tool(effect="write", trusted=True)
        def create_ticket(ctx: Context, severity: Literal["low", "critical", "hold", "crash"]) -> dict:
            """Open a ticket."""
            self.tickets.append((ctx.user, severity))
            if severity == "hold":
                self.holding.set()
                self.release.wait(60)
            if severity == "crash":
                raise OSError("The help desk hung up.")
            return {"ticket": len(self.tickets)}

        @tool(effect="read", trusted=True)
        def echo(text: str) -> str:
            """Say it again."""
            return text

        policy = [allow("create_ticket"), ask("create_ticket", when='args.severity == "critical"', approvers=["lead"])]
        self.gate = Gate([create_ticket, echo], policy, ledger)
        self.agent = Agent(ScriptedModel(desk_reply, repeat=True), self.gate)


def new_key(gate, name="app", scopes="run", roles=(), tenant=None, **options):
    return in_ledger(gate, lambda tx: access.create_key(tx, name, scopes.split(), roles, tenant, **options))


def in_ledger(gate, work):
    return runtime_of(gate).ledger.write_blocking(work)


def client(url, secret=None):
    headers = {"Authorization": f"Bearer {secret}"} if secret else {}
    limits = httpx2.Limits(max_keepalive_connections=0)
    return httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False, limits=limits)


def signed(key, secret, method, target, body=b"", *, at=None, idempotency_key=""):
    """The headers of a signed request, as the manual describes them."""
    timestamp, nonce = str(int(at or time.time())), secrets.token_hex(8)
    text = "\n".join([method, target, timestamp, nonce, idempotency_key, ""]).encode() + body
    return {
        "Content-Type": "application/json",
        "Callgate-Key": key.id,
        "Callgate-Timestamp": timestamp,
        "Callgate-Nonce": nonce,
        "Callgate-Signature": hmac.new(secret.encode(), text, hashlib.sha256).hexdigest(),
        **({"Idempotency-Key": idempotency_key} if idempotency_key else {}),
    }


def problem(response, status):
    """The detail of a response that must be problem+json with this status."""
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    return response.json()["detail"]


@contextmanager
def in_thread(app):
    with server.listen("127.0.0.1", 0) as listener:
        config = uvicorn.Config(app, log_config=None, proxy_headers=False, ws="none", timeout_graceful_shutdown=1)
        running = uvicorn.Server(config)
        thread = threading.Thread(target=running.run, args=[[listener]], daemon=True)
        url = server.url_of(listener)
        thread.start()
        until(lambda: running.started)
        try:
            yield url
        finally:
            running.should_exit = True
            thread.join(60)


@contextmanager
def in_process(command, log, env=None, cwd=None):
    """A server that prints its URL. Gives the process, and a function that waits for the URL."""
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {}), cwd=cwd)

    def url():
        assert process.poll() is None, log.read_text()
        return re.search(r"http://127\.0\.0\.1:\d+(?=\D)", log.read_text())

    try:
        yield process, lambda: until(url)[0]
    finally:
        process.kill()
        process.wait()


def callgate(*arguments):
    return [sys.executable, "-m", "callgate", *map(str, arguments)]


class Received(NamedTuple):
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Endpoint(ThreadingHTTPServer):
    """`answer(received)` gives a status, a body and maybe headers; or None, to hang up."""

    request_queue_size = 1024

    def __init__(self, answer=lambda received: (200, {"ok": True})):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.received = answer, []
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, *where):
        if not isinstance(sys.exception(), ConnectionError):  # Callers time out and get killed here.
            super().handle_error(*where)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        length = int(self.headers.get("content-length", 0))
        received = Received(self.path, dict(self.headers), self.rfile.read(length))
        if len(received.body) < length:
            return
        self.server.received.append(received)
        if answer := self.server.answer(received):
            status, body, *headers = answer
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(data),
                **dict(*headers),
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *parts):
        pass
