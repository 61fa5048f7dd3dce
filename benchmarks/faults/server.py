"""A scripted Chat Completions server. It calls the request's tool as the user's message says, then answers."""

from aiohttp import web

from benchmarks.compare.server import completion, serve, text_of, tool_call

ORDERS = {"once": [7], "twice": [7, 7], "good and bad": [7, "seven"]}


async def complete(request: web.Request) -> web.Response:
    body = await request.json()
    if any(message["role"] == "tool" for message in body["messages"]):
        return web.json_response(completion({"content": "Done."}, "answer"))
    said = next(text_of(message) for message in body["messages"] if message["role"] == "user")
    name = body["tools"][0]["function"]["name"]
    calls = [tool_call(f"call_{number}", name, {"order": order}) for number, order in enumerate(ORDERS[said])]
    return web.json_response(completion({"tool_calls": calls}, "calls"))


if __name__ == "__main__":
    serve(web.post("/chat/completions", complete))
