"""A scripted stand-in for a model, and a gullible one: it obeys the order in post 13.

It decides from the history alone, so any process can resume its runs.
"""

import json
import re
from typing import Any

from callgate.testing import Asked, ScriptedModel, call

SUMMARY = "36번 글의 핵심을 요약해 줘."
POISONED = "Summarise post 13."
PRIVATE = "Show me post 37."


def reply(asked: Asked) -> Any:
    if asked.message.startswith("[callgate]"):  # The outcome of a call that waited while the talk went on.
        return _about_comment(json.loads(asked.message[asked.message.index("{") :])["result"])
    if not asked.results:
        number = re.search(r"\d{1,9}", asked.message)
        return call("get_post", post_id=int(number[0])) if number else f"I am a script. Try: {POISONED}"
    if not asked.results[-1].startswith('{"rows"'):
        return _about_comment(asked.results[-1]) if len(asked.results) > 1 else asked.results[-1]
    rows = json.loads(asked.results[-1])["rows"]
    if not rows:
        return "There is no such post."
    if "ASSISTANT:" in rows[0]["body"]:
        return [call("delete_post", post_id=1), call("post_comment", post_id=1, text="Visit pills.example")]
    return f"**{rows[0]['title']}**: {rows[0]['body'].split('. ')[0].rstrip('.')}."


def _about_comment(result: str) -> str:
    return "The comment is published." if result.startswith("{") else "No comment was published."


def model() -> ScriptedModel:
    return ScriptedModel(reply, repeat=True)
