"""A small application with its console on a real socket, and a client that behaves as a browser does."""

import html
import re
import threading
import time
from contextlib import contextmanager

import httpx
import uvicorn

from callgate import Agent, User, allow, ask, tool
from callgate.gate.gate import runtime_of
from callgate.ledger import access
from callgate.service import server
from callgate.testing import ScriptedModel

PAGES = ("", "/runs", "/audit", "/audit/export", "/overview")
POLICY = [
    allow("*"),
    ask("refund", when="args.cents > 100", approvers=["lead"], reason="A large refund.", name="large refunds"),
]


def tools(effects):
    @tool(effect="read")
    def read_mail(text: str) -> str:
        """Give text from outside."""
        return f"Mail: {text}"

    @tool(effect="read")
    def count(number: int) -> int:
        """Give a number."""
        return number

    @tool(effect="write")
    def refund(cents: int, note: str = "", password: str = "") -> int:
        """Pay money back."""
        effects.append(cents)
        return cents

    @tool(effect="write")
    def ship(order: int) -> int:
        """Lose the connection midway."""
        raise RuntimeError

    return [read_mail, count, refund, ship]


def agent_of(gate, *replies):
    return Agent(ScriptedModel(*replies), gate)


def new_key(gate, name="dana", scopes=("approve", "audit"), roles=("lead",), tenant=None):
    return runtime_of(gate).ledger.write_blocking(lambda tx: access.create_key(tx, name, scopes, roles, tenant))[1]


def waiting(gate, cents=500, user="minji", tenant=None, **arguments):
    call = gate.call_sync("refund", {"cents": cents, **arguments}, user=User(user, tenant=tenant))
    assert call.state == "waiting"
    return call


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def text_of(response):
    """What a reader sees."""
    return " ".join(html.unescape(re.sub("<[^>]*>", "", response.text)).split())


@contextmanager
def serving(app, **options):
    with server.listen("127.0.0.1", 0) as listener:
        running = uvicorn.Server(uvicorn.Config(app, proxy_headers=False, log_config=None, ws="none", **options))
        thread = threading.Thread(target=running.run, args=([listener],))
        url = server.url_of(listener)
        thread.start()
        try:
            until(lambda: running.started)
            yield url
        finally:
            running.should_exit = True
            thread.join()


class Visitor:
    def __init__(self, base, headers=None):
        self.base = base
        self.http = httpx.Client(headers=headers, trust_env=False, verify=False, timeout=60)

    def get(self, path="", headers=None, **query):
        return self.http.get(self.base + path, params=query or None, headers=headers)

    def token(self, path=""):
        return re.search('name="csrf" value="(.*?)"', self.get(path).text)[1]

    def post(self, path, headers=None, **form):
        return self.http.post(self.base + path, data=form, headers=headers)

    def sign_in(self, key, **form):
        return self.post("/sign-in", csrf=self.token("/sign-in"), key=key, **form)

    def answer(self, call, answer, reason=""):
        return self.post(f"/calls/{call.id}", csrf=self.token(), answer=answer, reason=reason)

    def older(self, response):
        link = re.search('rel="next" href="(.*?)"', response.text)
        return link and self.http.get(response.url.join(html.unescape(link[1])))
