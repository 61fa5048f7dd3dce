"""A policy, checked against a catalogue: which rules and limits a tool has, and their verdict on a call."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from typing import Generic, Literal, NamedTuple, TypeVar

from callgate.errors import ConfigError, did_you_mean
from callgate.policy.entries import DEFAULT_EXPIRY, Limit, Rule, Settings
from callgate.policy.expression import Expression, Facts, Undecided
from callgate.policy.file import PolicySource, read_policy
from callgate.policy.verdict import Ask, Verdict
from callgate.tools import Tool
from callgate.user import User

Named = TypeVar("Named", Rule, Limit)
_DEFAULT_LIMITS = (Limit(("*",), Decimal(60), "user", 60.0, name="default limit"),)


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
        """In the policy's order."""
        if tool not in self._found:
            patterns = [tool, *(glob for glob in self._globs if fnmatchcase(tool, glob))]
            positions = {position for pattern in patterns for position in self._positions.get(pattern, ())}
            self._found[tool] = [self._entries[position] for position in sorted(positions)]
        return self._found[tool]


class Policy:
    def __init__(self, source: PolicySource = None) -> None:
        entries = list(read_policy(source))
        self.rules = _numbered([entry for entry in entries if isinstance(entry, Rule)], "rule")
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

    def limits_for(self, tool: str) -> Sequence[Limit]:
        return self._limits.covering(tool) or _DEFAULT_LIMITS

    def decide(self, facts: Facts) -> Verdict:
        """The rules' verdict, before the conversation's past is taken into account."""
        matched: list[Rule] = []
        for rule in self.rules_for(facts.tool.name):
            try:
                if matches(rule, facts):
                    matched.append(rule)
            except Undecided as error:
                return Verdict("deny", rule.name, f"{rule.name} could not be decided: {error}", (), (*matched, rule))
        for rule in matched:
            if rule.then == "deny":
                return Verdict("deny", rule.name, rule.reason or f"{rule.name} forbids it.", (), tuple(matched))
        if asks := [self._ask_of(rule) for rule in matched if rule.then == "ask"]:
            return _asking(asks, matched)
        if matched:
            return Verdict("allow", matched[0].name, None, (), tuple(matched))
        if facts.tool.effect == "read":
            return Verdict("allow", "default")
        return _asking([self.plain_ask("default", "No rule allows this write, so it needs approval.")], ())

    def in_context(self, verdict: Verdict, tool: Tool, untrusted: str | None, unknown: str | None) -> Verdict:
        """Tighten a verdict after untrusted text from the tool `untrusted`, or beside the call `unknown`."""
        asks = list(verdict.asks)
        if untrusted and verdict.action == "allow" and (tool.effect == "write" or tool.outbound):
            if not any(rule.after_untrusted for rule in verdict.matched):
                reason = (
                    f"The model has read untrusted text from {untrusted}. To let such calls run, mark that tool "
                    f"trusted=True, or give {tool.name} an allow rule with after_untrusted = true."
                )
                asks.append(self.plain_ask("untrusted", reason))
        if unknown and verdict.action != "deny":
            reason = f"An earlier {tool.name} call here ({unknown}) has an unknown outcome, and may have happened."
            asks.append(self.plain_ask("unknown", reason))
        return _asking(asks, verdict.matched) if len(asks) > len(verdict.asks) else verdict

    def amounts(self, facts: Facts) -> dict[str, str]:
        """What the call adds to each of its `sum` limits, by expression. Raises `Undecided`."""
        return {
            limit.sum.text: str(amount(limit.sum, facts)) for limit in self.limits_for(facts.tool.name) if limit.sum
        }

    def always_denies(self, tool: Tool, user: User) -> bool:
        """Whether this user is refused the tool whatever the arguments."""
        for rule in self.rules_for(tool.name):
            if _is_blanket(rule):
                try:
                    if matches(rule, Facts(tool, {}, user)):
                        return True
                except Undecided:
                    return True
        return False

    def offered(self, tools: Mapping[str, Tool], user: User) -> Mapping[str, Tool]:
        """Those that this user isn't always denied."""
        if not self._blanket:
            return tools
        return {name: tool for name, tool in tools.items() if not self.always_denies(tool, user)}

    def plain_ask(self, rule: str, reason: str) -> Ask:
        return Ask(rule, reason, self.settings.approvers, False, DEFAULT_EXPIRY)

    def _ask_of(self, rule: Rule) -> Ask:
        reason = rule.reason or f"{rule.name} asks for approval."
        return Ask(rule.name, reason, rule.approvers or self.settings.approvers, rule.self_approval, rule.expires)


def amount(expression: Expression, facts: Facts) -> Decimal:
    value = expression.evaluate(facts)
    try:
        # A decimal too long for a float arrives as text.
        number = Decimal(str(value)) if type(value) in (int, float, str) else None
    except InvalidOperation:
        number = None
    if number is None or not number.is_finite() or not 0 <= float(number) < math.inf:
        # A negative amount would make room for a larger one.
        raise Undecided(f"{expression.text} must be a number, 0 or more")
    return number


def matches(rule: Rule, facts: Facts) -> bool:
    answer = True if rule.when is None else rule.when.evaluate(facts)
    if not isinstance(answer, bool):
        raise Undecided(f"it gave a {type(answer).__name__}, not true or false")
    return answer


def _asking(asks: Sequence[Ask], matched: Iterable[Rule]) -> Verdict:
    rules, reasons = ", ".join(ask.rule for ask in asks), " ".join(ask.reason for ask in asks)
    return Verdict("ask", rules, reasons, tuple(asks), tuple(matched))


def _is_blanket(rule: Rule) -> bool:
    """Whether it denies without a look at the arguments."""
    return rule.then == "deny" and (rule.when is None or (rule.when.is_cel and "args" not in rule.when.text))


def _numbered(entries: list[Named], kind: str) -> list[Named]:
    return [replace(entry, name=entry.name or f"{kind} {number}") for number, entry in enumerate(entries, 1)]


def _unknown_arguments(entry: Rule | Limit, expression: Expression, tools: Sequence[Tool]) -> Iterator[Fault]:
    known = {name for tool in tools for name in tool.schema.properties}
    if tools and not any(tool.schema.is_open for tool in tools):
        owner = f"{tools[0].name} has no" if len(tools) == 1 else "none of its tools has an"
        for name in sorted(expression.arguments() - known):
            yield Fault(entry, "argument", f"{owner} argument {name!r}.{did_you_mean(name, known)}")
