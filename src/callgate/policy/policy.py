"""A policy, checked against a catalogue: which rules and limits a tool has, and their verdict on a call."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

from callgate.errors import ConfigError
from callgate.jsontext import digest
from callgate.policy.asks import Ask
from callgate.policy.entries import DEFAULT_EXPIRY, Limit, Named, Quota, Rule, Settings
from callgate.policy.expression import Expression, RuleInput, Undecided
from callgate.policy.faults import ERRORS, Fault, KnownTools, find_faults
from callgate.policy.file import PolicySource, read_policy
from callgate.policy.verdict import Observation, Verdict, asking
from callgate.spelling import plain_values
from callgate.tools import Tool
from callgate.tools.function import to_json_value
from callgate.user import APPROVER, User

log = logging.getLogger("callgate")
OnTools = TypeVar("OnTools", Rule, Limit)
DEFAULT_LIMIT = Limit(("*",), Decimal(60), "user", 60.0, name="default limit")


class Mismatch(ConfigError):
    """A policy doesn't fit its tools. It carries both, so that `callgate check` can still review them."""

    policy: "Policy"
    known: KnownTools

    @staticmethod
    def behind(error: BaseException | None) -> "Mismatch | None":
        """Return the mismatch that led to an error, through any wrapping that only added a file or a line."""
        while isinstance(error, ConfigError) and not isinstance(error, Mismatch):
            error = error.__context__
        return error if isinstance(error, Mismatch) else None


