"""A policy's entries, held against the schemas of the tools that they cover."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from callgate.errors import did_you_mean
from callgate.policy import Limit, Policy, Rule
from callgate.policy.expression import Expression
from callgate.review.conditions import compared, values_of, why_dead
from callgate.review.findings import Finding
from callgate.tools import Tool, schema_walk

_CEL_TYPES = {"string": "STRING", "integer": "INT", "number": "DOUBLE", "boolean": "BOOL", "array": "LIST"}


def review_policy(policy: Policy, tools: Mapping[str, Tool], absent: Callable[[str], bool]) -> Iterator[Finding]:
    faults = list(policy.faults(tools, absent))
    for fault in faults:
        yield Finding(f"unknown-{fault.kind}", fault.entry.name, fault.message[0].upper() + fault.message[1:])
    entries: list[Rule | Limit] = [*policy.rules, *policy.limits]
    for entry in entries:
        covered = [tool for name, tool in tools.items() if entry in (*policy.rules_for(name), *policy.limits_for(name))]
        expression = entry.when if isinstance(entry, Rule) else entry.sum
        misspelt = any(fault.entry is entry for fault in faults)
        found = list(_expression(entry, expression, covered)) if expression and covered and not misspelt else []
        yield from found
        if isinstance(entry, Rule) and covered:
            yield from _after_untrusted(entry, covered)
            # One cause, one finding; and a tool that comes later may give the rule work.
            if not found and not misspelt and not any(map(absent, entry.tools)):
                reasons = [why_dead(entry, policy.rules_for(tool.name), tool) for tool in covered]
                if all(reasons):
                    yield Finding("dead-rule", entry.name, f"It can never decide a call: {reasons[0]}.")


def _expression(entry: Rule | Limit, expression: Expression, tools: Sequence[Tool]) -> Iterator[Finding]:
    if not expression.is_cel:
        return
    names = sorted(expression.arguments())
    owners = {name: [tool for tool in tools if name in tool.schema.properties] for name in names}
    types = {name: kind for name in names if (kind := _cel_type(name, owners[name]))}
    error = expression.type_error(types)
    if isinstance(entry, Limit) and types.get(expression.text.removeprefix("args.")) in ("STRING", "BOOL", "LIST"):
        error = "it is not a number."
    if error:
        yield Finding("wrong-type", entry.name, f"`{expression.text}`: {error}")
        return
    for name, value in compared(expression.text):
        allowed = [values_of(tool, name) for tool in owners.get(name, ())]
        known = [one for values in allowed for one in values or ()]
        if value is not None and allowed and None not in allowed and value not in known:
            hint = did_you_mean(str(value), map(str, known)) or f" It is one of {', '.join(map(repr, known[:12]))}."
            yield Finding("unknown-value", entry.name, f"args.{name} is never {value!r}.{hint}")
    for name in names:
        guarded = re.search(rf"has\(\s*args\.{re.escape(name)}\b|\bin\s+args\b(?!\.)|(?<![\w.])tool\b", expression.text)
        if not guarded and (lacking := [tool.name for tool in tools if not _always_has(tool, name)]):
            message = f"A call of {lacking[0]} can come without {name!r}. The expression then fails, which denies it."
            yield Finding("absent-argument", entry.name, message)


def _cel_type(name: str, tools: Sequence[Tool]) -> str | None:
    """The one type that the argument has in all these tools, if there is one."""
    kinds: set[str] = set()
    for tool in tools:
        node = tool.schema.properties[name]
        of_values = {"string" if isinstance(value, str) else "other" for value in values_of(tool, name) or ()}
        kinds |= schema_walk.types(node, tool.schema.source) - {"null"} or of_values or {"any"}
    return _CEL_TYPES.get(kinds.pop()) if len(kinds) == 1 else None


def _always_has(tool: Tool, name: str) -> bool:
    root = tool.schema.source
    required = any(name in branch.get("required", ()) for branch in schema_walk.branches(root, root, certain=True))
    filled = any(
        "default" in node for node in schema_walk.branches(tool.schema.properties.get(name), root, certain=True)
    )
    # A function's own defaults are filled in whether or not its schema shows them.
    from_function = type(tool) is not Tool and name in tool.schema.properties
    return required or filled or from_function or name in tool.bind


def _after_untrusted(rule: Rule, tools: Sequence[Tool]) -> Iterator[Finding]:
    exposed = [tool.name for tool in tools if tool.effect == "write" or tool.outbound]
    if rule.after_untrusted and exposed:
        names = ", ".join(exposed[:3]) + (f" and {len(exposed) - 3} more" if len(exposed) > 3 else "")
        yield Finding("after-untrusted", rule.name, f"Text that a tool returned can set off {names} with nobody asked.")
