"""What `explain` tells the developer when one of callgate's own defaults stops a call.

It says how to switch a guard off, so none of it is ever shown to a model, a customer or an approver.
"""

from collections.abc import Iterator, Mapping

from callgate.gate.gather import Proposal
from callgate.gate.states import Cause, State
from callgate.gate.validate import ValidCall
from callgate.ledger import LedgerState
from callgate.ledger.rows import CallRow
from callgate.policy import Policy
from callgate.policy.asks import read_asks
from callgate.policy.policy import DEFAULT_LIMIT
from callgate.review.asking import causes_of, is_about_untrusted_text
from callgate.tools import Tool
from callgate.user import APPROVER


def advise(
    call: CallRow, proposal: Proposal, state: LedgerState, policy: Policy, tools: Mapping[str, Tool]
) -> Iterator[str]:
    """Yield the advice for a call that has just been decided."""
    if not isinstance(proposal.call, ValidCall) or proposal.verdict is None:
        return
    tool = proposal.call.tool
    if fault := policy.late_fault(tool):
        yield f"{fault.entry.name} doesn't fit {tool.name}, which has come or changed since the start: {fault.message}"
    if call.cause == Cause.LIMIT and call.rule == DEFAULT_LIMIT.name and DEFAULT_LIMIT in policy.limits_for(tool.name):
        yield (
            f"For another rate, give {tool.name} a limit on the count with a window, such as "
            'max = 600 and window = "1m". A limit with a sum, or with no window, leaves the default in force.'
        )
    if call.cause == Cause.PAUSED:
        yield "`callgate pauses` says who has paused it, and `callgate unpause` lifts the pause."
    if call.state != State.WAITING:
        return
    asks = read_asks(call.asks)
    if any(map(is_about_untrusted_text, asks)):
        yield from dict.fromkeys(cause.fix for cause in causes_of(call, proposal, state, tools) if cause.fix)
        if not proposal.verdict.grounded_rules:
            yield from _untrusted(tool, tools.get(call.untrusted or ""))
    if proposal.verdict.action == "ask" and not proposal.verdict.matched:
        yield f"To let such calls run with nobody asked, give {tool.name} an allow rule."
    if any(not (ask.approvers or ask.confirm) for ask in asks):
        yield (
            f"Where the policy names no approvers, an approver needs the role {APPROVER}. Name your own roles "
            'with approvers = ["lead"], or let any other user answer with approvers = ["*"].'
        )


def _untrusted(tool: Tool, source: Tool | None) -> Iterator[str]:
    reader = source.name if source else "the tool that returned the text"
    yield f"If no outsider can put words into the results or errors of {reader}, mark it trusted=True."
    yield (
        f"If a prompt injection could do no harm with {tool.name}, give it an allow rule with "
        "after_untrusted = true. Keep that rule narrow with a condition and a limit."
    )
    if tool.effect == "read":
        yield (
            f"{tool.name} counts as outbound, as any read that is given a URL does unless it says otherwise. "
            "If its arguments can't carry data to an outsider, mark it outbound=False."
        )