class _Index(Generic[OnTools]):
    """Finds a tool's entries without trying every one on it."""

    def __init__(self, entries: Sequence[OnTools]) -> None:
        self._entries: Sequence[OnTools] = entries
        self._positions: dict[str, list[int]] = {}
        for position, entry in enumerate(entries):
            for pattern in entry.tools:
                self._positions.setdefault(pattern, []).append(position)
        self._globs = [pattern for pattern in self._positions if is_glob(pattern)]
        self._found: dict[str, Sequence[OnTools]] = {}

    def covering(self, tool: str) -> Sequence[OnTools]:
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
        self.quotas = _numbered([entry for entry in entries if isinstance(entry, Quota)], "quota")
        given = [entry for entry in entries if isinstance(entry, Settings)]
        if len(given) > 1:
            raise ConfigError("The policy has its top-level settings twice. Keep them in one place.")
        self.settings = given[0] if given else Settings()
        self._blanket = [rule for rule in self.rules if _is_blanket(rule)]
        self.has_grounded_rules = any(rule.is_grounded for rule in self.rules)
        self._rules, self._limits = _Index(self.rules), _Index(self.limits)
        self._watch: _Watch | None = None

    def hold_to(self, current: Callable[[], KnownTools]) -> None:
        """Refuse a policy that doesn't fit the tools there are now, and go on checking it against later ones."""
        known = current()
        for fault in find_faults(self, known):
            if fault.code in ERRORS:
                error = Mismatch(f"{_describe(fault)} {ERRORS[fault.code]}")
                error.policy, error.known = self, known
                raise error
        self._watch = _Watch(current, known)

    def coverage(self, tools: Mapping[str, Tool]) -> dict[Rule | Limit, list[Tool]]:
        """Return the tools that each entry covers: the rules first, and then the limits."""
        entries: list[Rule | Limit] = [*self.rules, *self.limits]
        covered: dict[Rule | Limit, list[Tool]] = {entry: [] for entry in entries}
        for index in (self._rules, self._limits):
            for tool in tools.values():
                for entry in index.covering(tool.name):
                    covered[entry].append(tool)
        return covered

    def rules_for(self, tool: str) -> Sequence[Rule]:
        return self._rules.covering(tool)

    def may_ask(self, tool: str) -> bool:
        """Tell whether a rule or a limit can make a call of this tool wait."""
        return any(rule.asks for rule in self.rules_for(tool)) or any(
            each.over == "ask" for each in self.limits_for(tool)
        )

    def late_fault(self, tool: Tool) -> Fault | None:
        """Return why the policy doesn't fit a tool that turned up or changed after it was loaded."""
        return self._watch.fault_of(self, tool) if self._watch else None

    def rules_with_functions(self, tool: str) -> list[Rule]:
        """Return those of a tool's rules whose conditions are Python functions."""
        return [rule for rule in self.rules_for(tool) if rule.when and not rule.when.is_cel]

    def tool_named(self, name: str) -> Tool:
        """Return a tool of the gate's, or for one that it no longer has, one with that name and no schema."""
        return (self._watch and self._watch.current().tools.get(name)) or Tool(name, "", {}, print)

    def limits_for(self, tool: str) -> Sequence[Limit]:
        """Return a tool's own limits, and the default rate unless one of them is a rate."""
        own = self._limits.covering(tool)
        return own if any(limit.is_rate for limit in own) else [*own, DEFAULT_LIMIT]

    def evaluate(self, given: RuleInput) -> Verdict:
        """Return the rules' verdict on a call. What the ledger holds is not taken into account yet."""
        rules = self.rules_for(given.tool.name)
        verdict = self._verdict(given, [rule for rule in rules if not rule.observe])
        alone = (self._verdict(given, [rule]) for rule in rules if rule.observe)
        observed = tuple(Observation(each.rule, each.action, each.reason or "") for each in alone if each.matched)
        return verdict._replace(observed=observed) if observed else verdict

    def _verdict(self, given: RuleInput, rules: Iterable[Rule]) -> Verdict:
        if fault := self.late_fault(given.tool):
            reason = f"{fault.entry.name} could not be decided, since it doesn't fit this tool's schema."
            return Verdict("deny", fault.entry.name, reason)
        matched: list[Rule] = []
        for rule in rules:
            try:
                if rule.matches(given):
                    matched.append(rule)
            except Undecided as error:
                return _denial(rule, f"{rule.name} could not be decided: {error}", [*matched, rule])
        for rule in matched:
            if rule.then == "deny":
                return _denial(rule, rule.reason or f"{rule.name} forbids it.", matched)
        if asks := [self._ask_of(rule, given.tool.name) for rule in matched if rule.asks]:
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
        """Return what `measure` gives for all of a call's limits. Raises `Undecided`, but for one that observes."""
        amounts: dict[str, str] = {}
        for limit in self.limits_for(given.tool.name):
            with suppress(Undecided) if limit.observe else nullcontext():
                amounts |= {name: measure(limit, name, given) for name in limit.measures}
        return amounts

    def denial_for_user(self, tool: Tool, user: User) -> Verdict | None:
        """Return the denial that this user gets for the tool whatever the arguments, the facts and the time."""
        if blanket := [rule for rule in self.rules_for(tool.name) if _is_blanket(rule)]:
            if (verdict := self._verdict(RuleInput(tool, {}, user), blanket)).matched:
                return verdict
        return None

    def always_denies(self, tool: Tool, user: User) -> bool:
        return self.denial_for_user(tool, user) is not None

    def offered(self, tools: Mapping[str, Tool], user: User) -> Mapping[str, Tool]:
        """Return the tools that this user isn't always denied."""
        if not self._blanket:
            return tools
        return {name: tool for name, tool in tools.items() if not self.always_denies(tool, user)}

    def is_staff(self, person: User) -> bool:
        """Tell whether a person sees and answers the calls of every tenant."""
        return person.tenant is None and not set(self.settings.staff).isdisjoint(person.roles)

    def serves(self, person: User, tenant: str | None) -> bool:
        """Tell whether a person may have to do with a tenant's calls at all."""
        return person.tenant == (tenant or None) or self.is_staff(person)

    def is_operator(self, person: User) -> bool:
        """Tell whether a person has a role with which people answer for the calls of others."""
        entries: list[Rule | Limit | Settings] = [*self.rules, *self.limits, self.settings]
        roles = {APPROVER, *self.settings.staff, *(role for entry in entries for role in entry.approvers or ())}
        return not (roles - {"*"}).isdisjoint(person.roles)

    def ask_of_limit(self, limit: Limit, reason: str) -> Ask:
        """Return the ask for a call that is past a limit with `over = "ask"`."""
        identity, approvers = digest([limit.describe(), limit.reason])[:16], limit.approvers or self.settings.approvers
        return Ask(limit.name, reason, list(approvers), False, DEFAULT_EXPIRY, identity, limit.count)

    def own_ask(self, label: str, reason: str) -> Ask:
        """Return an ask that comes from callgate itself and from no rule."""
        return Ask(label, reason, list(self.settings.approvers), False, DEFAULT_EXPIRY)

    def _ask_of(self, rule: Rule, tool: str) -> Ask:
        if tool not in self._identities:
            rules = self.rules_for(tool)
            as_written = [self._as_written[each] for each in rules]
            self._identities[tool] = dict(zip(rules, _identities(as_written), strict=True))
        identity = self._identities[tool][rule]
        if rule.then == "confirm":
            reason = rule.reason or "This needs the user's confirmation."
            return Ask(rule.name, reason, [], False, rule.expires, identity, confirm=True)
        reason, approvers = rule.reason or f"{rule.name} asks for approval.", rule.approvers or self.settings.approvers
        return Ask(rule.name, reason, list(approvers), rule.self_approval, rule.expires, identity, rule.count)


