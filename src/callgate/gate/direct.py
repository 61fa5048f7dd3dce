"""The door for one call at a time, and what it shares with the other doors that have no run to resume."""

from collections.abc import Iterable
from typing import Any

from callgate.errors import Conflict
from callgate.gate.admit import approved_twin, propose
from callgate.gate.batch import Batch
from callgate.gate.clerk import Clerk
from callgate.gate.core import Core, Place
from callgate.gate.screen import Screened
from callgate.gate.views import Call, call_view
from callgate.jsontext import digest
from callgate.ledger.rows import CallRow, RunRow, new_id
from callgate.user import User, check_name


async def call(
    core: Core, name: str, arguments: Any, user: User, place: Place, run_id: str | None, ref: str | None
) -> Call:
    # With a `ref`, ids derive from it, so that asking again finds the same rows.
    call_id = new_id("call") if ref is None else id_for(place, ref, name, arguments)
    own_run = call_id.replace("call", "run", 1) if run_id is None else check_name("run_id", run_id)

    def opening(clerk: Clerk) -> list[CallRow]:
        if ref:
            return with_adopted(clerk, [_find_or_propose(clerk, own_run, user, call_id, screened)])
        if twin := approved_twin(clerk, screened):
            clerk.book.act_as(twin.run_id, user)
            return [twin]
        run = clerk.book.add_run(own_run, user, "call") if run_id is None else join(clerk, run_id, user, "call")
        return [propose(clerk, run, call_id, screened)]

    with core.ledger.leases.hold(place.tenant, place.conversation) as lease:
        while True:
            batch = Batch(core, place, user, lease, core.catalogue.now(), patient=bool(ref), sync_taint=bool(ref))
            screened = batch.screen(call_id, own_run, name, arguments)
            row = (await batch.run(opening))[0]
            # Whoever lost the race for an approved call came after it, and mustn't report it as their own.
            if ref or row.id == call_id or row.owner in (None, lease.owner):
                return call_view(row)


def id_for(place: Place, ref: str, name: str, arguments: Any) -> str:
    return f"call_{digest([*place, check_name('ref', ref), str(name), as_text(arguments)])}"


def join(clerk: Clerk, run_id: str, user: User, door: str) -> RunRow:
    run = clerk.book.find_run(run_id) or clerk.book.add_run(run_id, user, door)
    if run.door == "agent":
        raise Conflict(f"Run {run_id!r} belongs to an agent. Use another run_id.")
    if run.status == "stopped":
        raise Conflict(f"Run {run_id!r} was cancelled. Use another run_id.")
    clerk.book.act_as(run_id, user)
    return run


def adopt(clerk: Clerk, proposed: CallRow, approved: CallRow) -> None:
    proposed.repeats, proposed.output = approved.id, f"This ran as the approved call {approved.id}."
    clerk.move(proposed, "repeat", f"It asks again for {approved.id}, which is approved.", rule="approval")


def with_adopted(clerk: Clerk, calls: Iterable[CallRow]) -> list[CallRow]:
    """The calls, each after the approved one that runs in its place."""
    found: dict[str, CallRow] = {}
    for own in calls:
        if own.rule == "approval" and own.repeats:
            found[own.repeats] = clerk.book.call(own.repeats)
        found[own.id] = own
    return list(found.values())


def as_text(arguments: Any) -> str:
    try:
        return arguments if isinstance(arguments, str) else digest(arguments)
    except (TypeError, ValueError, RecursionError):
        return ""  # Not JSON, so it will be refused.


def _find_or_propose(clerk: Clerk, run_id: str, user: User, call_id: str, screened: Screened) -> CallRow:
    if found := clerk.book.find_call(call_id):
        return found
    twin = approved_twin(clerk, screened)
    proposed = propose(clerk, join(clerk, run_id, user, "call"), call_id, screened)
    if twin:
        adopt(clerk, proposed, twin)
    return proposed
