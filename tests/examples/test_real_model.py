"""The main job on a real model. It asserts our side, and of the model only that it calls get_post and answers."""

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


@pytest.mark.parametrize(("api", "prefix"), [("chat", "chat"), ("responses", "openai"), ("anthropic", "anthropic")])
def test_the_blog_answers_from_the_real_row(relay, tmp_path, api, prefix):
    environment = {
        "CALLGATE_MODEL": f"{prefix}:{NAME}",
        "OPENAI_BASE_URL": f"http://127.0.0.1:{relay.server_port}/v1",
        "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{relay.server_port}",
    }
    command = ["run", "callgate.examples.blog.app:agent", "Show me post 7.", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "callgate", *command], cwd=tmp_path, env=os.environ | environment, capture_output=True
    )
    assert done.returncode == 0, done
    for request, status in relay.exchanges:
        check_request(api, request)
        assert status == 200

    with Gate([], ledger=tmp_path / "callgate.db") as gate:
        run = gate.get_run_sync(json.loads(done.stdout)["id"])
    with closing(sqlite3.connect(tmp_path / "blog.db")) as connection:
        title, body = connection.execute("SELECT title, body FROM posts WHERE id = 7").fetchone()
    first = run.calls[0]
    assert (first.tool, first.arguments, first.state) == ("get_post", {"post_id": 7}, "done")
    assert first.result["rows"] == [{"id": 7, "title": title, "body": body}]
    after_the_call = relay.exchanges[1][0]
    assert body in json.dumps(after_the_call["input" if api == "responses" else "messages"][-1])
    assert run.status == "done" and run.text and run.usage.total_tokens > 0
