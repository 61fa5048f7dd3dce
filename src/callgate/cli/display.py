"""How calls, times and counts read on a terminal."""

import json
from datetime import UTC, datetime
from typing import Any

from callgate.cli import terminal
from callgate.cli.terminal import Part, sign, visible
from callgate.gate import Call
from callgate.gate.grounding import GROUNDED, Origin
from callgate.origin_words import ORIGIN_WORDS

_GOOD, _OPEN, _BAD, _IDLE = ("✓", "green"), ("●", "yellow"), ("✗", "red"), ("○", "dim")
_LOOKS = {
    **dict.fromkeys(("done", "approved"), _GOOD),
    **dict.fromkeys(("waiting", "running", "unknown"), _OPEN),
    **dict.fromkeys(("proposed", "repeat", "skipped", "expired", "stopped"), _IDLE),
}
_GLANCE = 100
_WOULD_HAVE = {"ask": "asked for approval", "deny": "denied it"}


def mark(state: str) -> Part:
    """The symbol for a call's state or a run's status."""
    glyph, style = _LOOKS.get(state, _BAD)
    return f"{sign(glyph)} ", style


def word(state: str) -> Part:
    return state, _LOOKS.get(state, _BAD)[1]


def call_line(tool: str, arguments: Any, state: str, seconds: float | None = None) -> list[Part]:
    """A call at a glance. `arguments` are the masked ones."""
    if isinstance(arguments, dict):
        given = ", ".join(f"{visible(name)}={_value(value)}" for name, value in arguments.items())
    else:
        given = "" if arguments is None else _value(arguments)
    took = f" {span(seconds)}" if seconds is not None else ""
    return [mark(state), (shorten(tool), "bold"), (f"({shorten(given)}) ", "dim"), word(state), (took, "dim")]


def tell(tool: str, arguments: Any, state: str, seconds: float | None, reason: str | None) -> None:
    """Note what has become of a call."""
    because = f"\n  {visible(reason)}" if reason and state != "done" else ""
    terminal.note(*call_line(tool, arguments, state, seconds), (because, "dim"))


def card(call: Call) -> None:
    """All that a person needs to answer for a call, with nothing cut short or hidden."""
    terminal.say(mark(call.state), (visible(call.tool), "bold"), " ", word(call.state), (f"  {call.id}", "dim"))
    arguments = call.masked_arguments if isinstance(call.masked_arguments, dict) else {}
    for name, value in arguments.items():
        terminal.say((f"    {visible(name)}", "cyan"), (" = ", "dim"), _value(value), _doubt(call.origins.get(name)))
    for name, value in call.facts.items():
        terminal.say(("  fact  ", "dim"), visible(name), (" = ", "dim"), _value(value))
    for label, line in _details(call):
        terminal.say((f"  {label:<6}", "dim"), visible(line))


def evidence(call: Call) -> list[Part]:
    """Return a line for each ungrounded argument, for the facts, and for each rule that only observed the call."""
    doubts = [(name, origin) for name, origin in call.origins.items() if origin not in GROUNDED]
    lines: list[Part] = [(f"\n{shorten(name)} {ORIGIN_WORDS[origin]}", _style(origin)) for name, origin in doubts]
    if call.facts:
        facts = ", ".join(f"{name}={_value(value)}" for name, value in call.facts.items())
        lines.append((f"\nfacts: {shorten(facts, 3 * _GLANCE)}", "dim"))
    return lines + [(f"\n{visible(line)}", "dim") for line in _observations(call)]


def _doubt(origin: str | None) -> Part:
    return "" if origin is None or origin in GROUNDED else (f"  ({ORIGIN_WORDS[origin]})", _style(origin))


def _style(origin: str) -> str:
    return "bold red" if origin == Origin.UNTRUSTED else "yellow"


def _observations(call: Call) -> list[str]:
    return [f'"{rule}" would have {_WOULD_HAVE[action]}, but only observes.' for rule, action in call.observed.items()]


def _details(call: Call) -> list[tuple[str, str]]:
    tenant = f" of {call.tenant}" if call.tenant else ""
    details = [("for", f"{call.user}{tenant}, {ago(call.created_at)}")]
    if call.state == "waiting":
        details += [("why", f"{ask.reason} ({ask.rule})") for ask in call.asks]
        roles = dict.fromkeys(" or ".join(ask.roles) for ask in call.asks if ask.roles)
        within = f", within {span(_from_now(call.expires_at))}" if call.expires_at else ""
        details.append(("needs", (", and ".join(roles) or "any other user") + within))
    elif call.reason:
        details.append(("why", call.reason))
    if call.untrusted:
        details.append(("note", f"The model had read untrusted text from {call.untrusted}."))
    return details + [("note", line) for line in _observations(call)]


def _value(value: Any) -> str:
    return visible(json.dumps(value, ensure_ascii=False))


def shorten(text: str, most: int = _GLANCE) -> str:
    return visible(text) if len(text) <= most else visible(text[:most]) + sign("…")


def span(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h" if seconds < 48 * 3600 else f"{seconds / 86400:.0f} d"


def ago(time: datetime) -> str:
    seconds = -_from_now(time)
    return "just now" if seconds < 10 else f"{span(seconds)} ago"


def _from_now(time: datetime) -> float:
    return (time - datetime.now(UTC)).total_seconds()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def joined(*facts: str | None) -> str:
    return f" {sign('·')} ".join(filter(None, facts))
