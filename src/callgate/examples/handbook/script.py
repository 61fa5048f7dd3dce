"""A scripted stand-in for a model. It decides from the history alone, so any process can resume its runs."""

import json
from typing import Any

from callgate.testing import Asked, ScriptedModel, call

LEAVE = "연차는 며칠인가요?"
ROLLBACK = "How do I roll back a deployment?"
SALARIES = "What are the salary bands?"

_COLLECTIONS = {ROLLBACK: "engineering", SALARIES: "hr"}


def reply(asked: Asked) -> Any:
    if not asked.results:
        return call("search_documents", query=asked.message, collection=_COLLECTIONS.get(asked.message, "general"))
    if not asked.results[-1].startswith("{"):
        return "I couldn't search those documents for you."
    hits = json.loads(asked.results[-1])["hits"]
    if not hits:
        return "The documents don't say."
    return f"{hits[0]['text'].splitlines()[0]} ({hits[0]['file']}, {hits[0]['heading']})"


def model() -> ScriptedModel:
    return ScriptedModel(reply, repeat=True)
