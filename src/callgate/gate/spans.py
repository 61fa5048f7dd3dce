"""A span for each call of a batch, from its validation until it ends or waits."""

import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

from callgate import telemetry
from callgate.gate.catalogue import Snapshot
from callgate.gate.states import ERRORS
from callgate.gate.views import call_view
from callgate.ledger.rows import CallRow


class CallSpans:
    def __init__(self, catalogue: Snapshot) -> None:
        self._tools = catalogue.tools
        self._began = time.time_ns()
        self._spans: dict[str, telemetry.Span] = {}

    def follow(self, calls: Iterable[CallRow], *, last: bool = False) -> None:
        for call in calls:
            if call.id not in self._spans:
                name = call.tool if call.tool in self._tools else None
                self._spans[call.id] = telemetry.tool_span(name, call.id, self._began)
            if (span := self._spans[call.id]) and (last or call.state not in ("proposed", "approved", "running")):
                telemetry.end_tool_span(span, call_view(call), call.state in ERRORS)
                self._spans[call.id] = None

    def within(self, call_id: str) -> AbstractContextManager[object]:
        """Make the call's span the parent of whatever its tool traces."""
        span = self._spans.get(call_id)
        return telemetry.within(span, end=False) if span else nullcontext()
