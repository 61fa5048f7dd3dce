"""A run's part in the gate's transactions: its lease, its steps, and the messages that an agent keeps."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from callgate.errors import Conflict
from callgate.gate.views import plus_usage
from callgate.jsontext import dumps
from callgate.ledger import LedgerState
from callgate.ledger.leases import Lease
from callgate.ledger.rows import MessageRow, RunRow, TokensRow, new_id
from callgate.models import CODECS, Usage
from callgate.models.wire import Api, Reply


class LeaseLost(Conflict):
    """The run was cancelled, or another process has taken it over."""

    def __init__(self, lease: Lease) -> None:
        super().__init__(f"Run {lease.run_id} is no longer this process's.")


class Progress(NamedTuple):
    """What an agent's run has done since its last transaction. The next one stores it."""

    seconds: float
    failures: int
    messages: Sequence[MessageRow]
    usage: Usage | None
    """What requests other than the run's steps have cost, such as those for summaries."""


class StoredReply(NamedTuple):
    """How an agent keeps a reply in the conversation's history."""

    before: Sequence[MessageRow]
    """The messages that are stored only with the reply."""
    message: MessageRow
    """It gets its items once the calls' ids are known."""
    prefix: str | None
    """The model, instructions and tools of the request that the reply answers."""
    offered: str | None


def renew_lease(state: LedgerState, lease: Lease) -> RunRow | None:
    """Return the lease's run and extend the lease; or return None if it no longer holds the run."""
    run = state.run(lease.run_id or "")
    if run.owner != lease.owner:
        return None
    if (run.due_at or 0) < state.now + 0.75 * lease.seconds:  # Each renewal rewrites an index.
        run.due_at = state.now + lease.seconds
    return run


def save_progress(state: LedgerState, run: RunRow, progress: Progress) -> None:
    run.seconds, run.failures = progress.seconds, progress.failures
    state.add_messages(*progress.messages)
    if progress.usage:
        run.usage = plus_usage(run.usage, progress.usage)


def count_step(state: LedgerState, run: RunRow, reply: Reply) -> None:
    run.steps += 1
    count_tokens(state, run, reply.model, reply.usage)


def count_tokens(state: LedgerState, run: RunRow, model: str, usage: Usage) -> None:
    """Add one request's tokens to its run, and to the record that quotas and reports read."""
    run.usage = plus_usage(run.usage, usage)
    if usage.total_tokens:
        tokens = usage.input_tokens, usage.output_tokens, usage.cached_tokens
        state.added.append(TokensRow(run.tenant, run.user_id, state.now, new_id("use"), run.id, model, *tokens))


def store_reply(state: LedgerState, run: RunRow, reply: Reply, stored: StoredReply, provider_ids: list[str]) -> None:
    """Add a reply to the history, with the ids that its calls have in the ledger."""
    conversation, message = state.conversation, stored.message
    conversation.prefix, conversation.offered = stored.prefix, stored.offered or conversation.offered
    if reply.items:
        message.items = dumps(CODECS[cast(Api, message.api)].history_items(reply, provider_ids))[1:-1]
        message.step, message.calls, message.usage = run.steps, len(provider_ids), plus_usage(None, reply.usage)
        state.add_messages(*stored.before, message)
