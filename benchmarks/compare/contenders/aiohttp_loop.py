"""The floor: a loop with no checks and no record."""

import json

import aiohttp

from benchmarks.compare.workloads import INSTRUCTIONS, definitions


async def build(workload, url, store):
    functions = {each.__name__: each for each in workload.functions()}
    tools = definitions(functions.values())
    session = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)

    async def run(message, run_id):
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": message}]
        while True:
            body = {"model": "scripted", "messages": messages, "tools": tools}
            async with session.post("/chat/completions", json=body) as response:
                reply = (await response.json())["choices"][0]["message"]
            if "tool_calls" not in reply:
                return reply["content"]
            messages.append(reply)
            for call in reply["tool_calls"]:
                result = await functions[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    run.close = session.close
    return run
