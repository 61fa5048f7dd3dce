"""What a person has to look at, and their answers. None of it needs the tools or the policy."""

from collections.abc import Callable

from callgate.errors import ConfigError, Conflict, NotFound, NotPermitted
from callgate.gate.clerk import Clerk
from callgate.gate.core import Core, Place
from callgate.gate.states import PENDING
from callgate.gate.views import Call, asks_of, call_view
from callgate.jsontext import dumps, storable
from callgate.ledger import queries
from callgate.ledger.rows import CallRow
from callgate.policy.verdict import objection
from callgate.user import User

_MAX_REASON = 2000


async def sweep(core: Core) -> None:
    """Expire old approvals, and mark the calls of dead owners."""
    for found in await core.ledger.read(queries.lapsed_calls):

        def lapse(clerk: Clerk, call_id: str = found.id) -> None:
            call = clerk.book.call(call_id)
            # Whoever resumes an agent's run will simply read again.
            if not (call.state == "running" and call.effect == "read" and clerk.book.run(call.run_id).owner):
                clerk.lapse(call)

        await core.write(Place.holding(found), lapse)


async def pending(core: Core, by: User | None) -> list[Call]:
    await sweep(core)
    calls = await core.ledger.read(lambda tx: queries.open_calls(tx, None if by is None else by.tenant or ""))
    return [
        call_view(call)
        for call in calls
        if call.state in PENDING and not (by and objection(asks_of(call), by, call.user_id))
    ]


async def approve(core: Core, call_id: str, by: User, reason: str | None) -> Call:
    def answer(clerk: Clerk, call: CallRow) -> None:
        _check(call, by)
        call.approver, call.approver_roles = by.id, dumps(by.roles)
        clerk.move(call, "approved", _text(reason))

    return await _answer(core, call_id, by, "waiting", answer)


async def reject(core: Core, call_id: str, by: User, reason: str | None) -> Call:
    def answer(clerk: Clerk, call: CallRow) -> None:
        if by.id != call.user_id:  # Whoever caused a call may withdraw it.
            _check(call, by)
        call.approver = by.id
        clerk.move(call, "rejected", _text(reason) or ("The user withdrew it." if by.id == call.user_id else None))

    return await _answer(core, call_id, by, "waiting", answer)


async def resolve(core: Core, call_id: str, by: User, happened: bool, reason: str | None) -> Call:
    if not isinstance(happened, bool):
        raise ConfigError(f"happened must be True or False, not {happened!r}.")

    def answer(clerk: Clerk, call: CallRow) -> None:
        _check(call, by)
        finding = f"A person checked: it {'took effect' if happened else 'did not happen'}. {_text(reason) or ''}"
        call.output = finding.rstrip()
        clerk.move(call, "done" if happened else "failed", call.output, rule="resolved", by=by.id)

    return await _answer(core, call_id, by, "unknown", answer)


async def _answer(core: Core, call_id: str, by: User, needs: str, answer: Callable[[Clerk, CallRow], None]) -> Call:
    found = await core.ledger.read(lambda tx: queries.call(tx, call_id))
    if found.tenant != (by.tenant or ""):
        raise NotFound(f"There is no call {call_id!r:.80}.")

    def work(clerk: Clerk) -> tuple[bool, CallRow]:
        call = clerk.book.call(call_id)
        clerk.lapse(call)  # Committed even though the answer then comes too late.
        if in_time := call.state == needs:
            answer(clerk, call)
            clerk.sum_up(clerk.book.run(call.run_id))
        return in_time, call

    in_time, call = await core.write(Place.holding(found), work, durable=True)
    if not in_time:
        raise Conflict(f"Call {call.id} is {call.state}, not {needs}, so it takes no such answer.")
    return call_view(call)


def _check(call: CallRow, by: User) -> None:
    if why := objection(asks_of(call), by, call.user_id):
        raise NotPermitted(why)


def _text(reason: str | None) -> str | None:
    if reason is not None and (not isinstance(reason, str) or len(reason) > _MAX_REASON):
        raise ConfigError(f"A reason must be text of at most {_MAX_REASON:,} characters.")
    return storable(reason).strip() or None if reason else None
