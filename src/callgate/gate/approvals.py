"""What a person has to look at, and their answers. None of it needs the application's tools or policy."""

from collections.abc import Callable

from callgate.errors import ConfigError, Conflict, NotFound, NotPermitted
from callgate.gate.recovery import skip_stranded_writes, sweep
from callgate.gate.runtime import Runtime, awaiting_alerts
from callgate.gate.states import PENDING, Cause, State
from callgate.gate.transitions import expire_if_overdue, move
from callgate.gate.views import Call, call_view
from callgate.jsontext import dumps, storable
from callgate.ledger import ConversationKey, LedgerState, Needs, queries
from callgate.ledger.rows import CallRow
from callgate.policy.verdict import objection, read_asks
from callgate.user import User

_MAX_REASON = 2000


async def pending(runtime: Runtime, by: User | None) -> list[Call]:
    await sweep(runtime)
    calls = await runtime.ledger.read(lambda tx: queries.open_calls(tx, None if by is None else by.tenant or ""))
    return [call_view(call) for call in calls if call.state in PENDING and not (by and objection_to(call, by))]


def objection_to(call: CallRow, by: User) -> str | None:
    """Say why this user may not answer for a call of their tenant, or return None."""
    return objection(read_asks(call.asks), by, call.user_id, resolves=call.state == State.UNKNOWN)


async def approve(runtime: Runtime, call_id: str, by: User, reason: str | None, seen_at: float | None = None) -> Call:
    """Approve a call. `seen_at` is when the approver was shown it, where that is known."""

    def answer(state: LedgerState, call: CallRow) -> None:
        _check_may_answer(call, by)
        if seen_at is not None and seen_at < _waiting_since(call):
            raise Conflict(f"Call {call.id} has asked for approval again since you saw it. Look at it again.")
        call.approver, call.approver_roles = by.id, dumps(by.roles)
        move(state, call, State.APPROVED, Cause.ANSWER, _checked_reason(reason))

    return await _answer(runtime, call_id, by, State.WAITING, answer, Needs())


async def reject(runtime: Runtime, call_id: str, by: User, reason: str | None) -> Call:
    def answer(state: LedgerState, call: CallRow) -> None:
        is_withdrawal = by.id == call.user_id  # Whoever caused a call may withdraw it.
        if not is_withdrawal:
            _check_may_answer(call, by)
        call.approver = by.id
        call.block_seconds = runtime.policy.settings.block_after_alert or call.block_seconds
        given = _checked_reason(reason) or ("The user withdrew it." if is_withdrawal else None)
        move(state, call, State.REJECTED, Cause.ANSWER, given)
        skip_stranded_writes(state)

    return await _answer(runtime, call_id, by, State.WAITING, answer, Needs(calls_in_states={State.PROPOSED}))


async def resolve(runtime: Runtime, call_id: str, by: User, happened: bool, reason: str | None) -> Call:
    if not isinstance(happened, bool):
        raise ConfigError(f"happened must be True or False, not {happened!r}.")

    def answer(state: LedgerState, call: CallRow) -> None:
        _check_may_answer(call, by)
        finding = "took effect" if happened else "did not happen"
        call.output = f"A person checked: it {finding}. {_checked_reason(reason) or ''}".rstrip()
        move(state, call, State.DONE if happened else State.FAILED, Cause.RESOLVED, call.output, by=by.id)

    return await _answer(runtime, call_id, by, State.UNKNOWN, answer, Needs())


async def _answer(
    runtime: Runtime,
    call_id: str,
    by: User,
    expected: State,
    answer: Callable[[LedgerState, CallRow], None],
    needs: Needs,
) -> Call:
    """Give an answer, if the call is still in the state that takes it."""
    found = await runtime.ledger.read(lambda tx: queries.call(tx, call_id))
    if found.tenant != (by.tenant or ""):
        raise NotFound(f"There is no call {call_id!r:.80}.")
    needs.calls.add(found.id)

    def answer_in_time(state: LedgerState) -> tuple[bool, CallRow]:
        call = state.calls[found.id]
        expire_if_overdue(state, call)  # This is committed even though the answer then comes too late.
        if is_in_time := call.state == expected:
            answer(state, call)
        return is_in_time, call

    async with awaiting_alerts():
        is_in_time, call = await runtime.transact(ConversationKey.of_row(found), needs, answer_in_time, durable=True)
    if not is_in_time:
        raise Conflict(f"Call {call.id} is {call.state}, not {expected}, so it takes no such answer.")
    return call_view(call)


def _waiting_since(call: CallRow) -> float:
    # The margin covers the rounding of that sum.
    return (call.expires_at or 0) - min(ask.expires for ask in read_asks(call.asks)) - 1e-4


def _check_may_answer(call: CallRow, by: User) -> None:
    if why := objection_to(call, by):
        raise NotPermitted(why)


def _checked_reason(reason: str | None) -> str | None:
    if reason is not None and (not isinstance(reason, str) or len(reason) > _MAX_REASON):
        raise ConfigError(f"A reason must be text of at most {_MAX_REASON:,} characters.")
    return storable(reason).strip() or None if reason else None
