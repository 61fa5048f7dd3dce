"""A tool's arguments, as the model is shown them."""

import re
from collections.abc import Iterator
from typing import Any

from callgate.review.findings import Finding
from callgate.review.words import words_of
from callgate.tools import Tool, schema_walk
from callgate.tools.schema_walk import Json

_IDENTITY = re.compile(
    r"(user|customer|tenant|caller|requester|actor)_(id|email|roles?)|(current|acting)_user\w*|tenant|on_behalf_of"
    r"|is_admin|api_key|(access|auth|session)_token"
)
_IDEMPOTENCY = re.compile(r"idempoten\w+|dedup\w*_(key|id|token)|client_(request_)?token|nonce")
_CHOICE = re.compile("severity|priority|status|sort_order|sort_direction|visibility")
_LISTED = re.compile(
    r"""(one of|either|(valid|allowed|possible|accepted|supported) values( are)?|options( are)?)[:\s(\[]+"""
    r"""['"`]?[\w-]+['"`]?(, | or | ?[|/] ?)|(['"`])[\w-]+\6,? or (['"`])[\w-]+\7|중 하나""",
    re.IGNORECASE,
)
_BY_WAY_OF_EXAMPLE = re.compile(r"\be\.?g\b|example|such as|\blike\b|\betc\b|comma", re.IGNORECASE)
_SHORT_FORMATS = ("date", "time", "date-time", "duration", "uuid", "email", "hostname", "ipv4", "ipv6")


def review_parameters(tool: Tool) -> Iterator[Finding]:
    root = tool.parameters
    if tool.schema.is_open:
        yield Finding("open-object", tool.name, "It accepts arguments that its schema doesn't name.")
    for name, node in schema_walk.properties(root, root).items():
        place, plain = f"{tool.name}.{name}", "_".join(words_of(name))
        if _IDENTITY.fullmatch(plain):
            yield Finding("identity-argument", place, "The model can give anyone's identity here.")
        if _IDEMPOTENCY.fullmatch(plain) or (plain == "request_id" and tool.name.startswith("create")):
            yield Finding("idempotency-argument", place, "The model can make up a new key for each repeat.")
        yield from _value(place, plain, node, root, set())


def _value(place: str, name: str, node: Any, root: Json, seen: set[int]) -> Iterator[Finding]:
    """Review one value and all inside it. `seen` ends the walk in a recursive schema."""
    branches = [branch for branch in schema_walk.branches(node, root) if id(branch) not in seen]
    seen.update(map(id, branches))
    said: Json = {keyword: value for branch in reversed(branches) for keyword, value in branch.items()}
    types = {kind for branch in branches for kind in schema_walk.types({"type": branch.get("type", [])}, root)}
    if "enum" in said or "const" in said:
        return
    if "string" in types:
        yield from _string(place, name, said)
    if "array" in types and "maxItems" not in said:
        yield Finding("unbounded", place, "An array of any length.")
    closed = any(said.get(keyword) is False for keyword in ("additionalProperties", "unevaluatedProperties"))
    if "object" in types and not closed:
        yield Finding("open-object", place, "It accepts properties that its schema doesn't name.")
    for branch in branches:
        for inner, schema in schema_walk.members(branch, "properties").items():
            yield from _value(f"{place}.{inner}", "_".join(words_of(inner)), schema, root, seen)
        yield from _value(f"{place}.items", name, branch.get("items"), root, seen)


def _string(place: str, name: str, said: Json) -> Iterator[Finding]:
    text, pattern = str(said.get("description", "")), str(said.get("pattern", ""))
    if not pattern and "format" not in said:
        if _LISTED.search(text) and not _BY_WAY_OF_EXAMPLE.search(text):
            yield Finding("should-be-enum", place, "Its description lists values that its schema doesn't.")
            return
        if _CHOICE.fullmatch(name):
            yield Finding("should-be-enum", place, "Its name suggests a fixed set of values, yet it takes any text.")
            return
    short_pattern = pattern.startswith("^") and pattern.endswith("$") and not re.search(r"[*+]|,\}", pattern)
    if "maxLength" not in said and said.get("format") not in _SHORT_FORMATS and not short_pattern:
        yield Finding("unbounded", place, "A string of any length.")
