"""Hold a policy's entries against the tools that they cover. A gate refuses the first error, and `check` lists all."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

from callgate.characters import describe_lookalike
from callgate.errors import did_you_mean
from callgate.policy import domains
from callgate.policy.dead_rules import DeadRules
from callgate.policy.domains import ANYTHING, NUMBERS, Domain
from callgate.policy.entries import Limit, Rule
from callgate.policy.expression import Expression
from callgate.policy.typecheck import Mistake, TypeCheck, spell
from callgate.tools import Tool

if TYPE_CHECKING:
    from callgate.policy.policy import Policy

ERRORS = {
    "unknown-tool": "Correct the name, or remove the entry.",
    "unknown-argument": "Correct the argument's name.",
    "no-facts": "Give the tool the option facts, or correct the entry's tools.",
    "wrong-type": "Use a value of the argument's own type, or convert it with int(), double() or string().",
    "unknown-value": "Use one of the argument's values, spelt exactly.",
    "dead-rule": "Change the condition or narrow the stronger rule; or remove this one.",
}
"""The fix for each fault that keeps a policy from loading."""
_TEXT = {"type": "string"}
_USER = {
    "type": "object",
    "properties": {"id": _TEXT, "roles": {"type": "array", "items": _TEXT}, "tenant": {"type": ["string", "null"]}},
}


class KnownTools(NamedTuple):
    """A gate's tools at one moment, and what is known of those that it lacks."""

    tools: Mapping[str, Tool]
    may_offer: Callable[[str], bool]
    """Tells whether a name or a glob could match a tool that is absent, such as an MCP server's excluded one."""
    awaits: Callable[[str], bool]
    """Tells whether such a tool may yet turn up, as when its server is down."""


class Fault(NamedTuple):
    entry: Rule | Limit
    code: str
    """One of `ERRORS`, or `overridden-rule`, which is only a warning."""
    message: str


def find_faults(policy: "Policy", known: KnownTools) -> Iterator[Fault]:
    """Yield each entry's faults. Only what is certain is a fault, since an error stops the application."""
    argument = cache(domains.of_argument)
    dead_rules = DeadRules(argument)
    for entry, tools in policy.coverage(known.tools).items():
        faults = list(_unknown_tools(entry, known))
        if tools and not faults:
            domain_of = partial(argument, tuple(tools))
            mistakes = [each for of in entry.expressions for each in _mistakes(entry, of, tools, known, domain_of)]
            faults = [*(Fault(entry, *each) for each in dict.fromkeys(mistakes)), *_absent(entry, tools, known)]
        yield from faults
        # One cause gives one fault, and an absent tool may give the rule work.
        if isinstance(entry, Rule) and tools and not faults and not any(map(known.may_offer, entry.tools)):
            yield from _dead_rule(entry, tools, policy, dead_rules)


def _unknown_tools(entry: Rule | Limit, known: KnownTools) -> Iterator[Fault]:
    for pattern in entry.tools:
        is_known = pattern in known.tools or any(fnmatchcase(name, pattern) for name in known.tools)
        if not is_known and pattern != "*" and not known.may_offer(pattern):
            hints = describe_lookalike(pattern) + did_you_mean(pattern, known.tools)
            yield Fault(entry, "unknown-tool", f"no tool matches {pattern!r:.200}.{hints}")


def _mistakes(
    entry: Rule | Limit,
    expression: Expression,
    tools: Sequence[Tool],
    known: KnownTools,
    argument: Callable[[str], Domain],
) -> list[Mistake]:
    if expression.tree is None:
        return []
    are_all_here = not any(map(known.may_offer, entry.tools))
    if are_all_here and (unknown := list(_unknown_arguments(expression.arguments(), tools))):
        return unknown
    is_waiting = any(map(known.awaits, entry.tools))
    check = TypeCheck((lambda _: ANYTHING) if is_waiting else argument)
    name = Domain(values=tuple(known.tools)) if are_all_here else Domain.of_types("string")
    variables = {"tool": name, "tool.name": name, "tool.effect": Domain(values=("read", "write"))}
    variables["now"] = Domain.of_types("timestamp")
    result = check.domain_of(
        expression.tree, variables | {"user": Domain(frozenset({"map"}), schemas=((_USER, _USER),))}
    )
    if isinstance(entry, Limit) and expression is entry.sum and result.types.isdisjoint({"dyn", *NUMBERS}):
        return [*check.mistakes, Mistake("wrong-type", f"sum needs a number, and {spell(expression.tree)} is none.")]
    return check.mistakes


def _absent(entry: Rule | Limit, tools: Sequence[Tool], known: KnownTools) -> Iterator[Fault]:
    """Yield a fault for facts, or for an `ungrounded` argument, that none of an entry's tools has."""
    if any(map(known.awaits, entry.tools)):
        return
    if any(expression.names_facts for expression in entry.expressions) and not any(tool.facts for tool in tools):
        owner = f"{tools[0].name} has none" if len(tools) == 1 else "none of its tools has any"
        yield Fault(entry, "no-facts", f"it names facts, and {owner}.")
    if isinstance(entry, Rule) and not any(map(known.may_offer, entry.tools)):
        yield from (Fault(entry, *mistake) for mistake in _unknown_arguments(entry.ungrounded, tools))


def _unknown_arguments(names: Iterable[str], tools: Sequence[Tool]) -> Iterator[Mistake]:
    unknown = [name for name in names if not any(name in tool.schema.properties for tool in tools)]
    if unknown and not any(tool.schema.is_open for tool in tools):
        known = {name for tool in tools for name in tool.schema.properties}
        owner = f"{tools[0].name} has no" if len(tools) == 1 else "none of its tools has an"
        for name in sorted(unknown):
            yield Mistake("unknown-argument", f"{owner} argument {name!r:.80}.{did_you_mean(name, known)}")


def _dead_rule(rule: Rule, tools: Sequence[Tool], policy: "Policy", dead_rules: DeadRules) -> Iterator[Fault]:
    found = []
    for tool in tools:
        if (dead := dead_rules.judge(rule, policy.rules_for(tool.name), tool)) is None:
            return
        found.append(dead)
    code = "overridden-rule" if any(dead.is_deliberate for dead in found) else "dead-rule"
    yield Fault(rule, code, f"it can never decide a call: {found[0].reason}.")
