"""A model's reply as calls in the ledger, and those calls as results for the model."""

from collections.abc import Mapping, Sequence

from callgate.gate.admit import propose
from callgate.gate.clerk import Clerk
from callgate.gate.outputs import output_of, repeat_of
from callgate.gate.screen import Screened
from callgate.gate.states import ERRORS
from callgate.gate.views import plus_usage
from callgate.jsontext import digest
from callgate.ledger.rows import CallRow, RunRow
from callgate.models.wire import Reply, WireResult


def record_reply(clerk: Clerk, run: RunRow, reply: Reply, screened: Mapping[str, Screened]) -> list[CallRow]:
    """Count the step and propose its calls. Those of a reply that isn't whole are skipped."""
    run.steps += 1
    run.usage = plus_usage(run.usage, reply.usage)
    calls: list[CallRow] = []
    taken: set[str] = set()
    for wire, (call_id, one) in zip(reply.calls, screened.items(), strict=True):
        call = propose(clerk, run, call_id, one)
        unique = wire.id and wire.id not in taken and not clerk.book.has_provider_id(wire.id)
        call.provider_id = wire.id if unique else f"call_{digest(call_id)[:24]}"
        taken.add(call.provider_id)
        calls.append(call)
        if reply.stop != "calls":
            reason = f"The reply was cut off or refused ({reply.finish or 'no stop reason'}), so none of its calls ran."
            clerk.move(call, "skipped", reason, rule="reply")
    return calls


def results_of(calls: Sequence[CallRow], provider_ids: Sequence[str] | None = None) -> list[WireResult]:
    by_id = {call.id: call for call in calls}
    results = []
    for call, provider_id in zip(calls, provider_ids or [c.provider_id or "" for c in calls], strict=True):
        # A repeat of a call in the same reply gets that call's answer as it is by now.
        first = by_id.get(call.repeats or "")
        text = repeat_of(first) if first else output_of(call)
        results.append(WireResult(provider_id, text, (first or call).state in ERRORS))
    return results
