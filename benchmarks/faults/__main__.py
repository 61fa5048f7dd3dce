"""How often a payment happens under faults, in callgate and in four frameworks in their durable set-ups."""

import argparse
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.measures import publish, table
from benchmarks.processes import answer, started

CONTENDERS = {
    "callgate": ("callgate, SQLite", "callgate_agent", ""),
    "agents": ("OpenAI Agents SDK, SQLite session", "openai_agents", ""),
    "pydantic": ("Pydantic AI, DBOS on SQLite", "pydantic_agent", ""),
    "pydantic-id": ("The same, with one workflow id for both resumes", "pydantic_agent", "opt-in"),
    "langgraph": ('LangGraph, SQLite checkpoints, `durability="sync"`', "langgraph_agent", ""),
    "strands": ("Strands, file snapshots", "strands_agent", ""),
}


def act(name: str, url: str, folder: str, *actions: str, dies: bool = False) -> None:
    """Each action in a process of its own, all let go at the same moment."""
    _, module, setting = CONTENDERS[name]
    peer = name != "callgate"
    with ExitStack() as stack:
        workers = [
            stack.enter_context(
                started("benchmarks.faults.worker", module, action, url, folder, peer=peer, OPT_IN=setting)
            )
            for action in actions
        ]
        for worker in workers:
            answer(worker)
        for worker in workers:
            print("go", file=worker.stdin)
        if (codes := {worker.wait(120) for worker in workers}) != {-signal.SIGKILL if dies else 0}:
            sys.exit(f"{name} ended {actions[0]!r} with {codes}.")


def count(name: str, url: str, case: str) -> int:
    with tempfile.TemporaryDirectory(prefix="callgate-bench-") as folder:
        payments = Path(folder, "payments")
        payments.touch()
        if case == "kill":
            act(name, url, folder, "die", dies=True)
            act(name, url, folder, "recover")
        elif case == "race":
            act(name, url, folder, "pause")
            if payments.read_text():
                sys.exit(f"{name} paid before the approval.")
            act(name, url, folder, "resume", "resume")
        else:
            act(name, url, folder, case)
        lines = payments.read_text().splitlines()
        if case == "mcp" and "7" not in lines:
            sys.exit(f"{name} did not reach the MCP server with a good argument.")
        return lines.count("seven") if case == "mcp" else len(lines)


parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
parser.add_argument("--save", action="store_true", help="rewrite the table of docs/performance.md")
options = parser.parse_args()

CASES = {
    "kill": "Payments after a kill between effect and checkpoint",
    "race": "Payments after two workers resume one approval",
    "twice": "Payments after the same write twice in one reply",
    "mcp": "Bad arguments that reach an MCP server",
}
with started("benchmarks.faults.server") as server:
    address = answer(server)
    rows = [[CONTENDERS[name][0], *(count(name, address, case) for case in CASES)] for name in options.only]
print(text := table(["", *CASES.values()], rows))
if options.save:
    publish("faults", text)
