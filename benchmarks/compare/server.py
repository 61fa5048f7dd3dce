"""A scripted Chat Completions server that answers at once. It prints its address.

The user's message is "WORKLOAD RUN_ID". A request that lacks the instructions, a tool or an earlier result is refused.
"""

import asyncio
import json
import socket
from collections import Counter

import jiter
from aiohttp import web

from benchmarks.compare.workloads import INSTRUCTIONS, PARAMETERS, WORKLOADS, final_text

seen = Counter()


def text_of(message: dict) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def completion(message: dict, name: str) -> dict:
    finish = "tool_calls" if "tool_calls" in message else "stop"
    return {
        "id": f"chatcmpl-{name}",
        "object": "chat.completion",
        "created": 1_700_000_000,
        "model": "scripted",
        "choices": [{"index": 0, "message": {"role": "assistant", "content": None} | message, "finish_reason": finish}],
        "usage": {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120},
    }


def tool_call(call_id: str, name: str, arguments: dict) -> dict:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def is_whole(definition: dict) -> bool:
    given = definition["parameters"]["properties"]
    return all(given[name].get("description") == due["description"] for name, due in PARAMETERS["properties"].items())


async def complete(request: web.Request) -> web.Response:
    body = jiter.from_json(await request.read())
    name, run_id = next(text_of(message) for message in body["messages"] if message["role"] == "user").split()
    workload = WORKLOADS[name]
    results = [text_of(message) for message in body["messages"] if message["role"] == "tool"]
    turn = len(results)
    if INSTRUCTIONS not in text_of(body["messages"][0]):
        raise web.HTTPBadRequest(text="Not the workload's instructions.")
    if len(body["tools"]) != workload.tools or not is_whole(body["tools"][-1]["function"]):
        raise web.HTTPBadRequest(text=f"Not the workload's tools. The last: {body['tools'][-1:]}")
    if any(workload.result(number) not in text for number, text in enumerate(results)):
        raise web.HTTPBadRequest(text=f"Not the workload's results. The last: {results[-1:]}")
    seen["requests"] += 1
    if workload.latency:
        await asyncio.sleep(workload.latency)
    message = {"content": final_text(run_id)}
    if turn < workload.turns:
        arguments = {"order_id": turn, "detail": "full", "note": "The parcel is late."}
        message = {"tool_calls": [tool_call(f"call_{run_id}_{turn}", f"order_tool_{turn % 3}", arguments)]}
    return web.json_response(completion(message, f"{run_id}-{turn}"))


async def count(request: web.Request) -> web.Response:
    """The requests since this was last asked."""
    return web.json_response(seen.pop("requests", 0))


def serve(*routes: web.RouteDef) -> None:
    app = web.Application(client_max_size=2**26)
    app.add_routes(routes)
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, backlog=1024, access_log=None, print=None)


if __name__ == "__main__":
    serve(web.post("/chat/completions", complete), web.get("/count", count))
