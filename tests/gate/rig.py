"""What the gate's tests share."""

import json
import time


def reply(*calls, id="reply"):
    """A Chat Completions response, written by hand, with these tools' names and arguments."""
    sent = [
        {"id": f"{id}-{index}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    choice = {"message": {"role": "assistant", "content": None, "tool_calls": sent}, "finish_reason": "tool_calls"}
    return {"id": id, "object": "chat.completion", "choices": [choice]}


def states(made):
    return [call.state for call in made.calls]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
