"""The overview: outcomes over time, outcomes and latency for each tool, observing rules, open breakers and alerts."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from starlette.responses import Response

from callgate.errors import ConfigError
from callgate.ledger import Transaction, audit, queries, reports
from callgate.ledger.reports import Move
from callgate.service.console.site import Route, Visit
from callgate.service.console.wording import OUTCOMES

_GROUP_OF = {state: group for group, states in OUTCOMES.items() for state in states}
_MAX_TOOLS = 40
_MAX_OBSERVED = 40
_MAX_ALERTS = 10
_FASTEST, _SLOWEST = 1e-4, 1e2
"""The ends of the latency axis, in seconds. It is logarithmic."""


class Period(NamedTuple):
    label: str
    bars: int
    seconds_a_bar: int


_PERIODS = {"1h": Period("Hour", 30, 120), "24h": Period("24 hours", 24, 3600), "7d": Period("7 days", 28, 6 * 3600)}


class Segment(NamedTuple):
    """A piece of a stacked bar, in percent of the axis."""

    group: str
    calls: int
    start: float
    size: float


@dataclass(slots=True)
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    seconds: list[float] = field(default_factory=list)

    def add(self, move: Move) -> None:
        self.outcomes[_GROUP_OF[move.state]] += 1
        if move.seconds is not None:
            self.seconds.append(move.seconds)

    @property
    def calls(self) -> int:
        return self.outcomes.total()

    def segments(self, axis: int) -> list[Segment]:
        segments, start = [], 0.0
        for group in OUTCOMES:
            if calls := self.outcomes[group]:
                segments.append(Segment(group, calls, round(start, 2), round(100 * calls / axis, 2)))
                start += 100 * calls / axis
        return segments

    def percentile(self, percent: int) -> float | None:
        """By nearest rank, so it is always a time that was measured."""
        self.seconds.sort()
        return self.seconds[math.ceil(len(self.seconds) * percent / 100) - 1] if self.seconds else None


async def show(visit: Visit) -> Response:
    name, tenant = visit.query("period") or "24h", visit.viewer.tenant
    if name not in _PERIODS:
        raise ConfigError(f"period must be one of {', '.join(_PERIODS)}.")
    found = await visit.service.ledger.read(lambda tx: _gather(tx, tenant, _PERIODS[name]))
    return await visit.render("overview.html", **found, period=name, periods=_PERIODS, groups=OUTCOMES, place=_place)


def _gather(tx: Transaction, tenant: str, period: Period) -> dict[str, Any]:
    width = period.seconds_a_bar
    since = (tx.now // width + 1 - period.bars) * width
    moves, complete_from = reports.moves_since(tx, tenant, since)
    total, bars = Tally(), [Tally() for _ in range(period.bars)]
    tools: dict[str, Tally] = defaultdict(Tally)
    for move in moves:
        bar = bars[min(int((move.time - since) // width), period.bars - 1)]
        for tally in (total, bar, tools[move.tool]):
            tally.add(move)
    busiest = sorted(tools.items(), key=lambda item: (-item[1].calls, item[0]))
    observed = reports.observed_since(tx, tenant, complete_from)
    return {
        "now": tx.now,
        "total": total,
        "bars": [(since + index * width, bar) for index, bar in enumerate(bars)],
        "axis": _round_up(max(bar.calls for bar in bars)),
        "cut_at": complete_from if complete_from > since else None,
        "tools": busiest[:_MAX_TOOLS],
        "other_tools": len(busiest[_MAX_TOOLS:]),
        "observed": observed[:_MAX_OBSERVED],
        "other_observed": len(observed[_MAX_OBSERVED:]),
        "counted_from": complete_from,
        "pending": Counter(call.state for call in reports.pending(tx, tenant)),
        "breakers": queries.open_breakers(tx, tenant),
        "alerts": audit.Filter(tenant=tenant, kind="alert").page(tx, _MAX_ALERTS, newest=True),
    }


def _round_up(calls: int) -> int:
    """The top of an axis whose half is a whole number too."""
    unit: int = 10 ** (len(str(calls)) - 1)
    return next(unit * factor for factor in (2, 4, 6, 8, 10) if unit * factor >= calls)


def _place(seconds: float) -> float:
    """Where a latency lies on its axis, in percent."""
    within = min(max(seconds, _FASTEST), _SLOWEST)
    return round(100 * math.log(within / _FASTEST) / math.log(_SLOWEST / _FASTEST), 2)


ROUTES = (Route("GET", "/overview", "audit", show),)
