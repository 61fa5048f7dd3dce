"""The doors for a caller with a loop of its own: one call, or the calls of one provider reply."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from callgate.errors import ConfigError, Conflict
from callgate.gate.admit import approved_twin, propose
from callgate.gate.batch import Batch
from callgate.gate.clerk import Clerk
from callgate.gate.core import Core, Place
from callgate.gate.replies import record_reply, results_of
from callgate.gate.views import Call, call_view
from callgate.jsontext import digest
from callgate.ledger.rows import CallRow, RunRow, new_id
from callgate.models import CODECS, api_of
from callgate.models.wire import Item, Reply
from callgate.user import User, check_name


@dataclass(frozen=True, slots=True)
class Handled:
    """What `Gate.handle` made of one reply."""

    items: list[Item]
    """The reply and one result for each of its calls, to append to the history."""
    calls: list[Call]
    """Empty when the reply is the model's answer."""
    text: str
    run_id: str

    @property
    def waiting(self) -> list[Call]:
        return [call for call in self.calls if call.state == "waiting"]


async def call(
    core: Core, name: str, arguments: Any, user: User, place: Place, run_id: str | None, ref: str | None
) -> Call:
    is_new = run_id is None and ref is None
    # With a `ref`, ids derive from it, so that asking again finds the same rows.
    stem = ref and digest([*place, check_name("ref", ref), str(name), _as_text(arguments)])
    call_id = f"call_{stem}" if stem else new_id("call")
    run_id = check_name("run_id", run_id) if run_id is not None else f"run_{stem}" if stem else new_id("run")

    def opening(clerk: Clerk) -> list[CallRow]:
        book = clerk.book
        if ref and (found := book.find_call(call_id)):
            return _with_adopted(clerk, [found])
        twin = approved_twin(clerk, screened)
        if twin and not ref:
            book.act_as(twin.run_id, user)
            return [twin]
        run = book.add_run(run_id, user, "call") if is_new else _join(clerk, run_id, user, "call")
        proposed = propose(clerk, run, call_id, screened)
        if twin:
            _adopt(clerk, proposed, twin)
        return _with_adopted(clerk, [proposed])

    with core.ledger.leases.hold(place.tenant, place.conversation) as lease:
        batch = Batch(core, place, user, lease, core.catalogue.now(), patient=bool(ref), sync_taint=bool(ref))
        screened = batch.screen(call_id, run_id, name, arguments)
        return call_view((await batch.run(opening))[0])


async def handle(core: Core, response: Any, user: User, place: Place, run_id: str | None) -> Handled:
    body = _as_dict(response)
    codec = CODECS[api_of(body)]
    reply = codec.decode(body)
    stem = digest([*place, reply.id, reply.text, [[c.id, c.name, _as_text(c.arguments)] for c in reply.calls]])
    ids = [f"call_{stem[:28]}{index:04x}" for index in range(len(reply.calls))]
    run_id = await core.write(place, lambda clerk: _run_for(clerk, reply, ids, user, run_id).id)
    if not ids:
        return Handled(codec.replay(reply, []), [], reply.text, run_id)

    def opening(clerk: Clerk) -> list[CallRow]:
        book = clerk.book
        if book.find_call(ids[0]):
            return _with_adopted(clerk, [book.call(call_id) for call_id in ids])
        run = _join(clerk, run_id, user, "loop")
        run.text = None
        twins = [approved_twin(clerk, batch.screened[call_id]) for call_id in ids]
        calls = record_reply(clerk, run, reply, {call_id: batch.screened[call_id] for call_id in ids})
        for proposed, twin in zip(calls, twins, strict=True):
            if twin and proposed.state == "proposed":
                _adopt(clerk, proposed, twin)
        return _with_adopted(clerk, calls)

    with core.ledger.leases.hold(place.tenant, place.conversation) as lease:
        batch = Batch(core, place, user, lease, core.catalogue.now(), patient=True, sync_taint=True)
        for call_id, wire in zip(ids, reply.calls, strict=True):
            batch.screen(call_id, run_id, batch.catalogue.own_name(wire.name), wire.arguments)
        found = {call.id: call for call in await batch.run(opening)}
    own = [found[call_id] for call_id in ids]
    answers = [found[call.repeats or ""] if call.rule == "approval" else call for call in own]
    provider_ids = [call.provider_id or "" for call in own]
    items = codec.replay(reply, provider_ids)
    if items:
        items += codec.results(results_of(answers, provider_ids))
    return Handled(items, [call_view(call) for call in answers], reply.text, run_id)


def _run_for(clerk: Clerk, reply: Reply, ids: Sequence[str], user: User, run_id: str | None) -> RunRow:
    """The run that a reply belongs to. A reply without calls ends it."""
    book = clerk.book
    if ids and (seen := book.find_call(ids[0])):
        return book.run(seen.run_id)
    if run_id is None:
        last = book.run(book.conversation.run_id) if book.conversation.run_id else None
        goes_on = last and last.door == "loop" and last.status != "stopped"
        same_answer = last and not ids and last.text == reply.text
        run_id = last.id if last and goes_on and (last.text is None or same_answer) else new_id("run")
    run = _join(clerk, check_name("run_id", run_id), user, "loop")
    if not (book.conversation.run_id and book.run(book.conversation.run_id).owner):
        book.conversation.run_id = run.id
    if not ids and run.text != reply.text:
        record_reply(clerk, run, reply, {})
        run.text = reply.text
        clerk.sum_up(run)
    return run


def _join(clerk: Clerk, run_id: str, user: User, door: str) -> RunRow:
    run = clerk.book.find_run(run_id) or clerk.book.add_run(run_id, user, door)
    if run.door == "agent":
        raise Conflict(f"Run {run_id!r} belongs to an agent. Use another run_id.")
    if run.status == "stopped":
        raise Conflict(f"Run {run_id!r} was cancelled. Use another run_id.")
    clerk.book.act_as(run_id, user)
    return run


def _adopt(clerk: Clerk, proposed: CallRow, approved: CallRow) -> None:
    proposed.repeats, proposed.output = approved.id, f"This ran as the approved call {approved.id}."
    clerk.move(proposed, "repeat", f"It asks again for {approved.id}, which is approved.", rule="approval")


def _with_adopted(clerk: Clerk, calls: Iterable[CallRow]) -> list[CallRow]:
    """The calls, each after the approved one that runs in its place."""
    found: dict[str, CallRow] = {}
    for own in calls:
        if own.rule == "approval" and own.repeats:
            found[own.repeats] = clerk.book.call(own.repeats)
        found[own.id] = own
    return list(found.values())


def _as_text(arguments: Any) -> str:
    try:
        return arguments if isinstance(arguments, str) else digest(arguments)
    except (TypeError, ValueError, RecursionError):
        return ""  # Not JSON, so it will be refused.


def _as_dict(response: Any) -> Item:
    if hasattr(response, "model_dump"):
        response = response.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    if not isinstance(response, dict):
        raise ConfigError(
            f"handle() takes a provider's whole response: the SDK's object or a dict, not a {type(response).__name__}."
        )
    return response