class _Watch:
    """Checks the policy again when tools turn up or change, as when an MCP server was down at the start.

    It is too late to refuse the policy by then. A rule that doesn't fit such a tool denies its calls instead.
    """

    def __init__(self, current: Callable[[], KnownTools], at_load: KnownTools) -> None:
        self.current, self._at_load = current, at_load.tools
        self._latest: tuple[Mapping[str, Tool], dict[str, Fault]] = at_load.tools, {}

    def fault_of(self, policy: Policy, tool: Tool) -> Fault | None:
        """Return the error in a condition or a sum that covers this tool, if the tool is not as it was at load."""
        first = self._at_load.get(tool.name)
        if first and (first is tool or first.schema.source == tool.schema.source):
            return None
        known, (checked, faults) = self.current(), self._latest
        if known.tools is not checked:
            faults, covered = {}, policy.coverage(known.tools)
            for fault in find_faults(policy, known):
                if fault.code in ("unknown-argument", "wrong-type", "unknown-value"):
                    log.error("The tools have changed, and the policy no longer fits them. %s", _describe(fault))
                    faults |= {each.name: fault for each in covered[fault.entry] if not fault.entry.observe}
            self._latest = known.tools, faults
        return faults.get(tool.name)


def _describe(fault: Fault) -> str:
    return f"{fault.entry.source or fault.entry.name}: {fault.message}"


def is_glob(pattern: str) -> bool:
    return not set(pattern).isdisjoint("*?[")


def measure(limit: Limit, name: str, given: RuleInput) -> str:
    """Return one of a limit's `measures` of a call: its amount, or a digest of its group. Raises `Undecided`."""
    if (expression := limit.measures[name]) is limit.sum:
        return str(_amount(expression, given))
    try:
        # In its plain spelling, or `Bob@` would have a count of its own beside `bob@`.
        return digest(plain_values(to_json_value(expression.evaluate(given))))
    except ValueError:
        raise Undecided(f"{expression.text} must give a JSON value") from None


def _amount(expression: Expression, given: RuleInput) -> Decimal:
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


def _denial(rule: Rule, reason: str, matched: Iterable[Rule]) -> Verdict:
    may_change = rule.when is not None and (not rule.when.is_cel or "facts" in rule.when.variables)
    return Verdict("deny", rule.name, reason, matched=tuple(matched), may_change=may_change)


def _identities(rules: Sequence[Rule]) -> Iterator[str]:
    """Yield a digest of what each rule says, whatever its place. Rules that say the same are numbered."""
    seen: Counter[str] = Counter()
    for rule in rules:
        said = digest([rule.then, rule.name, rule.reason, rule.when and rule.when.outline()])
        seen[said] += 1
        yield f"{said[:16]}.{seen[said]}"


def _is_blanket(rule: Rule) -> bool:
    """Tell whether a rule denies without a look at the arguments, the facts or the time."""
    is_by_user = rule.when is None or rule.when.variables.isdisjoint({"args", "facts", "now"})
    return rule.then == "deny" and not rule.observe and is_by_user


def _numbered(entries: list[Named], kind: str) -> list[Named]:
    return [replace(entry, name=entry.name or f"{kind} {number}") for number, entry in enumerate(entries, 1)]
