"""Lengths of time as people write them, such as "90s" or "1h30m"."""

import re
from datetime import timedelta

from callgate.characters import describe_lookalike
from callgate.errors import ConfigError

Duration = str | float | timedelta
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"(?<!\d)(\d++(?:\.\d++)?) *+(ms|[smhdw]) *")
_BARE_NUMBER = re.compile(r"\d{1,12}(\.\d{1,6})?")


def duration(key: str, value: Duration) -> float:
    """Return seconds, from "90s", "1h30m", a timedelta or a number of seconds."""
    seconds = 0.0
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and not _DURATION.sub("", text := value.strip().lower()):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _DURATION.findall(text))
        if "M" in value:
            raise ConfigError(
                f"{key} has a capital M in {value!r:.80}, which could mean months or minutes. "
                f'For minutes write "{text:.80}". For months write the days, such as "30d" for one month.'
            )
    if 0 < seconds < 1e10:
        return float(seconds)
    if isinstance(value, str):
        refuse_bare_number(key, value)
    raise ConfigError(
        f'{key} must be a time such as "30s", "5m", "24h" or "7d", not {value!r:.80}.{describe_lookalike(str(value))}'
    )


def refuse_bare_number(key: str, text: str) -> None:
    if _BARE_NUMBER.fullmatch(number := text.strip()):
        raise ConfigError(
            f'{key} needs a unit after {number}. Write "{number}s" for seconds, "{number}m" for minutes, '
            f'"{number}h" for hours or "{number}d" for days.'
        )


def spell_duration(seconds: float) -> str:
    unit = next((unit for unit in "dhm" if seconds % _UNITS[unit] == 0), "s")
    return f"{seconds / _UNITS[unit]:g}{unit}"
