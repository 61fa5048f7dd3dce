"""The door for a framework, which hands over a reply's calls one by one, side by side, and again in a replay."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from callgate.gate import origins
from callgate.gate.doors import arguments_as_text, run_pipeline
from callgate.gate.preview import must_wait as submission_must_wait
from callgate.gate.repeats import are_of_one_reply
from callgate.gate.runtime import Runtime
from callgate.gate.states import UNSTARTED, Cause, Door, State
from callgate.gate.submit import PartOfReply, RequestedCall, Submission, stands_for
from callgate.gate.views import Call, call_view
from callgate.jsontext import digest
from callgate.ledger import ConversationKey, Transaction, queries
from callgate.ledger.rows import CallRow
from callgate.ledger.sources import MAX_ROWS
from callgate.user import User

_SAME_REPLY = "This repeats another call of the same reply, so it did not run again. See that call's answer."


class FrameworkReply(NamedTuple):
    """The reply that a call came in. It is the same when a checkpoint is replayed."""

    user: User
    key: ConversationKey
    run_id: str
    identity: Any
    """A JSON value that, with `step`, tells it from the run's other replies. Providers' call ids repeat."""
    step: int
    is_whole: bool
    untrusted: str | None = None
    """The source of outside content in the framework's history, such as an attachment or a provider's search."""
    said: Sequence[str] = ()
    """The texts in the framework's history that the user typed."""

    def call_id(self, provider_id: str | None, name: str, arguments: Any) -> str:
        stem = self._stem()
        return f"call_{stem[:16]}{digest([stem, provider_id, name, arguments_as_text(arguments)])[:16]}"

    def submission(
        self, provider_id: str | None, name: str, arguments: Any, *, runs_earlier_writes: bool
    ) -> Submission:
        reply_id = f"{self._stem()[:16]}.{self.step}"
        return Submission(
            user=self.user,
            door=Door.CALL,
            run_id=self.run_id,
            calls=[RequestedCall(self.call_id(provider_id, name, arguments), name, arguments)],
            reply=PartOfReply(
                id=reply_id,
                step=self.step,
                is_whole=self.is_whole,
                runs_earlier_writes=runs_earlier_writes,
                untrusted=self.untrusted,
                said={origins.message_id(self.key, text): text for text in self.said[-MAX_ROWS:]},
            ),
        )

    def _stem(self) -> str:
        return digest([*self.key, self.run_id, self.identity])


async def call(
    runtime: Runtime,
    reply: FrameworkReply,
    provider_id: str | None,
    name: str,
    arguments: Any,
    *,
    runs_earlier_writes: bool = True,
) -> tuple[Call, str]:
    """Take a call as far as it can go, and return it with the text for the model."""
    submission = reply.submission(provider_id, name, arguments, runs_earlier_writes=runs_earlier_writes)
    calls, _ = await run_pipeline(runtime, reply.key, submission)
    row = stands_for(calls[submission.calls[0].id], calls)
    answer = call_view(row)
    # A repeat quotes the first call's answer as it was then, which may have been that it waits.
    if row.cause == Cause.REPEAT and row.repeats and row.result is None:
        if are_of_one_reply(row, await runtime.ledger.read(lambda tx: queries.call(tx, row.repeats or ""))):
            return answer, _SAME_REPLY
    return answer, answer.output


async def must_wait(
    runtime: Runtime, reply: FrameworkReply, provider_id: str | None, name: str, arguments: Any
) -> bool:
    """Tell whether a call, or a write before it, waits for a person. Nothing runs, and only a wait is recorded."""
    submission = reply.submission(provider_id, name, arguments, runs_earlier_writes=True)
    return await submission_must_wait(runtime, reply.key, submission)


async def is_behind_a_write(
    runtime: Runtime, reply: FrameworkReply, provider_id: str | None, name: str, arguments: Any
) -> bool:
    """Tell whether a write is on record, and queued behind another of its reply that has not started."""

    def look(tx: Transaction) -> bool:
        own = tx.row(CallRow, "WHERE id = ?", reply.call_id(provider_id, name, arguments))
        if own and own.state == State.REPLACED:
            own = queries.call(tx, own.repeats or "")
        if own is None or own.state not in UNSTARTED:
            return False
        before = "WHERE run_id = ? AND reply = ? AND position < ? AND effect = 'write'"
        return any(other.state in UNSTARTED for other in tx.rows(CallRow, before, own.run_id, own.reply, own.position))

    return await runtime.ledger.read(look)
