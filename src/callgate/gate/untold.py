"""Telling a framework's model how a deferred call has ended, after that call has had its one result."""

import re

from callgate.gate.collecting import UNHEARD_SECONDS
from callgate.gate.history import DATA, NOTE
from callgate.gate.runtime import Runtime
from callgate.gate.states import OPEN, UNDER_WAY, UNSTARTED
from callgate.gate.transitions import expire_if_overdue
from callgate.gate.views import call_view
from callgate.jsontext import dumps
from callgate.ledger import ConversationKey, LedgerState, Needs
from callgate.ledger.rows import CallRow

_NOTE_LINE = re.compile(re.escape(NOTE) + r".*\n?")


async def record_told(runtime: Runtime, call: CallRow) -> None:
    """Remember the state in which the framework gets a call that was deferred, until it has had the outcome.

    A model that has not heard the outcome may ask for it with the same call, which must not write again.
    """
    if not call.deferred_until:
        return
    told = call.state if call.state in OPEN else None
    unheard_until = call.deferred_until + UNHEARD_SECONDS if told and call.effect == "write" else None

    def store(state: LedgerState) -> None:
        state.calls[call.id].told, state.calls[call.id].unheard_until = told, unheard_until

    if (told, unheard_until) != (call.told, call.unheard_until):
        await runtime.transact(ConversationKey.of_row(call), Needs(calls={call.id}), store)


async def take_notes(runtime: Runtime, key: ConversationKey) -> str:
    """Return a line for each outcome that a conversation's model has yet to hear. Each is returned once."""

    def take(state: LedgerState) -> str:
        notes = []
        for row in sorted((row for row in state.calls.values() if row.told), key=lambda row: row.started_at or 0):
            expire_if_overdue(state, row)
            if row.state not in (row.told, *UNSTARTED, *UNDER_WAY):
                row.told, call = row.state if row.state in OPEN else None, call_view(row)
                row.unheard_until = row.unheard_until if row.told else None
                outcome = {"tool": call.tool, "arguments": call.masked_arguments, "result": call.output}
                notes.append(f"{NOTE} An earlier tool call now has an outcome. {DATA} {dumps(outcome)}\n")
        return "".join(notes)

    return await runtime.transact(key, Needs(untold_calls=True), take)


def without_notes(message: str) -> str:
    """Return a user's message without callgate's notes, whose values must not count as the user's own."""
    return _NOTE_LINE.sub("", message)
