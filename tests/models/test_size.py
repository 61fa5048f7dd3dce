"""A huge reply is refused under a cap on memory. Each is served on loopback to a process of its own."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import pytest
from exchanges import read
from hosted import hosted_reply
from pydantic import RootModel

from callgate import Tool
from callgate.models import ModelError

LISTS = b"[" + b"[]," * 10_000_000 + b"[]]"
FEW_LISTS = LISTS[:30_001] + b"[]]"
PROGRAM = """
import asyncio, resource, sys
import aiohttp
from callgate.models import Model, ModelError
from callgate.models.wire import Request

async def main():
    for path in sys.argv[2:]:
        model = Model(f"{path.split('/')[0]}:m", base_url=f"{sys.argv[1]}/{path}", retries=0)
        try:
            await model.request(Request(None, b"", [b'{"role":"user","content":"Hi"}']))
        except ModelError as error:
            print(error)

resource.setrlimit(resource.RLIMIT_DATA, (300 << 20, 300 << 20))
asyncio.run(main())
"""


def stream(event, times=1):
    return b"data: %b\n\n" % event * times


ANSWERS = {
    "chat/whole": (200, lambda: b'{"choices":%b}' % LISTS, "1,000,000 JSON values"),
    "chat/error": (400, lambda: b'{"error":%b}' % LISTS, "HTTP 400"),
    "chat/lines": (200, lambda: stream(b"[]", 3_000_000), "1,000,000 lines"),
    "chat/event": (200, lambda: stream(LISTS), "1,000,000 JSON values"),
    "chat/events": (200, lambda: stream(b'{"choices":[{"delta":{"x":%b}}]}' % FEW_LISTS, 1000), "JSON values"),
    "openai/events": (200, lambda: stream(b'{"type":"response.output_item.done","item":%b}' % FEW_LISTS, 1000), "JSON"),
    "anthropic/events": (200, lambda: stream(b'{"type":"content_block_start","x":%b}' % FEW_LISTS, 1000), "JSON"),
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        status, body, _ = ANSWERS["/".join(self.path.split("/")[1:3])]
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body())


def test_thirty_megabytes_of_lists_are_refused_in_any_form():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # The client hangs up on purpose.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        command = [sys.executable, "-c", PROGRAM, f"http://127.0.0.1:{server.server_port}", *ANSWERS]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        server.shutdown()
    assert done.stderr == ""
    for line, (_, _, words) in zip(done.stdout.splitlines(), ANSWERS.values(), strict=True):
        assert words in line


def test_brackets_and_commas_in_text_do_not_count():
    text = '[],"\\' * 600_000
    body = {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}
    assert read("chat", json.dumps(body).encode()).text == text


@pytest.mark.parametrize("kind", ["responses search", "chat unknown", "anthropic search"])
def test_a_response_that_holds_the_same_lists_many_times_over_is_handled(sqlite_gates, kind):
    vast = []
    for _ in range(40):
        vast = [vast, vast]
    api, body = hosted_reply(kind, with_call=True)
    if api == "chat":
        body["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] = {"order": vast}
        body["choices"][0]["message"]["executed_tools"] = vast
    else:
        items, key = ("content", "input") if api == "anthropic" else ("output", "arguments")
        body[items][-1][key] = {"order": vast}
    gate = sqlite_gates([Tool.from_schema("reserve", "Reserve.", {"type": "object"}, print)])
    (made,) = gate.handle_sync(body, user="u", conversation="c").calls
    assert made.state == "invalid" and "larger than" in made.reason
    with pytest.raises(ModelError, match="larger than 64 MB"):
        gate.handle_sync(RootModel[Any](body), user="u", conversation="c")
