"""Reasoning about plain conditions: arguments compared with literals, joined by `&&`, `||` and `!`.

Such a condition splits each argument's values into a few ranges, so trying one value from each range tries
them all. Of any other condition nothing is claimed.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, product
from typing import Any

from callgate.policy import Rule
from callgate.policy.entries import ACTIONS
from callgate.policy.expression import RuleInput, Undecided
from callgate.policy.policy import matches
from callgate.tools import Tool, schema_walk
from callgate.tools.schema import compile_schema
from callgate.user import User

_LITERAL = r"""(?:"[^"\\]*"|'[^'\\]*'|-?\d+(?:\.\d+)?(?![\w.])|true\b|false\b|null\b)"""
_ORDERED = r"(?:[<>]=?\s*-?\d+(?:\.\d+)?(?![\w.]))"
_ARGUMENT = r"(?<![\w.])args\.(\w++)(?!\s*[.(\[])"
_EQUALITY = re.compile(
    rf"{_ARGUMENT}\s*(?:[=!]=\s*({_LITERAL})|in\s*\[((?:\s*{_LITERAL}\s*,?)*)\s*\])(?=\s*(?:$|[&|)?]))"
    rf"|(?:^|(?<=[&|(]))\s*({_LITERAL})\s*[=!]=\s*{_ARGUMENT}(?=\s*(?:$|[&|)?]))"
)
_PLAIN = re.compile(rf"{_ARGUMENT}\s*{_ORDERED}?|&&|\|\||!(?!=)|[()\s]|\b(?:true|false)\b")
_MOST_TRIED = 2000


def compared(text: str) -> Iterator[tuple[str, Any]]:
    """Each argument that is tested for being equal to a literal, with that literal."""
    for match in _EQUALITY.finditer(text):
        for literal in re.findall(_LITERAL, match[2] or match[3] or match[4] or ""):
            yield match[1] or match[5], literal[1:-1] if literal[0] in "'\"" else json.loads(literal.lstrip("0") or "0")


def values_of(tool: Tool, name: str) -> list[Any] | None:
    """All the values that an argument can have, where its schema lists them."""
    values: list[Any] = []
    for branch in schema_walk.branches(tool.schema.properties.get(name), tool.schema.source):
        if "enum" in branch or "const" in branch:
            values += branch.get("enum", [branch.get("const")])
        elif branch.get("type") == "null":
            values.append(None)
        elif not branch.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
            return None
    return values or None


def why_dead(rule: Rule, rules: Sequence[Rule], tool: Tool) -> str | None:
    """Why `rule` decides no call of this tool, where that is certain."""
    stronger = [other for other in rules if ACTIONS.index(other.then) > ACTIONS.index(rule.then)]
    for other in stronger:
        if other.when is None or (rule.when and other.when.is_cel and other.when.text == rule.when.text):
            return f"{other.name} ({other.then}) matches whenever it does"
    if not _is_plain(rule):
        return None
    stronger = list(filter(_is_plain, stronger))
    winners: dict[str, None] = {}
    samples = _samples([rule, *stronger], tool)
    for arguments in samples:
        facts = RuleInput(tool, arguments, User("anyone"))
        try:
            if matches(rule, facts):
                winner = next((other for other in stronger if matches(other, facts)), None)
                if winner is None:
                    return None
                winners[f"{winner.name} ({winner.then})"] = None
        except Undecided:
            return None
    if winners:
        return f"{' or '.join(winners)} matches whenever it does"
    return f"no valid arguments of {tool.name} meet its condition" if samples else None


def _is_plain(rule: Rule) -> bool:
    return rule.when is None or (rule.when.is_cel and not _PLAIN.sub("", _EQUALITY.sub("", rule.when.text)))


def _samples(rules: Sequence[Rule], tool: Tool) -> list[dict[str, Any]]:
    """Arguments that between them take every way through these rules' conditions; none where we can't tell."""
    conditions = [rule.when for rule in rules if rule.when]
    names = sorted({name for when in conditions for name in when.arguments()})
    choices = [_choices(tool, name, " && ".join(when.text for when in conditions)) for name in names]
    if math.prod(map(len, choices)) > _MOST_TRIED:
        return []
    return [dict(zip(names, values, strict=True)) for values in product(*choices)]


def _choices(tool: Tool, name: str, text: str) -> list[Any]:
    node, root = tool.schema.properties.get(name), tool.schema.source
    if listed := values_of(tool, name):
        return listed
    types = schema_walk.types(node, root)
    null = [None] if "null" in types else []
    types -= {"null"}
    if types == {"boolean"}:
        return [True, False, *null]
    if types == {"string"}:
        literals = [value for other, value in compared(text) if other == name and isinstance(value, str)]
        return [*literals, "".join(literals) + "?", *null]
    if types and types <= {"integer", "number"}:
        return [*_numbers(list(schema_walk.branches(node, root, certain=True)), types, text), *null]
    return []


def _numbers(branches: Sequence[schema_walk.Json], types: set[str], text: str) -> list[float]:
    keywords = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
    bounds = {k: branch[k] for branch in branches for k in keywords if type(branch.get(k)) in (int, float)}
    marks = {*bounds.values(), 0}
    for literal in re.findall(r"-?\d+(?:\.\d+)?", text):
        with suppress(OverflowError):
            marks |= {math.floor(float(literal)), float(literal)}
    points = sorted({mark + step for mark in marks for step in (-1, 0, 1)})
    points += [(low + high) / 2 for low, high in pairwise(points)]
    valid = compile_schema({"type": sorted(types), **bounds}).is_valid
    return [int(point) if point == int(point) else point for point in points if valid(point)]
