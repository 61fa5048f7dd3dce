"""The reader's time zone: which it is, and how times are written and read in it."""

from contextvars import ContextVar
from datetime import UTC, datetime, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from starlette.requests import Request

from callgate.errors import ConfigError

CHOSEN_COOKIE = "callgate_zone"
BROWSER_COOKIE = "callgate_browser_zone"
"""The page's script sets this one."""

of_page: ContextVar[tzinfo] = ContextVar("zone", default=UTC)
"""The zone of the page that is being rendered. A template's imported macros can't see the page's own values."""


@cache
def names() -> frozenset[str]:
    """Return the names of the zones that this machine knows. No other name is looked up, since it would be a path."""
    return frozenset(available_timezones() - {"localtime", "Factory"} | {"UTC"})


def named(name: str | None) -> tzinfo | None:
    if name not in names():
        return None
    return UTC if name == "UTC" else ZoneInfo(name)


def chosen(request: Request) -> tzinfo | None:
    return named(request.cookies.get(CHOSEN_COOKIE))


def of_reader(request: Request) -> tzinfo:
    return chosen(request) or named(request.cookies.get(BROWSER_COOKIE)) or UTC


def read_time(name: str, text: str, zone: tzinfo, *, is_end: bool = False) -> float:
    """Read a time that a person typed. An hour that the clocks repeat counts so that a period takes in both."""
    try:
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or zone, fold=int(is_end and _is_repeated(time, zone))).timestamp()
    except (ValueError, OverflowError):
        raise ConfigError(f"{name} must be a time such as 2026-01-31T09:00, which is read in {zone}.") from None


def _is_repeated(time: datetime, zone: tzinfo) -> bool:
    return time.replace(tzinfo=zone, fold=1).timestamp() > time.replace(tzinfo=zone, fold=0).timestamp()


def local(time: float | datetime, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    """Write a time in the reader's zone."""
    return _written(time, of_page.get(), form)


def instant(time: float | datetime) -> str:
    """Write a time for a link or a program, so that it means the same in every zone."""
    return _written(time, UTC, "%Y-%m-%dT%H:%M:%SZ")


def _written(time: float | datetime, zone: tzinfo, form: str) -> str:
    try:
        return (time.astimezone(zone) if isinstance(time, datetime) else datetime.fromtimestamp(time, zone)).strftime(
            form
        )
    except (TypeError, ValueError, OverflowError, OSError):  # The page about an edited row must still open.
        return "invalid time"


FILTERS = {"local": local, "instant": instant}
