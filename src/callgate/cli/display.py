"""How calls, times and counts read on a terminal."""

import json
from datetime import UTC, datetime
from typing import Any

from callgate.cli import terminal
from callgate.cli.terminal import Part, sign, visible
from callgate.gate import Call, Run
from callgate.gate.binding import Change
from callgate.gate.grounding import GROUNDED, Origin
from callgate.origin_words import ORIGIN_WORDS
from callgate.progress_words import amount_of
from callgate.tools.progress import Progress

_GOOD, _OPEN, _BAD, _IDLE = ("✓", "green"), ("●", "yellow"), ("✗", "red"), ("○", "dim")
_LOOKS = {
    "done": _GOOD,
    **dict.fromkeys(("waiting", "approved", "running", "deferred", "unknown", "paused"), _OPEN),
    **dict.fromkeys(("proposed", "repeat", "replaced", "skipped", "expired", "stopped"), _IDLE),
}
_GLANCE = 100
_CHANGES = {
    "schema": "the tool's parameters have changed",
    "deps": "a value that the application binds has changed",
    "asks": "it needs other approvals than it did",
}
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
        given = ", ".join(f"{visible(name)}={as_json(value)}" for name, value in arguments.items())
    else:
        given = "" if arguments is None else as_json(arguments)
    took = f" {span(seconds)}" if seconds is not None else ""
    return [mark(state), (shorten(tool), "bold"), (f"({shorten(given)}) ", "dim"), word(state), (took, "dim")]


def tell(tool: str, arguments: Any, state: str, seconds: float | None, reason: str | None) -> None:
    """Note what has become of a call."""
    because = f"\n  {visible(reason)}" if reason and state not in ("done", "deferred") else ""
    terminal.note(*call_line(tool, arguments, state, seconds), (because, "dim"))


def evidence(call: Call) -> list[Part]:
    """Return a line for each ungrounded argument, for the facts, each change and each rule that only observed."""
    doubts = [(name, origin) for name, origin in call.origins.items() if origin not in GROUNDED]
    lines: list[Part] = [(f"\n{shorten(name)} {ORIGIN_WORDS[origin]}", style_of(origin)) for name, origin in doubts]
    if call.facts:
        facts = ", ".join(f"{name}={as_json(value)}" for name, value in call.facts.items())
        lines.append((f"\nfacts: {shorten(facts, 3 * _GLANCE)}", "dim"))
    lines += [(f"\nnew: {describe_change(change)}", "yellow") for change in call.changes]
    return lines + [(f"\n{visible(line)}", "dim") for line in observations(call)]


def describe_progress(progress: Progress | None, most: int = _GLANCE) -> str:
    if progress is None:
        return ""
    return joined(shorten(" ".join((progress.message or "").split()), most), amount_of(progress)) or "at work"


def who(acting: Call | Run) -> str:
    return visible(f"{acting.tenant}/{acting.user}" if acting.tenant else acting.user)


def describe_change(change: Change) -> str:
    if change.name in _CHANGES:
        return _CHANGES[change.name]
    if change.before == change.after:
        return f"{visible(change.name)} has another secret value"
    return f"{visible(change.name)} was {as_json(change.before)}, and is now {as_json(change.after)}"


def style_of(origin: str) -> str:
    return "bold red" if origin == Origin.UNTRUSTED else "yellow"


def observations(call: Call) -> list[str]:
    return [f'"{rule}" would have {_WOULD_HAVE[action]}, but only observes.' for rule, action in call.observed.items()]


def as_json(value: Any) -> str:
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


def until(time: datetime) -> str:
    return span(left) if (left := _from_now(time)) > 0 else "0 s"


def _from_now(time: datetime) -> float:
    return (time - datetime.now(UTC)).total_seconds()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def joined(*facts: str | None) -> str:
    return f" {sign('·')} ".join(filter(None, facts))
