"""Servers that the MCP tests set up, and ways to watch them."""

import asyncio
import json
import os
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from mcp import Client, StdioServerParameters
from servers import missing

from tests.mcp import raw_server

PICTURE = {"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"}


def spec(name, description="A tool.", required=(), **extra):
    fields = {"n": {"type": "integer", "maximum": 100}, "do": {"type": "string"}, "who": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": list(required)}
    return {"name": name, "description": description, "inputSchema": schema, **extra}


def says(text, **extra):
    return {"result": {"content": [{"type": "text", "text": text}], **extra}}


class Raw:
    """The folder of one raw server."""

    def __init__(self, folder, *tools, **plan):
        self.folder, self.plan = folder, plan
        folder.mkdir()
        self.lists(*tools)

    def lists(self, *tools):
        listed = [spec(tool) if isinstance(tool, str) else tool for tool in tools]
        (self.folder / "draft").write_text(json.dumps({"tools": listed, **self.plan}))
        (self.folder / "draft").replace(self.folder / "plan.json")

    def entry(self, **settings):
        return {"command": sys.executable, "args": ["-S", raw_server.__file__, str(self.folder)], **settings}

    def release(self):
        (self.folder / "release").touch()

    @property
    def cancels(self):
        return list(self.folder.glob("cancel *"))

    @property
    def calls(self):
        path = self.folder / "calls"
        return [tuple(json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


class RawHttp(ThreadingHTTPServer):
    """A raw server over Streamable HTTP, with sessions and a bearer token."""

    def __init__(self, raw, token=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.raw, self.token, self.session, self.lost_status = raw, token, "s1", 404
        self.lost_error = None
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self, *error):
        self.shutdown()
        self.server_close()

    __exit__ = stop


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        token = self.headers["authorization"]
        if self.server.token and token != f"Bearer {self.server.token}":
            self.reply(401, {"id": None, "error": {"code": -32000, "message": f"{token} is no good"}})
        elif self.headers["mcp-session-id"] not in (None, self.server.session):
            error = self.server.lost_error
            self.reply(self.server.lost_status, error and {"id": request.get("id"), "error": error})
        elif "id" not in request:
            self.reply(202)
        elif reply := raw_server.answer(self.server.raw.folder, request, print):
            self.reply(reply.get("status", 200), None if "status" in reply else {"id": request["id"], **reply})

    def do_GET(self):
        self.reply(405)

    do_DELETE = do_GET

    def reply(self, status, message=None):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode() if message else b""
        self.send_response(status)
        self.send_header("mcp-session-id", self.server.session)
        self.send_header("content-type", "application/json" if message else "text/plain")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


async def eventually(condition):
    return await asyncio.to_thread(until, condition)


def is_alive(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def write_config(folder, **servers):
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return folder / "mcp.json"


def proxy_client(folder, *arguments, env=None, **options):
    """The official client, on `callgate mcp` in a process whose id is in FOLDER/proxy.pid."""
    start = "import os, sys; open('proxy.pid', 'w').write(str(os.getpid()))"
    start += "; from callgate.cli import main; sys.exit(main())"
    words = ["-c", start, "mcp", "--wait", "60", *arguments]
    env = {name: os.environ[name] for name in os.environ.keys() & {"PYTHONPATH"}} | (env or {})
    return Client(StdioServerParameters(command=sys.executable, args=words, cwd=folder, env=env), **options)


def installed(path):
    cache = Path(os.environ.get("CALLGATE_TEST_CACHE") or Path.home() / ".cache/callgate-test")
    if not (cache / "mcp" / path).exists():
        missing(f"The MCP server {path.split('/')[0]} (scripts/mcp_servers.sh)")
    return str(cache / "mcp" / path)
