"""Taking a run on and letting it go. One run of a conversation works at a time."""

from dataclasses import dataclass
from typing import NamedTuple

from callgate.agent import history
from callgate.errors import Conflict
from callgate.gate.clerk import WAITING, Clerk
from callgate.gate.states import UNSTARTED
from callgate.gate.views import Run, run_view
from callgate.jsontext import digest, dumps
from callgate.ledger.leases import Lease
from callgate.ledger.rows import ConversationRow, MessageRow, RunRow
from callgate.models.wire import Codec, Item
from callgate.user import User


@dataclass(slots=True, eq=False, repr=False)
class Asking:
    """A user's message, with what its run needs to remember."""

    content: str | list[Item]
    options: str | None
    note: str | None
    """What callgate adds after the message."""


class Taken(NamedTuple):
    run: RunRow
    conversation: ConversationRow
    messages: list[MessageRow]
    """What the model is still sent."""
    is_new: bool


def take(clerk: Clerk, lease: Lease, agent: str, codec: Codec, user: User, ask: Asking | None) -> Taken | Run:
    """Start or continue the lease's run; or give it as it is, when there is nothing for us to do."""
    book, run_id = clerk.book, lease.run_id or ""
    found = book.find_run(run_id)
    if found:
        _check_same(found, agent, ask)
        if not _needs_work(clerk, found):
            return view(clerk, found)
    elif book.conversation.halted:
        raise Conflict(f"The provider has stopped this conversation, so start another. {book.conversation.halted}")
    _clear_the_way(clerk, run_id)
    run = found or book.add_run(run_id, user, "agent")
    book.act_as(run_id, user)
    run.status, run.reason, run.owner, run.due_at = "running", None, lease.owner, book.now + lease.seconds
    book.conversation.run_id = run_id
    book.record(run, "run", "resumed" if found else "started")
    messages = book.messages(book.conversation.start)
    if ask and not found:
        run.agent, run.options, run.message_digest = agent, ask.options, digest([run_id, ask.content])
        messages += history.catch_up(clerk, messages[-1], codec) if messages else []
        position, items = messages[-1].position + 1 if messages else 0, dumps(codec.user(ask.content))[1:-1]
        said = [MessageRow(run.tenant, run.conversation, position, run_id, 0.0, "user", codec.api, items)]
        if ask.note:
            said.append(history.note_after(said[0], run_id, codec, ask.note))
        messages += book.add_messages(said)
    return Taken(run, book.conversation, messages, not found)


def leave_for_others(clerk: Clerk, lease: Lease, agent: str, codec: Codec, user: User, ask: Asking | None) -> None:
    """Start the lease's run with no owner, unless it is there already."""
    if found := clerk.book.find_run(lease.run_id or ""):
        _check_same(found, agent, ask)
    elif isinstance(taken := take(clerk, lease, agent, codec, user, ask), Taken):
        taken.run.owner = None


def release(clerk: Clerk, run: RunRow, status: str, reason: str | None) -> None:
    run.status, run.reason, run.owner, run.due_at = status, reason, None, None
    clerk.book.record(run, "run", status, seconds=run.seconds)


def interrupt(clerk: Clerk, run: RunRow, status: str, reason: str, rule: str) -> None:
    """End a run between two replies, leaving no call of it running and no call without a result."""
    calls = clerk.book.calls_of(run, run.steps)
    for call in calls:
        if call.state == "running" and call.owner == run.owner:
            clerk.abandon(call, reason, rule)
    states = {call.state for call in calls}
    if status == "failed" and states & {"waiting", "approved"}:
        # A person's part is not thrown away.
        release(clerk, run, "waiting", WAITING)
        run.due_at = clerk.book.now if "approved" in states else None
        return
    for call in calls:
        if call.state in UNSTARTED:
            clerk.move(call, "skipped", reason, rule=rule)
    if (last := clerk.book.last_message()) and last.run_id == run.id:
        history.close_turn(clerk, last)
    release(clerk, run, status, reason)


def give_back(clerk: Clerk, lease: Lease) -> None:
    """For an owner that was cancelled just as it took the run on."""
    run = clerk.book.find_run(lease.run_id or "")
    if run and run.owner == lease.owner:
        interrupt(clerk, run, "failed", "The run was interrupted.", "interrupted")


def cancel(clerk: Clerk, run_id: str) -> Run:
    run, reason = clerk.book.run(run_id), "The run was cancelled."
    if run.status not in ("done", "stopped"):
        for call in clerk.book.open_calls():
            if call.run_id == run.id and call.state in UNSTARTED:
                clerk.move(call, "skipped", reason, rule="cancelled")
        interrupt(clerk, run, "stopped", reason, "cancelled")
    return view(clerk, run)


def view(clerk: Clerk, run: RunRow) -> Run:
    return run_view(run, clerk.book.calls_of(run) if run.calls else ())


def _check_same(run: RunRow, agent: str, ask: Asking | None) -> None:
    if run.door != "agent":
        raise Conflict(f"Run {run.id!r} is not an agent's. To go on with it, make its call again.")
    if run.agent != agent:
        raise Conflict(f"Run {run.id!r} belongs to the agent named {run.agent!r}, not to {agent!r}.")
    if ask and run.message_digest not in (None, digest([run.id, ask.content])):
        raise Conflict(f"The run id {run.id!r} was used for another message. Use a new one.")


def _needs_work(clerk: Clerk, run: RunRow) -> bool:
    if run.status == "waiting":
        for call in clerk.book.calls_of(run, run.steps):
            clerk.lapse(call)
        return run.due_at is not None
    return run.status == "failed" or (run.status == "running" and not _is_held(clerk, run))


def _is_held(clerk: Clerk, run: RunRow) -> bool:
    return run.owner is not None and (run.due_at or 0) >= clerk.book.now


def _clear_the_way(clerk: Clerk, run_id: str) -> None:
    book = clerk.book
    if book.conversation.run_id is None:
        return
    last = book.run(book.conversation.run_id)
    if _is_held(clerk, last):
        raise Conflict(
            f"The conversation is busy with run {last.id}. Try again when that one ends; "
            f"if its process died, that is in {(last.due_at or 0) - book.now:.0f} s."
        )
    if last.owner and last.id != run_id:
        interrupt(clerk, last, "failed", "The process that ran it stopped.", "lease")
    elif last.owner:
        # The calls' leases end with the run's, or the former owner could still record one on time.
        for call in book.calls_of(last, last.steps):
            if call.state == "running" and call.owner == last.owner:
                call.lease_until = 0.0
                book.save_call(call)
