"""The door for one call at a time: `Gate.call`, and the frameworks that hand over a reply's calls one by one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from callgate.errors import Conflict
from callgate.gate.admit import Admission, approved_twin, propose
from callgate.gate.batch import Batch
from callgate.gate.clerk import Clerk
from callgate.gate.core import Core, Place
from callgate.gate.screen import Screened
from callgate.gate.states import UNSTARTED
from callgate.gate.views import Call, call_view
from callgate.jsontext import digest
from callgate.ledger.rows import CallRow, RunRow, new_id
from callgate.user import User, check_name


@dataclass(frozen=True, slots=True)
class Step:
    """The reply that a call came in."""

    number: int
    whole: bool = True
    queues: bool = True
    """Whether a write waits for those of its step that reached the gate before it."""


class _Undo(Exception):
    """Rolls a transaction back."""


async def call(
    core: Core,
    name: str,
    arguments: Any,
    user: User,
    place: Place,
    run_id: str | None,
    ref: str | None,
    step: Step | None = None,
) -> Call:
    is_new = run_id is None and ref is None
    # With a `ref`, ids derive from it, so that asking again finds the same rows.
    call_id = new_id("call") if ref is None else id_for(place, ref, name, arguments)
    if run_id is None:
        run_id = new_id("run") if is_new else call_id.replace("call", "run", 1)
    check_name("run_id", run_id)
    answer = [call_id]

    def opening(clerk: Clerk) -> list[CallRow]:
        if ref:
            own = _find_or_propose(clerk, run_id, user, call_id, screened, step)
        elif twin := approved_twin(clerk, screened):
            clerk.book.act_as(twin.run_id, user)
            own = twin
        else:
            run = clerk.book.add_run(run_id, user, "call") if is_new else join(clerk, run_id, user, "call")
            own = propose(clerk, run, call_id, screened)
        calls = with_adopted(clerk, [own])
        answer[0] = calls[0].id
        return [*_ahead_of(clerk, own), *calls] if step and step.queues else calls

    with core.ledger.leases.hold(place.tenant, place.conversation) as lease:
        batch = Batch(core, place, user, lease, core.catalogue.now(), patient=bool(ref), sync_taint=bool(ref))
        screened = batch.screen(call_id, run_id, name, arguments)
        return call_view(next(row for row in await batch.run(opening) if row.id == answer[0]))


async def must_wait(
    core: Core, name: str, arguments: Any, user: User, place: Place, run_id: str, ref: str, step: Step
) -> bool:
    """Whether this call, or a write ahead of it, waits for a person. Nothing runs, and only a wait is recorded."""
    call_id = id_for(place, ref, name, arguments)

    def judge(clerk: Clerk) -> bool:
        own = _find_or_propose(clerk, run_id, user, call_id, screened, step)
        first = with_adopted(clerk, [own])[0]
        clerk.lapse(first)
        if first.state in ("proposed", "approved"):
            Admission(clerk, core.meter, lease).decide(first, screened, held=True)
        if first.state != "waiting":
            ahead = _ahead_of(clerk, own) if first.state in UNSTARTED else []
            raise _Undo(any(other.state == "waiting" for other in ahead))
        clerk.sum_up(clerk.book.run(first.run_id))
        return True

    with core.ledger.leases.hold(place.tenant, place.conversation) as lease:
        screened = Batch(core, place, user, lease, core.catalogue.now()).screen(call_id, run_id, name, arguments)
        try:
            return await core.write(place, judge)
        except _Undo as undone:
            return bool(undone.args[0])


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


def _find_or_propose(
    clerk: Clerk, run_id: str, user: User, call_id: str, screened: Screened, step: Step | None
) -> CallRow:
    if found := clerk.book.find_call(call_id):
        return found
    twin, run = approved_twin(clerk, screened), join(clerk, run_id, user, "call")
    proposed = propose(clerk, run, call_id, screened)
    if step:
        proposed.step, run.steps = step.number, max(run.steps, step.number)
    if step and not step.whole:
        clerk.move(proposed, "skipped", "The reply was cut off or refused, so none of its calls ran.", rule="reply")
    elif twin:
        adopt(clerk, proposed, twin)
    return proposed


def _ahead_of(clerk: Clerk, own: CallRow) -> list[CallRow]:
    """The writes of its step that came before it and haven't ended."""
    if own.effect != "write" or own.state not in UNSTARTED:
        return []
    step = clerk.book.calls_of(clerk.book.run(own.run_id), own.step)
    writes = [other for other in step if other.effect == "write" and other.position < own.position]
    return [other for other in writes if other.state in (*UNSTARTED, "running")]
