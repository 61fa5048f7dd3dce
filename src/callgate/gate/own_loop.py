"""The door for a caller with a loop of its own: the calls of one provider reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from callgate.errors import ConfigError
from callgate.gate.admit import approved_twin
from callgate.gate.batch import Batch
from callgate.gate.clerk import Clerk
from callgate.gate.core import Core, Place
from callgate.gate.direct import adopt, as_text, join, with_adopted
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


async def handle(core: Core, response: Any, user: User, place: Place, run_id: str | None) -> Handled:
    body = _as_dict(response)
    codec = CODECS[api_of(body)]
    reply = codec.decode(body)
    stem = digest([*place, reply.id, reply.text, [[c.id, c.name, as_text(c.arguments)] for c in reply.calls]])
    ids = [f"call_{stem[:28]}{index:04x}" for index in range(len(reply.calls))]
    run_id = await core.write(place, lambda clerk: _run_for(clerk, reply, stem, ids, user, run_id).id)
    if not ids:
        return Handled(codec.replay(reply, []), [], reply.text, run_id)

    def opening(clerk: Clerk) -> list[CallRow]:
        book = clerk.book
        if book.find_call(ids[0]):
            return with_adopted(clerk, [book.call(call_id) for call_id in ids])
        run = join(clerk, run_id, user, "loop")
        run.text = None
        twins = [approved_twin(clerk, batch.screened[call_id]) for call_id in ids]
        calls = record_reply(clerk, run, reply, {call_id: batch.screened[call_id] for call_id in ids})
        for proposed, twin in zip(calls, twins, strict=True):
            if twin and proposed.state == "proposed":
                adopt(clerk, proposed, twin)
        return with_adopted(clerk, calls)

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


def _run_for(clerk: Clerk, reply: Reply, stem: str, ids: Sequence[str], user: User, run_id: str | None) -> RunRow:
    """The run that a reply belongs to. A reply without calls ends it."""
    book = clerk.book
    if ids and (seen := book.find_call(ids[0])):
        return book.run(seen.run_id)
    # An old answer that is handled again must not end a later run, whose writes could then repeat.
    if not ids and reply.id and (ended := book.run_ended_by(stem)) and run_id in (None, ended.id):
        return ended
    last = book.run(book.conversation.run_id) if book.conversation.run_id else None
    if run_id is None:
        goes_on = last and last.door == "loop" and last.status != "stopped"
        is_open = last and (last.text is None or (not ids and last.message_digest == stem))
        run_id = last.id if last and goes_on and is_open and not last.purged_at else new_id("run")
    run = join(clerk, check_name("run_id", run_id), user, "loop")
    if not (last and last.owner):
        book.conversation.run_id = run.id
    if not ids and (run.text is None or run.message_digest != stem):
        record_reply(clerk, run, reply, {})
        run.text, run.message_digest = reply.text, stem
        clerk.sum_up(run)
    return run


def _as_dict(response: Any) -> Item:
    if hasattr(response, "model_dump"):
        # Not in JSON mode, which would turn a NaN among the arguments into a null that passes.
        response = response.model_dump(by_alias=True, exclude_unset=True, warnings=False)
    if not isinstance(response, dict):
        raise ConfigError(
            f"handle() takes a provider's whole response: the SDK's object or a dict, not a {type(response).__name__}."
        )
    return response
