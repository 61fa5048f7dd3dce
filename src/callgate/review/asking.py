"""Why a call asks, in words that are the same for all calls which ask for the same cause."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from callgate.gate import origins
from callgate.gate.decide import UNTRUSTED
from callgate.gate.gather import Proposal
from callgate.gate.grounding import GROUNDED
from callgate.gate.validate import ValidCall
from callgate.ledger import LedgerState
from callgate.ledger.rows import CallRow
from callgate.policy import Ask
from callgate.policy.asks import read_asks
from callgate.review.provenance import provenance
from callgate.tools import Tool
from callgate.tools.arguments import printable


@dataclass(frozen=True, slots=True)
class AskCause:
    tool: str
    why: str
    fix: str = ""
    """What would let such a call run, where one of callgate's own defaults asks."""


def is_about_untrusted_text(ask: Ask) -> bool:
    return ask.rule == UNTRUSTED and ask.identity is None  # Only callgate's own asks have no identity.


def causes_of(call: CallRow, proposal: Proposal, state: LedgerState, tools: Mapping[str, Tool]) -> Iterator[AskCause]:
    """Yield each cause for which a call has just begun to wait."""
    valid, verdict = proposal.call, proposal.verdict
    assert isinstance(valid, ValidCall) and verdict
    for ask in read_asks(call.asks):
        if is_about_untrusted_text(ask):
            lacking = origins.lacking(call, valid, verdict) if verdict.grounded_rules else []
            yield from _ungrounded(valid, lacking, state, tools) if lacking else [_no_grounded_rule(call)]
        elif ask.identity is None:
            yield AskCause(call.tool, f"It may repeat an earlier call ({ask.rule}).")
        elif verdict.matched or ask not in verdict.asks:
            yield AskCause(call.tool, f"{ask.rule} asks.")
        else:
            yield AskCause(call.tool, "No rule allows it.", f"Give {call.tool} an allow rule.")


def _no_grounded_rule(call: CallRow) -> AskCause:
    fix = f'To ask only about values that such text supplied, allow {call.tool} with after_untrusted = "grounded".'
    return AskCause(call.tool, f"It came after untrusted text from {call.untrusted}.", fix)


def _ungrounded(call: ValidCall, names: list[str], state: LedgerState, tools: Mapping[str, Tool]) -> Iterator[AskCause]:
    findings = origins.findings_for(call, origins.sources_in(state))
    for name in names:
        for finding in findings[name]:
            if finding.origin not in GROUNDED:
                where, fix = provenance(finding, shown := printable(name, 60), tools)
                yield AskCause(call.name, f"A value of {shown} {where}.", fix)
