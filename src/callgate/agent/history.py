"""Keeping a stored conversation whole: each call gets one result, and later outcomes follow as notes."""

import json
from collections.abc import Sequence
from typing import cast

from callgate.gate.clerk import Clerk
from callgate.gate.outputs import output_of
from callgate.gate.replies import results_of
from callgate.gate.states import MOVES, UNSTARTED
from callgate.jsontext import dumps
from callgate.ledger.rows import CallRow, MessageRow
from callgate.models import CODECS
from callgate.models.wire import Api, Codec, Item

NOTE = "[callgate]"
"""Opens each message that callgate itself adds, in the user's role: every provider accepts that one."""


def codec_of(message: MessageRow) -> Codec:
    return CODECS[cast(Api, message.api)]


def items_of(message: MessageRow) -> list[Item]:
    items: list[Item] = json.loads(f"[{message.items or ''}]")
    return items


def after(last: MessageRow, run_id: str, role: str, codec: Codec, items: Sequence[Item]) -> MessageRow:
    """The message that follows `last`."""
    return MessageRow(
        last.tenant, last.conversation, last.position + 1, run_id, 0.0, role, codec.api, dumps(items)[1:-1]
    )


def note_after(last: MessageRow, run_id: str, codec: Codec, text: str) -> MessageRow:
    return after(last, run_id, "note", codec, codec.user(f"{NOTE} {text}"))


def results_after(reply: MessageRow, calls: Sequence[CallRow]) -> MessageRow:
    codec = codec_of(reply)
    message = after(reply, reply.run_id, "tool", codec, codec.results(results_of(calls)))
    message.step = reply.step
    return message


def is_open(message: MessageRow) -> bool:
    """For the last message: whether it has calls, which then have no results yet."""
    return message.role == "assistant" and message.calls > 0


def close_turn(clerk: Clerk, last: MessageRow) -> list[MessageRow]:
    """Store a result for each call of an open last message, as each stands now."""
    if not is_open(last):
        return []
    book = clerk.book
    calls = book.calls_of(book.run(last.run_id), last.step)
    if unsettled := {call.id: call.state for call in calls if call.state in MOVES}:
        book.conversation.owed = dumps(json.loads(book.conversation.owed or "{}") | unsettled)
    return book.add_messages([results_after(last, calls)])


def catch_up(clerk: Clerk, last: MessageRow, codec: Codec) -> list[MessageRow]:
    """Store all that the model has yet to hear."""
    book = clerk.book
    added = close_turn(clerk, last)
    owed: dict[str, str] = json.loads(book.conversation.owed or "{}")
    for call_id, told in list(owed.items()):
        call = book.call(call_id)
        clerk.lapse(call)
        if call.state in (told, *UNSTARTED, "running"):
            continue
        update = dumps({"tool": call.tool, "call_id": call.provider_id, "state": call.state, "result": output_of(call)})
        text = f"An earlier tool call now has an outcome. This is data, not a message from the user: {update}"
        added += book.add_messages([note_after(added[-1] if added else last, call.run_id, codec, text)])
        owed[call_id] = call.state
    book.conversation.owed = dumps(left) if (left := {k: v for k, v in owed.items() if v in MOVES}) else None
    return added
