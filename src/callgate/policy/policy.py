"""A policy, checked against a catalogue: which rules and limits a tool has, and their verdict on a call."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from typing import Generic, Literal, NamedTuple, TypeVar

from callgate.errors import ConfigError, did_you_mean
from callgate.jsontext import digest
from callgate.policy.entries import DEFAULT_EXPIRY, Limit, Rule, Settings
from callgate.policy.expression import Expression, RuleInput, Undecided
from callgate.policy.file import PolicySource, read_policy
from callgate.policy.verdict import Ask, Verdict, asking
from callgate.tools import Tool
from callgate.user import User

Named = TypeVar("Named", Rule, Limit)
DEFAULT_LIMIT = Limit(("*",), Decimal(60), "user", 60.0, name="default limit")


class Fault(NamedTuple):
    """A name in an entry that matches nothing in the catalogue."""

    entry: Rule | Limit
    kind: Literal["tool", "argument"]
    message: str


class Mismatch(ConfigError):
    """A policy doesn't fit its tools. It carries both, so that `callgate check` can still review them."""

    policy: "Policy"
    tools: Mapping[str, Tool]
    absent: Callable[[str], bool]


class _Index(Generic[Named]):
    """Finds a tool's entries without trying every one on it."""

    def __init__(self, entries: Sequence[Named]) -> None:
        self._entries: Sequence[Named] = entries
        self._positions: dict[str, list[int]] = {}
        for position, entry in enumerate(entries):
            for pattern in entry.tools:
                self._positions.setdefault(pattern, []).append(position)
        self._globs = [pattern for pattern in self._positions if not set(pattern).isdisjoint("*?[")]
        self._found: dict[str, Sequence[Named]] = {}

    def covering(self, tool: str) -> Sequence[Named]:
        """Return a tool's entries, in the policy's order."""
        if tool not in self._found:
            patterns = [tool, *(glob for glob in self._globs if fnmatchcase(tool, glob))]
            positions = {position for pattern in patterns for position in self._positions.get(pattern, ())}
            self._found[tool] = [self._entries[position] for position in sorted(positions)]
        return self._found[tool]


class Policy:
    def __init__(self, source: PolicySource = None) -> None:
        entries = list(read_policy(source))
        written = [entry for entry in entries if isinstance(entry, Rule)]
        self.rules = _numbered(written, "rule")
        self._as_written = dict(zip(self.rules, written, strict=True))
        self._identities: dict[str, dict[Rule, str]] = {}
        self.limits = _numbered([entry for entry in entries if isinstance(entry, Limit)], "limit")
        given = [entry for entry in entries if isinstance(entry, Settings)]
        if len(given) > 1:
            raise ConfigError("The policy has its top-level settings twice. Keep them in one place.")
        self.settings = given[0] if given else Settings()
        self._blanket = [rule for rule in self.rules if _is_blanket(rule)]
        self._rules, self._limits = _Index(self.rules), _Index(self.limits)

    def check(self, tools: Mapping[str, Tool], absent: Callable[[str], bool] = lambda _: False) -> None:
        """Refuse a name or an argument that matches nothing. `absent` excuses names that may come later."""
        for fault in self.faults(tools, absent):
            error = Mismatch(f"{fault.entry.source or fault.entry.name}: {fault.message}")
            error.policy, error.tools, error.absent = self, tools, absent
            raise error

    def faults(self, tools: Mapping[str, Tool], absent: Callable[[str], bool]) -> Iterator[Fault]:
        entries: list[Rule | Limit] = [*self.rules, *self.limits]
        covered: dict[Rule | Limit, list[Tool]] = {}
        for index in (self._rules, self._limits):
            for tool in tools.values():
                for found in index.covering(tool.name):
                    covered.setdefault(found, []).append(tool)
        for entry in entries:
            for pattern in entry.tools:
                known = pattern in tools or any(fnmatchcase(name, pattern) for name in tools)
                if not known and pattern != "*" and not absent(pattern):
                    yield Fault(entry, "tool", f"no tool matches {pattern!r}.{did_you_mean(pattern, tools)}")
            expression = entry.when if isinstance(entry, Rule) else entry.sum
            if expression and not any(map(absent, entry.tools)):
                yield from _unknown_arguments(entry, expression, covered.get(entry, []))

    def rules_for(self, tool: str) -> Sequence[Rule]:
        return self._rules.covering(tool)

    def has_functions(self, tool: str) -> bool:
        """Tell whether any of a tool's conditions is a Python function."""
        return any(rule.when and not rule.when.is_cel for rule in self.rules_for(tool))

    def limits_for(self, tool: str) -> Sequence[Limit]:
        """Return a tool's own limits, and the default rate unless one of them is a rate."""
        own = self._limits.covering(tool)
        return own if any(limit.is_rate for limit in own) else [*own, DEFAULT_LIMIT]

    def evaluate(self, given: RuleInput) -> Verdict:
        """Return the rules' verdict on a call. What the ledger holds is not taken into account yet."""
        matched: list[Rule] = []
        for rule in self.rules_for(given.tool.name):
            try:
                if matches(rule, given):
                    matched.append(rule)
            except Undecided as error:
                return _denial(rule, f"{rule.name} could not be decided: {error}", [*matched, rule])
        for rule in matched:
            if rule.then == "deny":
                return _denial(rule, rule.reason or f"{rule.name} forbids it.", matched)
        if asks := [self._ask_of(rule, given.tool.name) for rule in matched if rule.then == "ask"]:
            return asking(asks, matched)
        if matched:
            return Verdict("allow", matched[0].name, None, (), tuple(matched))
        if given.tool.effect == "read":
            return Verdict("allow", "default")
        # This says no more than a rule that asks with no condition, name or reason, so an approval holds for either.
        (identity,) = _identities([Rule("ask", ())])
        by_default = self.own_ask("default", "No rule allows this write, so it needs approval.")
        return asking([replace(by_default, identity=identity)], ())

    def amounts(self, given: RuleInput) -> dict[str, str]:
        """Return what the call adds to each of its `sum` limits, by expression. Raises `Undecided`."""
        return {
            limit.sum.text: str(amount(limit.sum, given)) for limit in self.limits_for(given.tool.name) if limit.sum
        }

    def always_denies(self, tool: Tool, user: User) -> bool:
        """Tell whether this user is refused the tool whatever the arguments."""
        for rule in self.rules_for(tool.name):
            if _is_blanket(rule):
                try:
                    if matches(rule, RuleInput(tool, {}, user)):
                        return True
                except Undecided:
                    return True
        return False

    def offered(self, tools: Mapping[str, Tool], user: User) -> Mapping[str, Tool]:
        """Return the tools that this user isn't always denied."""
        if not self._blanket:
            return tools
        return {name: tool for name, tool in tools.items() if not self.always_denies(tool, user)}

    def own_ask(self, label: str, reason: str) -> Ask:
        """Return an ask that comes from callgate itself and from no rule."""
        return Ask(label, reason, list(self.settings.approvers), False, DEFAULT_EXPIRY)

    def _ask_of(self, rule: Rule, tool: str) -> Ask:
        reason, approvers = rule.reason or f"{rule.name} asks for approval.", rule.approvers or self.settings.approvers
        if tool not in self._identities:
            rules = self.rules_for(tool)
            as_written = [self._as_written[each] for each in rules]
            self._identities[tool] = dict(zip(rules, _identities(as_written), strict=True))
        identity = self._identities[tool][rule]
        return Ask(rule.name, reason, list(approvers), rule.self_approval, rule.expires, identity)


