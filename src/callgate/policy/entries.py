"""The entries of a policy. The file's keys are these functions' arguments, so both are checked here."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from decimal import Decimal
from typing import Any, Literal, TypeVar

from callgate.errors import ConfigError, did_you_mean
from callgate.jsontext import storable
from callgate.policy.expression import Expression
from callgate.user import User

Action = Literal["allow", "ask", "deny"]
Scope = Literal["run", "conversation", "user", "tenant", "all"]
Names = str | Sequence[str]
Duration = str | float | timedelta
Condition = str | Callable[[dict[str, Any], User], bool]
Word = TypeVar("Word", bound=str)

DEFAULT_EXPIRY = 24 * 3600.0
ACTIONS: tuple[Action, ...] = ("allow", "ask", "deny")
_SCOPES: tuple[Scope, ...] = ("run", "conversation", "user", "tenant", "all")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) *(ms|[smhdw]) *")


@dataclass(slots=True, eq=False)
class Rule:
    then: Action
    tools: tuple[str, ...]
    when: Expression | None = None
    reason: str | None = None
    approvers: tuple[str, ...] | None = None
    expires: float = DEFAULT_EXPIRY
    self_approval: bool = False
    after_untrusted: bool = False
    name: str = ""
    """What the audit log calls it. Without one, its place: "rule 2"."""
    source: str = ""


@dataclass(slots=True, eq=False)
class Limit:
    tools: tuple[str, ...]
    max: Decimal
    per: Scope
    window: float | None = None
    sum: Expression | None = None
    reason: str | None = None
    name: str = ""
    source: str = ""

    def describe(self) -> str:
        what = f"a total {self.sum.text} of {self.max}" if self.sum else f"{self.max} call{'s' * (self.max != 1)}"
        scope = "in all" if self.per == "all" else f"per {self.per}"
        return f"at most {what} {scope}" + (f" in {spell_duration(self.window)}" if self.window else "")


@dataclass(slots=True, eq=False)
class Settings:
    approvers: tuple[str, ...] = ()
    block_after_alert: float | None = None
    breaker_failures: int = 5
    breaker_cooldown: float = 30.0


def allow(
    tools: Names,
    when: Condition | None = None,
    *,
    after_untrusted: bool = False,
    reason: str | None = None,
    name: str = "",
    **unknown: Any,
) -> Rule:
    """Let calls run. With `after_untrusted`, also once the model has read untrusted text."""
    return _rule("allow", tools, when, reason, name, unknown, after_untrusted=_flag("after_untrusted", after_untrusted))


def ask(
    tools: Names,
    when: Condition | None = None,
    *,
    approvers: Names | None = None,
    expires: Duration = DEFAULT_EXPIRY,
    self_approval: bool = False,
    reason: str | None = None,
    name: str = "",
    **unknown: Any,
) -> Rule:
    """Hold calls until a person with one of the `approvers` roles says yes."""
    own = {
        "approvers": None if approvers is None else _names("approvers", approvers),
        "expires": duration("expires", expires),
        "self_approval": _flag("self_approval", self_approval),
    }
    return _rule("ask", tools, when, reason, name, unknown, **own)


def deny(
    tools: Names, when: Condition | None = None, *, reason: str | None = None, name: str = "", **unknown: Any
) -> Rule:
    """Refuse calls, whatever other rules say. The model is told `reason`."""
    return _rule("deny", tools, when, reason, name, unknown)


def limit(
    tools: Names,
    max: float | Decimal,
    per: Scope = "user",
    *,
    window: Duration | None = None,
    sum: str | None = None,
    reason: str | None = None,
    name: str = "",
    **unknown: Any,
) -> Limit:
    """Cap each tool's calls, or the total of the expression `sum`, in a sliding `window` or for good."""
    _refuse_keys(unknown, Limit)
    if isinstance(max, bool) or not isinstance(max, int | float | Decimal) or not 0 <= max < math.inf:
        raise ConfigError(f"max must be a number, 0 or more, not {max!r}.")
    if sum is None and max % 1:
        raise ConfigError(f"max counts calls, so it must be a whole number, not {max!r}.")
    return Limit(
        _names("tools", tools),
        Decimal(str(max)),
        one_of("per", per, _SCOPES),
        None if window is None else duration("window", window),
        None if sum is None else Expression("sum", _text("sum", sum)),
        None if reason is None else _text("reason", reason),
        _text("name", name),
    )


def settings(
    *,
    approvers: Names | None = None,
    block_after_alert: Duration | None = None,
    breaker_failures: int = 5,
    breaker_cooldown: Duration = 30,
    **unknown: Any,
) -> Settings:
    """The policy file's top-level keys."""
    _refuse_keys(unknown, Settings, also=("rule", "limit"))
    if type(breaker_failures) is not int or breaker_failures < 1:
        raise ConfigError(f"breaker_failures must be a whole number above 0, not {breaker_failures!r}.")
    return Settings(
        () if approvers is None else _names("approvers", approvers),
        None if block_after_alert is None else duration("block_after_alert", block_after_alert),
        breaker_failures,
        duration("breaker_cooldown", breaker_cooldown),
    )


def duration(key: str, value: Duration) -> float:
    """Seconds, from "90s", "1h30m", a number or a timedelta."""
    seconds = 0.0
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif type(value) in (int, float):
        seconds = float(value)
    elif isinstance(value, str) and not _DURATION.sub("", text := value.strip().lower()):
        seconds = math.fsum(float(number) * _UNITS[unit] for number, unit in _DURATION.findall(text))
    if not 0 < seconds < 1e10:
        raise ConfigError(f'{key} must be a time such as "30s", "5m", "24h" or "7d", not {value!r}.')
    return seconds


def spell_duration(seconds: float) -> str:
    unit = next((unit for unit in "dhm" if seconds % _UNITS[unit] == 0), "s")
    return f"{seconds / _UNITS[unit]:g}{unit}"


def one_of(key: str, value: Any, words: Sequence[Word]) -> Word:
    for word in words:
        if isinstance(value, str) and value.strip().lower() == word:
            return word
    raise ConfigError(f"{key} must be one of {', '.join(words)}, not {value!r}.{did_you_mean(str(value), words)}")


def _rule(then: Action, tools: Names, when: Any, reason: Any, name: str, unknown: dict[str, Any], **own: Any) -> Rule:
    for key in unknown.keys() & {"approvers", "expires", "self_approval", "after_untrusted"}:
        home = "allow" if key == "after_untrusted" else "ask"
        raise ConfigError(f'{key} belongs on a rule with then = "{home}", and this one says "{then}".')
    _refuse_keys(unknown, Rule)
    return Rule(
        then,
        _names("tools", tools),
        None if when is None else Expression("when", when),
        None if reason is None else _text("reason", reason),
        name=_text("name", name),
        **own,
    )


def keys_of(entry: type) -> list[str]:
    return [field.name for field in fields(entry) if field.name != "source"]


def _refuse_keys(unknown: Iterable[str], entry: type, also: Sequence[str] = ()) -> None:
    for key in unknown:
        known = [*keys_of(entry), *also]
        raise ConfigError(f"unknown key {key!r}.{did_you_mean(key, known) or ' Use ' + ', '.join(known) + '.'}")


def _names(key: str, value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple | set | frozenset) else [value]
    names: list[Any] = [getattr(item, "name", item) for item in listed]  # A Tool stands for its name.
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ConfigError(f"{key} must be a name or a list of at least one name, not {value!r}.")
    return tuple(name.strip() for name in names)


def _flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{key} must be true or false, without quotes, not {value!r}.")
    return value


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{key} must be a string, not {value!r}.")
    return storable(value)
