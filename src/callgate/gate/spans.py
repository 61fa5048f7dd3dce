"""A trace span for each call of a pipeline, from its validation until it ends or waits."""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from callgate import telemetry
from callgate.gate.catalogue import Snapshot
from callgate.gate.states import State
from callgate.gate.views import call_view
from callgate.ledger.rows import CallRow
from callgate.logtext import safe_line


class CallSpans:
    def __init__(self, catalogue: Snapshot) -> None:
        self._tools = catalogue.tools
        self._began = time.time_ns()
        self._spans: dict[str, telemetry.Span] = {}

    def follow(self, call: CallRow) -> None:
        """Start a call's span if it has none, and end it once the call has ended or waits."""
        if call.id not in self._spans:
            name = call.tool if call.tool in self._tools else None
            self._spans[call.id] = telemetry.tool_span(name, call.id, self._began)
        if call.state not in (State.PROPOSED, State.APPROVED, State.RUNNING):
            self._end(call)

    def end_all(self, calls: Mapping[str, CallRow]) -> None:
        for call_id in list(self._spans):
            self._end(calls[call_id])

    def within(self, call_id: str) -> AbstractContextManager[object]:
        """Make the call's span the parent of whatever its tool traces."""
        span = self._spans.get(call_id)
        return telemetry.within(span, end=False) if span else nullcontext()

    def _end(self, call: CallRow) -> None:
        if span := self._spans.get(call.id):
            reason = call.reason and safe_line(call.reason)  # It may be a tool's own words.
            telemetry.end_tool_span(span, call_view(replace(call, masked=call.logged or call.masked, reason=reason)))
            self._spans[call.id] = None
