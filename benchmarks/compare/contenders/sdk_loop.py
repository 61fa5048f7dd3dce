"""The loop that most people write: the OpenAI SDK, with no checks and no record."""

import json

from openai import AsyncOpenAI

from benchmarks.compare.workloads import INSTRUCTIONS, definitions


async def build(workload, url, store):
    functions = {each.__name__: each for each in workload.functions()}
    tools = definitions(functions.values())
    client = AsyncOpenAI(base_url=url, api_key="none")

    async def run(message, run_id):
        messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": message}]
        while True:
            response = await client.chat.completions.create(model="scripted", messages=messages, tools=tools)
            reply = response.choices[0].message
            if not reply.tool_calls:
                return reply.content
            messages.append(reply.to_dict())
            for call in reply.tool_calls:
                result = await functions[call.function.name](**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    return run
