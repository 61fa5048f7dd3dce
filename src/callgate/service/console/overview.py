"""The overview: what is failing, outcomes over time and for each tool, latency, tokens, observing rules and alerts."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from typing import Any, NamedTuple

from starlette.responses import Response

from callgate.errors import ConfigError
from callgate.gate.conversation_secrets import conversation_scrubber
from callgate.gate.run_endings import Ending
from callgate.gate.states import State
from callgate.ledger import Transaction, audit, notices, queries, reports, tokens
from callgate.ledger.deferred_queries import DeferredFilter
from callgate.ledger.reports import Move
from callgate.ledger.rows import CallRow
from callgate.service.console import event_wording
from callgate.service.console.search import NO_TENANT, tenant_of
from callgate.service.console.site import Route, Visit
from callgate.service.console.wording import OUTCOMES

_GROUP_OF = {state: group for group, states in OUTCOMES.items() for state in states}
_MAX_TOOLS = 40
_MAX_OBSERVED = 40
_MAX_TOKEN_ROWS = 20
_MAX_REQUESTS = 100_000
"""How many requests to models the page sums."""
_MAX_ALERTS = 10
_MAX_TROUBLES = 10
"""Of each kind."""
_FAILING = ("failed", "unknown")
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
    last_failure: Move | None = None

    def add(self, move: Move) -> None:
        self.outcomes[_GROUP_OF.get(move.state, "not run")] += 1
        if move.seconds is not None:
            self.seconds.append(move.seconds)
        if _GROUP_OF.get(move.state) in _FAILING and (not self.last_failure or move.time >= self.last_failure.time):
            self.last_failure = move

    @property
    def failures(self) -> int:
        return sum(self.outcomes[group] for group in _FAILING)

    @property
    def ran(self) -> int:
        return self.failures + self.outcomes["done"]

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


class FailingTool(NamedTuple):
    name: str
    tally: Tally
    cause: str | None
    """Why its latest failure happened."""


async def show(visit: Visit) -> Response:
    name, tenant, zone = visit.query("period") or "24h", tenant_of(visit), visit.zone
    if name not in _PERIODS:
        raise ConfigError(f"period must be one of {', '.join(_PERIODS)}.")
    found = await visit.service.ledger.read(lambda tx: _gather(tx, tenant, _PERIODS[name], zone))
    return await visit.render(
        "overview.html",
        **found,
        period=name,
        periods=_PERIODS,
        typed_tenant=visit.query("tenant") if visit.viewer.sees_all_tenants else None,
        no_tenant=NO_TENANT,
        groups=OUTCOMES,
        place=_place,
        ending=event_wording.ending,
    )


def _gather(tx: Transaction, tenant: str | None, period: Period, zone: tzinfo) -> dict[str, Any]:
    width, offset = period.seconds_a_bar, datetime.fromtimestamp(tx.now, zone).utcoffset()
    ahead = offset.total_seconds() if offset else 0  # A bar starts on the reader's full hour.
    since = ((tx.now + ahead) // width + 1 - period.bars) * width - ahead
    moves, complete_from = reports.moves_since(tx, tenant, since)
    total, bars = Tally(), [Tally() for _ in range(period.bars)]
    tools: dict[str, Tally] = defaultdict(Tally)
    for move in moves:
        bar = bars[min(int((move.time - since) // width), period.bars - 1)]
        for tally in (total, bar, tools[move.tool]):
            tally.add(move)
    ranked = sorted(tools.items(), key=lambda item: (-item[1].failures / (item[1].ran or 1), -item[1].calls, item[0]))
    observed = reports.observed_since(tx, tenant, complete_from)
    return {
        **_troubles(tx, tenant, since, ranked),
        **_tokens(tx, tenant, since),
        "deferred": DeferredFilter(tenant).backlog(tx),
        "now": tx.now,
        "since": since,
        "total": total,
        "bars": [(since + index * width, bar) for index, bar in enumerate(bars)],
        "axis": _round_up(max(bar.calls for bar in bars)),
        "cut_at": complete_from if complete_from > since else None,
        "tools": ranked[:_MAX_TOOLS],
        "other_tools": len(ranked[_MAX_TOOLS:]),
        "other_failing": sum(bool(tally.failures) for _, tally in ranked[_MAX_TOOLS:]),
        "observed": observed[:_MAX_OBSERVED],
        "other_observed": len(observed[_MAX_OBSERVED:]),
        "counted_from": complete_from,
        "alerts": audit.Filter(tenant=tenant, kind="alert").page(tx, _MAX_ALERTS, newest=True),
    }


def _troubles(tx: Transaction, tenant: str | None, since: float, tools: list[tuple[str, Tally]]) -> dict[str, Any]:
    """Gather what is failing, or is stopped."""
    failing = [(name, tally, tally.last_failure) for name, tally in tools if tally.last_failure]
    breakers, breaker_count = reports.open_breakers(tx, tenant, _MAX_TROUBLES)
    open_calls = reports.open_calls(tx, tenant)
    return {
        "failed_runs": [
            each for each in reports.failed_runs_since(tx, tenant, since) if each.cause != Ending.CANCELLED
        ],
        "failing_tools": [
            FailingTool(name, tally, _cause_of(tx, last)) for name, tally, last in failing[:_MAX_TROUBLES]
        ],
        "other_failing_tools": len(failing[_MAX_TROUBLES:]),
        "breakers": breakers,
        "breaker_count": breaker_count,
        "waiting": sum(each.calls for each in open_calls if each.state == State.WAITING),
        "unknown": [each for each in open_calls if each.state == State.UNKNOWN],
        "pauses": queries.pauses(tx, tenant),
        "receivers": notices.failing_receivers(tx),
    }


def _tokens(tx: Transaction, tenant: str | None, since: float) -> dict[str, Any]:
    start = tokens.start_of_latest(tx, since, _MAX_REQUESTS)
    used = tokens.by_tenant_and_model(tx, tenant=tenant, since=start)
    return {
        "tokens": used[:_MAX_TOKEN_ROWS],
        "other_tokens": len(used[_MAX_TOKEN_ROWS:]),
        "all_tokens": tokens.total_of(used),
        "tokens_cut_at": start if start > since else None,
    }


def _cause_of(tx: Transaction, failure: Move) -> str | None:
    """Return why a call failed. Its event leaves out the tool's own words, which its row has."""
    call = tx.row(CallRow, "WHERE id = ?", failure.call_id)
    if call is None or call.reason is None:
        return None
    return conversation_scrubber(tx, call.tenant, call.conversation)(call.reason)


def _round_up(calls: int) -> int:
    """The top of an axis whose half is a whole number too."""
    unit: int = 10 ** (len(str(calls)) - 1)
    return next(unit * factor for factor in (2, 4, 6, 8, 10) if unit * factor >= calls)


def _place(seconds: float) -> float:
    """Where a latency lies on its axis, in percent."""
    within = min(max(seconds, _FASTEST), _SLOWEST)
    return round(100 * math.log(within / _FASTEST) / math.log(_SLOWEST / _FASTEST), 2)


ROUTES = (Route("GET", "/overview", "audit", show),)
