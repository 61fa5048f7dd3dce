"""Tell when a policy needs facts that a recorded call doesn't have, so that a replay doesn't judge it wrongly."""

import re
from collections.abc import Iterator
from typing import Any

from callgate.policy import Limit, Policy, Rule
from callgate.policy.expression import MISSING_KEY, Expression, RuleInput, Undecided
from callgate.tools.secrets import MASK


def lacking_facts(policy: Policy, given: RuleInput) -> str | None:
    """Say which rule or limit needs which facts, if any does."""
    entries: list[Rule | Limit] = [*policy.rules_for(given.tool.name), *policy.limits_for(given.tool.name)]
    for entry in entries:
        for expression in entry.expressions if given.tool.facts and not entry.observe else ():
            if "facts" in expression.variables and (what := _lacking(expression, given)):
                return f"{entry.name} needs {what} of {given.tool.name}, not recorded"
    return None


def _lacking(expression: Expression, given: RuleInput) -> str | None:
    if given.facts is None:
        return "the facts"
    for name in _masked(given.facts):
        if any(name in part for part in expression.outline()):
            return f"the secret fact {name}"
    try:
        expression.evaluate(given)
    except Undecided as error:
        if not expression.is_cel:
            return "a fact" if "KeyError" in str(error) else None
        key = MISSING_KEY.fullmatch(str(error))
        if key and not re.search(rf"\b(args|user)\.{key[1]}\b", expression.text):
            return f"the fact {key[1]}"
    return None


def _masked(facts: Any) -> Iterator[str]:
    for name, value in facts.items() if isinstance(facts, dict) else ():
        yield from [name] if value == MASK else _masked(value)
    for item in facts if isinstance(facts, list) else ():
        yield from _masked(item)
