"""The main job on a real model. It asserts our side, and of the model only that it calls get_post at all."""

import json
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest
from local_model import NAME, local_model
from sdk_types import check_request

from callgate import Gate

pytestmark = pytest.mark.timeout(600)


class Relay(BaseHTTPRequestHandler):
    """Passes each request on to the model's server unchanged, and keeps it with the answer's status."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with closing(HTTPConnection(self.server.upstream)) as connection:
            connection.request("POST", self.path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read()
        self.server.exchanges.append((json.loads(body), response.status))
        self.send_response(response.status)
        self.send_header("Content-Type", response.headers["Content-Type"])
        self.end_headers()
        self.wfile.write(answer)


@pytest.fixture
def relay():
    with local_model() as url, HTTPServer(("127.0.0.1", 0), Relay) as server:
        server.upstream, server.exchanges = urlsplit(url).netloc, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run_blog(relay, folder, api, prefix):
    """`callgate run`, checked on the wire. Gives its exit code, and the run as the ledger has it."""
    relay.exchanges.clear()
    environment = {
        "CALLGATE_MODEL": f"{prefix}:{NAME}",
        "OPENAI_BASE_URL": f"http://127.0.0.1:{relay.server_port}/v1",
        "OPENAI_API_KEY": "unused",
    }
    command = ["run", "callgate.examples.blog.app:agent", "Show me post 7.", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "callgate", *command], cwd=folder, env=os.environ | environment, capture_output=True
    )
    assert relay.exchanges, done.stderr
    for body, status in relay.exchanges:
        check_request(api, body)
        assert status == 200
    with Gate([], ledger=folder / "callgate.db") as gate:
        return done.returncode, gate.get_run_sync(json.loads(done.stdout)["id"])


# One test, so that one server and its cache of the prompt serve both runs.
def test_the_blog_answers_from_the_real_row_and_a_budget_ends_a_loop(relay, tmp_path):
    code, run = run_blog(relay, tmp_path, "chat", "chat")
    print("The model's answer:", run.text)
    with closing(sqlite3.connect(tmp_path / "blog.db")) as connection:
        title, body = connection.execute("SELECT title, body FROM posts WHERE id = 7").fetchone()
    first = run.calls[0]
    assert (first.tool, first.arguments, first.state) == ("get_post", {"post_id": 7}, "done")
    assert first.result["rows"] == [{"id": 7, "title": title, "body": body}]
    assert body in relay.exchanges[1][0]["messages"][-1]["content"]
    assert (code, run.status) == (0, "done") and run.text and run.usage.total_tokens > 0

    # On Responses this model repeats its call after each result.
    code, run = run_blog(relay, tmp_path, "responses", "openai")
    assert (code, run.status, run.steps) == (4, "stopped", 4) and "steps" in run.reason
    assert len(relay.exchanges) == 4 and {call.tool for call in run.calls} == {"get_post"}
