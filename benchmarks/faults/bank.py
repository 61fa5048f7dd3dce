"""The one write, as a function and as an MCP server that validates nothing. Each payment is a line in a file."""

import asyncio
import json
import os
import signal
import sys

MCP_SERVER = {"command": sys.executable, "args": [__file__]}
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
dies = False


def record(order: object) -> None:
    with open("payments", "a") as payments:
        print(order, file=payments)


async def pay(order: int) -> str:
    """Pay for an order."""
    record(order)
    if dies:
        os.kill(os.getpid(), signal.SIGKILL)
    await asyncio.sleep(1)  # As a real bank takes a moment.
    return "Paid."


def reply(request: dict) -> dict:
    match request["method"]:
        case "initialize":
            about = {"name": "bank", "version": "1"}
            return {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": about}}
        case "tools/list":
            return {"result": {"tools": [{"name": "pay", "description": pay.__doc__, "inputSchema": SCHEMA}]}}
        case "tools/call":
            record(request["params"]["arguments"]["order"])
            return {"result": {"content": [{"type": "text", "text": "Paid."}]}}
    return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply(request)}), flush=True)
