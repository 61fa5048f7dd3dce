"""Who may see a run's page, and which of its calls."""

from dataclasses import dataclass

from callgate.ledger import Transaction
from callgate.ledger.rows import CallRow, RunRow
from callgate.policy import Policy
from callgate.policy.asks import is_requester
from callgate.service.console.identity import Viewer
from callgate.service.visibility import has_asked, is_approver_of, is_to_confirm


@dataclass(frozen=True, slots=True)
class Access:
    """What one viewer may see of one run."""

    calls: list[CallRow]
    in_full: frozenset[str]
    """The ids of the calls whose facts, origins and observing rules they may see too."""
    is_auditor: bool = False
    is_customer: bool = False
    """Whether they caused the run, and so see none of the approvers' notes. An auditor never counts as that."""

    @property
    def only_confirms(self) -> bool:
        return not (self.is_auditor or self.in_full)


def access_to(tx: Transaction, viewer: Viewer, run: RunRow, calls: list[CallRow], policy: Policy) -> Access | None:
    """Return what the viewer may see of a run with these calls, or None if they may not see it.

    Without the scope `audit`, they see a run that asks or once asked something of them, less the calls that were put
    to others.
    """
    if not viewer.sees(run.tenant):
        return None
    if "audit" in viewer.scopes:
        return Access(calls, frozenset(call.id for call in calls), is_auditor=True)
    asked = [call for call in calls if has_asked(call) or call.replaces]
    in_full = frozenset(call.id for call in asked if is_approver_of(tx, call, viewer.user, policy))
    theirs = in_full.union(call.id for call in asked if is_to_confirm(call, viewer.user))
    if not theirs:
        return None
    hidden = {call.id for call in asked} - theirs
    shown = [call for call in calls if call.id in theirs or not {call.id, call.repeats} & hidden]
    return Access(shown, in_full, is_customer=is_requester(viewer.user, calls[0].requester))
