"""Who may read which call, and which of its words. The API and the console both ask here."""

from dataclasses import replace

from callgate.errors import Conflict, NotPermitted
from callgate.gate import Call
from callgate.gate.answers import objection_to
from callgate.gate.states import Cause, State
from callgate.gate.transitions import WAITING_REASON
from callgate.gate.views import call_view
from callgate.ledger import Transaction, queries
from callgate.ledger.access import KeyRow
from callgate.ledger.rows import CallRow
from callgate.policy import Policy
from callgate.policy.asks import is_requester, objection, read_asks
from callgate.user import User

_PROGRAMS = frozenset(["run", "delegate", "audit"])
_ANSWERED = "SELECT 1 FROM callgate_events WHERE run_id = ? AND call_id = ? AND approver = ? AND cause = ? LIMIT 1"


def sees(key: KeyRow, tenant: str | None, policy: Policy) -> bool:
    """Tell whether a key reaches a tenant. One with no tenant spans them all, unless it is only one person's."""
    return policy.serves(key.user, tenant) or (key.tenant is None and not _PROGRAMS.isdisjoint(key.scopes))


def may_read(tx: Transaction, key: KeyRow, call: CallRow, policy: Policy) -> bool:
    """Tell whether a key may read all of a call. A key that only answers reads the calls of which it is an approver."""
    if not sees(key, call.tenant, policy):
        return False
    if {"run", "audit"} & set(key.scopes):
        return True
    if "delegate" not in key.scopes:
        return is_approver_of(tx, call, key.user, policy)
    anyone = User(call.id, key.user.roles)  # A delegate may name anyone, so its own name doesn't count.
    return is_put_to(call, anyone) or any(is_put_to(first, anyone) for first in calls_replaced_by(tx, call))


def view_for(tx: Transaction, key: KeyRow, call: CallRow, policy: Policy) -> Call | None:
    """Return as much of a call as a key may read, or None."""
    if may_read(tx, key, call, policy):
        return call_view(call)
    return for_customer(call_view(call)) if "delegate" not in key.scopes and is_to_confirm(call, key.user) else None


def is_approver_of(tx: Transaction, call: CallRow, user: User, policy: Policy) -> bool:
    """Tell whether a person may read all of a call, in any tenant.

    They may if it is or was put to them, if they answered it before it asked others, or if their change made it.
    """
    if not policy.serves(user, call.tenant):
        return False
    if is_put_to(call, user):
        return True
    if any(first.approver == user.id and is_put_to(first, user) for first in calls_replaced_by(tx, call)):
        return True
    if is_requester(user, call.requester):
        return False
    # An event names no tenant for its approver, and a customer may have the id of someone on the staff.
    return policy.is_operator(user) and bool(tx.value(_ANSWERED, call.run_id, call.id, user.id, str(Cause.ANSWER)))


def has_asked(call: CallRow) -> bool:
    """Tell whether a call needs, or once needed, a person's answer."""
    if call.state == State.UNKNOWN or call.cause in (Cause.RESOLVED, Cause.LATE_SUCCESS):
        return True
    return bool(call.expires_at and call.asks)  # A changed call that was denied at once has no asks.


def is_put_to(call: CallRow, user: User) -> bool:
    """Tell whether a call is, or was, this person's to answer as an approver. It doesn't look at their tenant.

    A user who only confirms their own call is no approver: see `is_to_confirm`.
    """
    asks = read_asks(call.asks)
    needs_resolving = call.state == State.UNKNOWN
    of_approvers = [ask for ask in asks if not ask.confirm]
    if asks and not of_approvers and not (needs_resolving or call.cause in (Cause.RESOLVED, Cause.LATE_SUCCESS)):
        return False
    return has_asked(call) and objection(of_approvers, user, call.requester, resolves=needs_resolving) is None


def is_to_confirm(call: CallRow, user: User) -> bool:
    """Tell whether a call is, or was, this person's to confirm. They may read what `for_customer` leaves of it."""
    return is_requester(user, call.requester) and any(ask.confirm for ask in read_asks(call.asks))


def refuse_stranger(call: CallRow, user: User, policy: Policy) -> None:
    """Refuse an answer from someone whose call it isn't, before the gate's own refusal could tell them its state."""
    if not policy.serves(user, call.tenant) or is_requester(user, call.requester):
        return  # The gate hides another tenant's call, and lets a user confirm or withdraw their own.
    if not is_put_to(call, user) and (why := objection_to(call, user)):
        raise NotPermitted(why)
    if not has_asked(call):
        raise Conflict(f"Call {call.id} has not asked for an answer.")


def for_customer(call: Call) -> Call:
    """Leave out what is for approvers: why a call asks them, what they wrote, and its facts.

    A user who is to confirm the call keeps its summary, and the reason for which they are asked.
    """
    reasons: dict[str, str | None] = {State.WAITING: WAITING_REASON, State.APPROVED: None, State.REPLACED: None}
    return replace(
        call,
        reason=reasons.get(call.state, call.reason),
        summary=call.summary if any(ask.confirm for ask in call.asks) else None,
        asks=[ask if ask.confirm else replace(ask, reason=WAITING_REASON) for ask in call.asks],
        approvals=[replace(approval, reason=None) for approval in call.approvals],
        changes=[change for change in call.changes if change.name.startswith("args.")],
        facts={},
        origins={},
        observed={},
    )


def calls_replaced_by(tx: Transaction, call: CallRow) -> list[CallRow]:
    """Return the calls that were changed to make this one, the latest first."""
    earlier = []
    while call.replaces:
        call = queries.call(tx, call.replaces)
        earlier.append(call)
    return earlier
