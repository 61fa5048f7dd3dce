"""An MCP server of the older revision that checks nothing and misbehaves on request.

Run as `raw_server.py FOLDER`. It lists what FOLDER/plan.json says, and appends each call to FOLDER/calls.
A call does what its tool's name, or its argument `do`, says.
"""

import json
import os
import sys
import time
from pathlib import Path


def answer(folder, request, send):
    plan = json.loads((folder / "plan.json").read_text())
    method, params = request["method"], request.get("params", {})
    if method == "initialize":
        about = {"name": "raw", "version": "1"}
        version = plan.get("version", "2025-11-25")
        hello = {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": about}
        return {"result": hello | {key: plan[key] for key in plan.keys() & {"instructions"}}}
    if method == "tools/list":
        page = plan["pages"][params.get("cursor", "first")] if "pages" in plan else {"tools": plan["tools"]}
        return page if "error" in page else {"result": page}
    if method == "tools/call":
        with (folder / "calls").open("a") as file:
            file.write(json.dumps([params["name"], params.get("arguments")]) + "\n")
        return act(folder, plan, params["name"], params.get("arguments", {}), send)
    if plan.get("brittle"):
        os._exit(1)
    return {"error": {"code": -32601, "message": "Method not found"}}


def act(folder, plan, name, arguments, send):
    deed = arguments.get("do", name)
    if deed in plan.get("answers", {}):
        return plan["answers"][deed]
    text = json.dumps(arguments)
    if deed == "die":
        os._exit(1)
    elif deed == "hang":
        while not (folder / "release").exists() and folder.exists():
            time.sleep(0.02)
    elif deed == "flood":
        text = "x" * 20_000_000
    elif deed == "chatter":
        for _ in range(50):
            print("\x1b[2Jnot JSON", flush=True)
            print("\x1b[2J" + "noise " * 2000, file=sys.stderr, flush=True)
            send({"method": "notifications/message", "params": {"level": "info", "data": "noise"}})
    elif deed == "latin-1":
        sys.stdout.reconfigure(encoding="latin-1")
        text = "M\xfcller"
    elif deed == "notify":
        send({"method": "notifications/tools/list_changed"})
    elif deed == "about":
        text = json.dumps({"pid": os.getpid(), "env": dict(os.environ)})
    return {"result": {"content": [{"type": "text", "text": text}]}}


def main():
    def send(message):
        print(json.dumps({"jsonrpc": "2.0", **message}, ensure_ascii=sys.stdout.encoding != "latin-1"), flush=True)

    for line in sys.stdin:
        request = json.loads(line)
        if "id" in request:
            send({"id": request["id"], **answer(Path(sys.argv[1]), request, send)})
        elif request["method"] == "notifications/cancelled":
            Path(sys.argv[1], f"cancel {request['params']['requestId']}").touch()


if __name__ == "__main__":
    main()