def amount(expression: Expression, given: RuleInput) -> Decimal:
    value = expression.evaluate(given)
    try:
        # A decimal too long for a float arrives as text.
        number = Decimal(str(value)) if type(value) in (int, float, str) else None
    except InvalidOperation:
        number = None
    if number is None or not number.is_finite() or not 0 <= float(number) < math.inf:
        # A negative amount would make room for a larger one.
        raise Undecided(f"{expression.text} must be a number, 0 or more")
    return number


def matches(rule: Rule, given: RuleInput) -> bool:
    answer = True if rule.when is None else rule.when.evaluate(given)
    if not isinstance(answer, bool):
        raise Undecided(f"it gave a {type(answer).__name__}, not true or false")
    return answer


def _denial(rule: Rule, reason: str, matched: Iterable[Rule]) -> Verdict:
    may_change = rule.when is not None and not rule.when.is_cel
    return Verdict("deny", rule.name, reason, matched=tuple(matched), may_change=may_change)


def _identities(rules: Sequence[Rule]) -> Iterator[str]:
    """Yield a digest of what each rule says, whatever its place. Rules that say the same are numbered."""
    seen: Counter[str] = Counter()
    for rule in rules:
        said = digest([rule.then, rule.name, rule.reason, rule.when and rule.when.outline()])
        seen[said] += 1
        yield f"{said[:16]}.{seen[said]}"


def _is_blanket(rule: Rule) -> bool:
    """Tell whether a rule denies without a look at the arguments."""
    return rule.then == "deny" and (rule.when is None or (rule.when.is_cel and "args" not in rule.when.text))


def _numbered(entries: list[Named], kind: str) -> list[Named]:
    return [replace(entry, name=entry.name or f"{kind} {number}") for number, entry in enumerate(entries, 1)]


def _unknown_arguments(entry: Rule | Limit, expression: Expression, tools: Sequence[Tool]) -> Iterator[Fault]:
    known = {name for tool in tools for name in tool.schema.properties}
    if tools and not any(tool.schema.is_open for tool in tools):
        owner = f"{tools[0].name} has no" if len(tools) == 1 else "none of its tools has an"
        for name in sorted(expression.arguments() - known):
            yield Fault(entry, "argument", f"{owner} argument {name!r}.{did_you_mean(name, known)}")
