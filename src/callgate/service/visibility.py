"""Who may read which call, and which of its words. The API and the console both ask here."""

from dataclasses import replace

from callgate.errors import Conflict, NotPermitted
from callgate.gate import Call
from callgate.gate.answers import objection_to
from callgate.gate.states import Cause, State
from callgate.gate.transitions import WAITING_REASON
from callgate.ledger.access import KeyRow
from callgate.ledger.rows import CallRow
from callgate.user import User


def sees(key: KeyRow, tenant: str | None) -> bool:
    """Tell whether a key reaches a tenant. One with no tenant spans them all, unless it is only one person's."""
    return (tenant or None) == key.tenant or (key.tenant is None and key.scopes != ("approve",))


def may_read(key: KeyRow, call: CallRow) -> bool:
    """Tell whether a key may read a call. A key that only answers reads only the calls that are its to answer."""
    if not sees(key, call.tenant):
        return False
    if {"run", "audit"} & set(key.scopes):
        return True
    # A delegate may name anyone, so its own name doesn't count.
    return is_put_to(call, User(call.id, key.user.roles) if "delegate" in key.scopes else key.user)


def has_asked(call: CallRow) -> bool:
    """Tell whether a call needs, or once needed, a person's answer."""
    return bool(call.expires_at) or call.state == State.UNKNOWN or call.cause in (Cause.RESOLVED, Cause.LATE_SUCCESS)


def is_put_to(call: CallRow, user: User) -> bool:
    """Tell whether a call in the user's tenant is, or was, theirs to answer."""
    return has_asked(call) and objection_to(call, user) is None


def refuse_stranger(call: CallRow, user: User) -> None:
    """Refuse an answer from someone whose call it isn't, before the gate's own refusal could tell them its state."""
    if call.tenant != (user.tenant or "") or call.user_id == user.id:
        return  # The gate hides another tenant's call, and lets a user withdraw their own.
    if why := objection_to(call, user):
        raise NotPermitted(why)
    if not has_asked(call):
        raise Conflict(f"Call {call.id} has not asked for an answer.")


def for_customer(call: Call) -> Call:
    """Leave out why a call asks, its facts, and the note that came with its approval. They are for approvers."""
    reasons: dict[str, str | None] = {State.WAITING: WAITING_REASON, State.APPROVED: None}
    asks = [replace(ask, reason=WAITING_REASON) for ask in call.asks]
    return replace(call, reason=reasons.get(call.state, call.reason), asks=asks, facts={}, origins={}, observed={})
