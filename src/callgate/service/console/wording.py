"""How values read on a page. No character that can deceive a reader reaches one as it is."""

import json
import re
from datetime import UTC, datetime
from typing import Any

from markupsafe import Markup

from callgate.invisible import ORDINARY_SPACES, replace_deceptive, visible
from callgate.origin_words import ORIGIN_WORDS
from callgate.progress_words import amount_of

_ODD_SPACES = re.compile(f"[{ORDINARY_SPACES}]+")
_TAGS = range(0xE0020, 0xE007F)
"""Invisible twins of ASCII, which a model can read."""

OUTCOMES = {
    "done": ("done",),
    "open": ("proposed", "waiting", "approved", "running", "deferred"),
    "refused": ("invalid", "denied", "rejected", "expired"),
    "not run": ("repeat", "skipped", "replaced"),
    "failed": ("failed", "no_effect"),
    "unknown": ("unknown",),
}
"""The groups of states that share a colour."""
_TONES = {state: group.replace(" ", "-") for group, states in OUTCOMES.items() for state in states}
_TONES |= {"closed": "done", "opened": "failed", "raised": "failed", "blocked": "failed", "late_success": "failed"}
_WOULD_HAVE = {"ask": "would have asked", "deny": "would have denied"}


def show(value: object) -> Markup:
    """Return text as HTML, in an isolate of its own, with each character that can deceive spelt out."""
    marked = replace_deceptive(str(Markup.escape("" if value is None else str(value))), _mark)
    return Markup(f"<bdi>{_ODD_SPACES.sub(_mark_space, marked)}</bdi>")


def spelt_out(value: object) -> object:
    """Spell out those characters where no markup can stand, as in an attribute. Each value on a page passes here."""
    return replace_deceptive(value, visible) if isinstance(value, str) and not isinstance(value, Markup) else value


def hides(value: Any) -> bool:
    """Tell whether a JSON value holds a character that `show` has to spell out."""
    if isinstance(value, dict):
        return any(map(hides, [*value, *value.values()]))
    if isinstance(value, list):
        return any(map(hides, value))
    return isinstance(value, str) and replace_deceptive(value, visible) != value


def _mark_space(spaces: re.Match[str]) -> str:
    """Underline spaces that a system would tell from ASCII's. They raise no alarm."""
    return f'<span class="space" title="U+{ord(spaces[0][0]):04X}, not a plain space">{spaces[0]}</span>'


def _mark(hidden: str) -> str:
    codes = " ".join(f"U+{ord(character):04X}" for character in hidden)
    spelt = "".join(chr(ord(character) - 0xE0000) for character in hidden if ord(character) in _TAGS)
    return str(Markup("<mark>{}</mark>").format(f"{codes} spells “{spelt}”" if spelt else codes))


def pretty(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)


def laid_out(text: str) -> str:
    """A result, indented where it is JSON."""
    try:
        return pretty(json.loads(text)) if text.startswith(("{", "[")) else text
    except (ValueError, RecursionError):
        return text


def moment(time: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(time, UTC).strftime(form)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if seconds < 0.00995 else 0}f} ms"
    return f"{seconds:.1f} s" if seconds < 60 else span(seconds)


def span(seconds: float) -> str:
    """As the script counts down."""
    minutes, rest = divmod(max(0, int(seconds)), 60)
    hours, days = minutes // 60, minutes // 1440
    if days > 1:
        return f"{days} d {hours % 24} h"
    if hours:
        return f"{hours} h {minutes % 60} min"
    return f"{minutes} min" if minutes else f"{rest} s"


def count(number: int, noun: str = "") -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}" if noun else f"{number:,}"


def tone(state: str) -> str:
    return _TONES.get(state, "not-run")


def would_have(action: str) -> str:
    """Word what an observing rule or limit did not do."""
    return _WOULD_HAVE.get(action, action)


def origin(name: str) -> str:
    return ORIGIN_WORDS.get(name, name)


FILTERS = {
    f.__name__: f
    for f in (show, hides, pretty, laid_out, moment, duration, span, count, tone, would_have, origin, amount_of)
}
