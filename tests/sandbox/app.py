"""An application that holds the sandbox tools, in a process of its own so that it can be any user."""

import asyncio
import ctypes
import inspect
import json
import os
import subprocess
import sys
import time
from pathlib import Path

PLAIN_USER = 54321
SECRET = "sk-made-up-for-the-sandbox-tests"


class App:
    """The test's end. A `ToolError` comes back as `{"error": text}`."""

    def __init__(self, uid):
        self.uid = uid
        self.root = None
        self.process = subprocess.Popen(
            [sys.executable, __file__, str(uid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"APP_SECRET": SECRET},
        )

    def send(self, tool, arguments, *, conversation="c1", tenant=None, cancel_when=None, **caps):
        request = [str(self.root), caps, tool, arguments, conversation, tenant, cancel_when]
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def call(self, tool, arguments, **options):
        self.send(tool, arguments, **options)
        return self.receive()

    def run(self, command, **options):
        return self.call("run_command", {"command": command}, **options)

    def read(self, path, **options):
        return self.call("read_file", {"path": path}, **options)

    def write(self, path, content, **options):
        return self.call("write_file", {"path": path, "content": content}, **options)

    def close(self):
        self.process.kill()
        self.process.communicate()


def processes_with(marker):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if marker.encode() in path.read_bytes():
                found.append(path.parent.name)
        except OSError:
            continue
    return found


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


async def answer(root, caps, name, arguments, conversation, tenant, cancel_when):
    from callgate.sandbox import sandbox_tools
    from callgate.tools import Context, ToolError
    from callgate.user import User

    key = json.dumps([root, caps])
    if key not in TOOLS:
        TOOLS[key] = {tool.name: tool for tool in sandbox_tools(root, **caps)}
    tool = TOOLS[key][name]
    ctx = Context(User("u1", tenant=tenant), conversation, "run", "call", "key")
    try:
        result = tool.handler(tool.validate(arguments, ctx).payload, ctx)
        if not inspect.isawaitable(result):
            return result
        task = asyncio.ensure_future(result)
        if cancel_when:
            await asyncio.to_thread(wait_until, Path(cancel_when).exists)
            task.cancel()
        return await task
    except ToolError as error:
        return {"error": str(error)}
    except asyncio.CancelledError:
        return "cancelled"


def become(uid):
    """The interpreter may be out of that user's reach, so everything is imported by one call first."""
    import encodings.utf_8_sig  # noqa: F401
    import tempfile

    with tempfile.TemporaryDirectory() as root:
        asyncio.run(answer(root, {}, "run_command", {"command": ":"}, "c", None, None))
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as in a process that this user started


TOOLS = {}

if __name__ == "__main__":
    if int(sys.argv[1]) != os.geteuid():
        become(int(sys.argv[1]))
    for line in sys.stdin:
        print(json.dumps(asyncio.run(answer(*json.loads(line)))), flush=True)
