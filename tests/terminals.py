"""Running the `callgate` command: in this process, as a process of its own, and on a terminal."""

import json
import os
import select
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

COMMAND = [sys.executable, "-m", "callgate"]
PATIENCE = 90
APP = '''
import time
from pathlib import Path

from callgate import Agent, Budget, Context, Gate, ToolError, allow, ask, tool

def effect(line):
    with Path("effects").open("a", encoding="utf-8") as file:
        file.write(f"{line}\\n")

@tool(effect="read", trusted=True)
def whoami(ctx: Context) -> dict:
    """Say who is acting."""
    print("a stray print")
    return ctx.user.as_dict()

@tool(effect="read")
def hostile(crash: bool) -> str:
    """Fail with text that a terminal would obey."""
    raise (ValueError if crash else ToolError)("\\x1b]0;title\\x07 \\x9b2J [link=x]")

@tool
def refund(order: int, note: str = "", password: str = "") -> dict:
    """Pay an order back."""
    effect(order)
    return {"refunded": order}

@tool
def wire(hang: bool = False) -> str:
    """Send money over a line that drops."""
    effect("wire")
    time.sleep(600 if hang else 0)
    raise ConnectionError

policy = [ask("refund", approvers=["finance"], reason="Money leaves."), allow("wire")]
agent = Agent("chat:scripted", Gate([whoami, hostile, refund, wire], policy), budget=Budget(steps=3))
'''


@dataclass
class Said:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def all(self):
        return self.out + self.err


def effects():
    path = Path("effects")
    return path.read_text(encoding="utf-8").split() if path.exists() else []


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)


class Terminal:
    """The command on a real pseudo-terminal."""

    def __init__(self, *arguments):
        self.fd, theirs = os.openpty()
        environment = {**os.environ, "TERM": "xterm", "PYTHONUTF8": "1"}
        environment.pop("NO_COLOR", None)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen([*COMMAND, *arguments], env=environment, **streams)
        os.close(theirs)
        self.screen = b""

    def expect(self, text):
        def shown():
            if select.select([self.fd], [], [], 0)[0]:
                self.screen += os.read(self.fd, 65536)
            return text.encode() in self.screen

        wait_for(shown)

    def type(self, text):
        os.write(self.fd, text.encode())

    def __enter__(self):
        return self

    def __exit__(self, *raised):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)
