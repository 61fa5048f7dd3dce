"""A user's confirmation that another program passes on: an application with a `run` key, or an MCP client."""

from dataclasses import replace

from callgate.errors import NotPermitted
from callgate.gate.answers import add_approval, check_is_as_seen
from callgate.gate.approvals import _answer, _find, checked_reason
from callgate.gate.runtime import Runtime
from callgate.gate.states import State
from callgate.gate.views import Call
from callgate.ledger import LedgerState, Needs
from callgate.ledger.rows import CallRow
from callgate.policy.asks import is_requester, read_asks, write_asks
from callgate.user import User


async def confirm(runtime: Runtime, call_id: str, by: User, reason: str | None, *, seen_at: float | None) -> Call:
    """Confirm a call for its user. Unlike an approval of theirs, this meets no ask with `self_approval`."""
    found, reason = await _find(runtime, call_id, by), checked_reason(reason)
    _check_is_to_confirm(found, by)

    def answer(state: LedgerState, call: CallRow) -> None:
        _check_is_to_confirm(call, by)
        check_is_as_seen(call, seen_at)
        # A person answers once, so the call's other asks are now for other people.
        asks = [ask if ask.confirm else replace(ask, self_approval=False) for ask in read_asks(call.asks)]
        call.asks = write_asks(asks)
        add_approval(state, call, by, reason)

    return await _answer(runtime, found, State.WAITING, answer, Needs())


def _check_is_to_confirm(call: CallRow, by: User) -> None:
    if not is_requester(by, call.requester):
        raise NotPermitted("Only the user who caused this call can confirm it.")
    if not any(ask.confirm for ask in read_asks(call.asks)):
        raise NotPermitted("This call has not asked its user to confirm it.")
