"""A scripted stand-in for a model. It decides from the history alone, so any process can resume its runs."""

import json
from typing import Any

from callgate.testing import Asked, ScriptedModel, call

CHEAP_CASE = "Find me an iPhone case for 20,000 won or less."
LOOKS_LIKE_SQL = "'; DROP TABLE products; --"
KOREAN = "아이폰 케이스"


def reply(asked: Asked) -> Any:
    if asked.results and asked.results[-1].startswith("{"):
        return _report(json.loads(asked.results[-1]))
    if asked.message == CHEAP_CASE:
        # Its first try is a mistake that models do make: the price as the customer wrote it.
        return call("search_products", query="iPhone case", max_price=20_000 if asked.results else "20,000")
    if asked.results:
        return f"I couldn't search for that. {asked.results[-1]}"
    return call("search_products", query=asked.message)


def _report(found: dict[str, Any]) -> str:
    if not found["products"]:
        return "No product matches that text."
    cheapest = found["products"][0]
    return f"I found {found['total']}. The cheapest is {cheapest['price']:,} won."


def model() -> ScriptedModel:
    return ScriptedModel(reply, repeat=True)
