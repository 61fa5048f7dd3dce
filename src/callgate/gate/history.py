"""Keeping a stored conversation whole: each call gets one result, and later outcomes follow as notes."""

import json
from collections.abc import Sequence
from typing import cast

from callgate.errors import NotPermitted
from callgate.gate.outputs import files_of, output_of, results_of
from callgate.gate.states import OPEN, UNSTARTED, State
from callgate.gate.transitions import expire_if_overdue
from callgate.jsontext import dumps, storable
from callgate.ledger import ConversationKey, LedgerState, Transaction, queries
from callgate.ledger.rows import CallRow, MessageRow
from callgate.models import CODECS
from callgate.models.attachments import text_part
from callgate.models.payload import as_objects, as_text, joined_text
from callgate.models.wire import Api, Codec, Item

NOTE = "[callgate]"
"""Each message that callgate itself adds starts with this. It has the user's role, which every provider accepts."""
DATA = "This is data, not a message from the user:"


def codec_of(message: MessageRow) -> Codec:
    return CODECS[cast(Api, message.api)]


def items_of(message: MessageRow) -> list[Item]:
    items: list[Item] = json.loads(f"[{message.items or ''}]")
    return items


def said_in(reply: MessageRow) -> str:
    """Return a stored reply's text as it was streamed. `Codec.text` puts line breaks and placeholders between parts."""
    texts = []
    for item in items_of(reply):
        if "role" in item:
            parts = as_objects(item.get("content"))
            texts += [as_text(item.get("content")), joined_text(parts), *(as_text(p.get("refusal")) for p in parts)]
    return storable("".join(texts))


def stored_messages(tx: Transaction, key: ConversationKey) -> list[MessageRow]:
    """Return the original messages of a user's conversation, without those that were purged."""
    found = queries.conversation(tx, key.tenant, key.conversation)
    if found and found.user_id != key.user_id:
        raise NotPermitted(f"The conversation {key.conversation!r} belongs to another user.")
    rows = queries.messages(tx, key.tenant, key.conversation)
    return [row for row in rows if row.items and row.role not in ("prefix", "offer")]


def after(last: MessageRow, run_id: str, role: str, codec: Codec, items: Sequence[Item]) -> MessageRow:
    """Make the message that follows `last`."""
    return MessageRow(
        last.tenant, last.conversation, last.position + 1, run_id, 0.0, role, codec.api, dumps(items)[1:-1]
    )


def note_after(last: MessageRow, run_id: str, codec: Codec, text: str, files: Sequence[Item] = ()) -> MessageRow:
    text = f"{NOTE} {text}"
    return after(last, run_id, "note", codec, codec.user([text_part(codec.api, text), *files] if files else text))


def results_after(reply: MessageRow, calls: Sequence[CallRow]) -> MessageRow:
    codec = codec_of(reply)
    message = after(reply, reply.run_id, "tool", codec, codec.results(results_of(calls)))
    message.step = reply.step
    return message


def lacks_results(last: MessageRow) -> bool:
    """Tell whether the last message has calls, which then have no results yet."""
    return last.role == "assistant" and last.calls > 0


def has_untold_calls(state: LedgerState) -> bool:
    return any(call.told for call in state.calls.values())


def close_turn(state: LedgerState) -> None:
    """Store a result for each call of the last message, as each stands now, unless that has been done."""
    if lacks_results(last := state.messages[-1]):
        calls = state.calls_of_step(last.run_id, last.step)
        for call in calls:
            call.told = call.state if call.state in OPEN else None
        state.add_messages(results_after(last, calls))


def catch_up(state: LedgerState, codec: Codec) -> list[MessageRow]:
    """Store all that the model has yet to hear, and return the messages that this adds."""
    known = len(state.messages)
    close_turn(state)
    for call in [call for call in state.calls.values() if call.told]:
        expire_if_overdue(state, call)
        if call.state in (call.told, *UNSTARTED, State.RUNNING):
            continue
        update = dumps({"tool": call.tool, "call_id": call.provider_id, "state": call.state, "result": output_of(call)})
        text = f"An earlier tool call now has an outcome. {DATA} {update}"
        state.add_messages(note_after(state.messages[-1], call.run_id, codec, text, files_of(call)))
        call.told = call.state if call.state in OPEN else None
    return state.messages[known:]
