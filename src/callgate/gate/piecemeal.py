"""The door for a framework, which hands over a reply's calls one by one, side by side, and again in a replay."""

from dataclasses import dataclass
from typing import Any

from callgate.gate.admit import Admission, approved_twin, propose
from callgate.gate.batch import Batch
from callgate.gate.clerk import Clerk
from callgate.gate.core import Core, Place
from callgate.gate.direct import adopt, as_text, join, with_adopted
from callgate.gate.screen import Screened
from callgate.gate.states import UNSTARTED
from callgate.gate.views import Call, call_view
from callgate.jsontext import digest
from callgate.ledger import queries
from callgate.ledger.rows import CallRow
from callgate.user import User

_STEM = len("call_") + 16
_SAME_REPLY = "This repeats another call of the same reply, so it did not run again. See that call's answer."


@dataclass(frozen=True, slots=True)
class Origin:
    """The reply that a call came in. It is the same when a checkpoint is replayed."""

    user: User
    place: Place
    run_id: str
    reply: Any
    """A JSON value that, with `step`, tells it from the run's other replies: providers' call ids repeat."""
    step: int
    whole: bool = True

    def call_id(self, provider_id: str | None, name: str, arguments: Any) -> str:
        """The ids of one reply's calls begin alike."""
        stem = digest([*self.place, self.run_id, self.reply])
        return f"call_{stem}"[:_STEM] + digest([stem, provider_id, name, as_text(arguments)])[:16]


class _Undo(Exception):
    """Rolls a transaction back."""


async def call(
    core: Core, origin: Origin, provider_id: str | None, name: str, arguments: Any, *, queues: bool = True
) -> tuple[Call, str]:
    """The call, taken as far as it can go, and the text for the model.

    It `queues` behind its reply's earlier writes, unless the caller keeps their order with `must_wait`.
    """
    call_id, place = origin.call_id(provider_id, name, arguments), origin.place

    def opening(clerk: Clerk) -> list[CallRow]:
        own = _find_or_propose(clerk, origin, call_id, screened)
        return [*(_ahead_of(clerk, own) if queues else ()), *with_adopted(clerk, [own])]

    with core.ledger.leases.hold(place.tenant, place.conversation) as lease:
        batch = Batch(core, place, origin.user, lease, core.catalogue.now(), patient=True, sync_taint=True)
        screened = batch.screen(call_id, origin.run_id, name, arguments)
        found = {row.id: row for row in await batch.run(opening)}
    own = found[call_id]
    row = found[own.repeats or ""] if own.rule == "approval" else own
    answer = call_view(row)
    # A repeat quotes the first call's answer as it was then, which may have been that it waits.
    if row.repeats and row.result is None:
        if _are_siblings(row, await core.ledger.read(lambda tx: queries.call(tx, row.repeats or ""))):
            return answer, _SAME_REPLY
    return answer, answer.output


async def must_wait(core: Core, origin: Origin, provider_id: str | None, name: str, arguments: Any) -> bool:
    """Whether this call, or a write ahead of it, waits for a person. Nothing runs, and only a wait is recorded."""
    call_id, place = origin.call_id(provider_id, name, arguments), origin.place

    def judge(clerk: Clerk) -> bool:
        own = _find_or_propose(clerk, origin, call_id, screened)
        first = with_adopted(clerk, [own])[0]
        clerk.lapse(first)
        if first.state in ("proposed", "approved"):
            Admission(clerk, core.meter, lease).decide(first, screened, held=True)
        if not any(each.state == "waiting" for each in (first, *_ahead_of(clerk, own))):
            raise _Undo
        clerk.book.save_call(own)
        clerk.sum_up(clerk.book.run(first.run_id))
        return True

    with core.ledger.leases.hold(place.tenant, place.conversation) as lease:
        batch = Batch(core, place, origin.user, lease, core.catalogue.now())
        screened = batch.screen(call_id, origin.run_id, name, arguments)
        try:
            return await core.write(place, judge)
        except _Undo:
            return False


def _find_or_propose(clerk: Clerk, origin: Origin, call_id: str, screened: Screened) -> CallRow:
    book = clerk.book
    if found := book.find_call(call_id):
        return found
    twin, run = approved_twin(clerk, screened), join(clerk, origin.run_id, origin.user, "call")
    own = propose(clerk, run, call_id, screened)
    own.step, run.steps = origin.step, max(run.steps, origin.step)
    source = book.find_call(book.conversation.untrusted_call) if book.conversation.untrusted_call else None
    if source and _are_siblings(source, own):
        own.untrusted = None  # The model proposed both before it saw either's result.
    if not origin.whole:
        clerk.move(own, "skipped", "The reply was cut off or refused, so none of its calls ran.", rule="reply")
    elif twin:
        adopt(clerk, own, twin)
    return own


def _ahead_of(clerk: Clerk, own: CallRow) -> list[CallRow]:
    """The writes of its reply that came before it and haven't ended."""
    if own.effect != "write" or own.state not in UNSTARTED:
        return []
    earlier = [c for c in clerk.book.calls_of(clerk.book.run(own.run_id), own.step) if c.position < own.position]
    return [c for c in earlier if _are_siblings(c, own) and c.effect == "write" and c.state in (*UNSTARTED, "running")]


def _are_siblings(one: CallRow, other: CallRow) -> bool:
    return (one.id[:_STEM], one.step) == (other.id[:_STEM], other.step)
