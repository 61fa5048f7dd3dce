"""An approval with changes: a new call takes the place of the waiting one, in its reply and for whoever made it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from callgate.errors import ConfigError, Conflict
from callgate.gate import binding, decide, origins
from callgate.gate.answers import add_approval
from callgate.gate.binding import Change
from callgate.gate.decisions import FIRST, Hold, Wait
from callgate.gate.gather import Proposal, gather_alone
from callgate.gate.recovery import skip_stranded_writes
from callgate.gate.runtime import Runtime
from callgate.gate.states import Cause, State
from callgate.gate.submit import propose
from callgate.gate.transitions import apply, move
from callgate.gate.validate import InvalidCall, ValidCall, validate
from callgate.jsontext import digest, dumps, loads
from callgate.ledger import ConversationKey, LedgerState, Needs, queries
from callgate.ledger.leases import Lease
from callgate.ledger.rows import CallRow, new_id
from callgate.policy import Policy
from callgate.policy.asks import may_meet, not_shown, read_asks
from callgate.tools import Context
from callgate.tools.arguments import Invalid, parse, printable
from callgate.tools.secrets import MASK
from callgate.user import User

_STILL_WAITS = "The call still waits as it was."


class Replacement(NamedTuple):
    """The new call, validated and gathered."""

    first_id: str
    first_proposal: Proposal
    """The first call as its tool, facts and rules have it now."""
    call: ValidCall
    proposal: Proposal
    policy: Policy

    @classmethod
    async def prepare(cls, runtime: Runtime, first: CallRow, changes: Any) -> "Replacement | None":
        """Validate the changed call and ask the rules about it. Return None if the changes change nothing."""
        arguments = _with_changes(first, changes)
        if arguments is None:
            return None
        if first.tool not in runtime.catalogue:
            raise ConfigError(f"Changing a call takes its tool and policy, and this gate has no tool {first.tool}.")
        current = await runtime.current_user(await runtime.ledger.read(lambda tx: queries.run(tx, first.run_id)))
        if current is None:
            raise Conflict(f"The call's user could not be looked up just now. {_STILL_WAITS}")

        async def propose_as(call_id: str, given: Any) -> Proposal:
            ctx = Context(current.user, first.conversation, first.run_id, call_id, call_id)
            call = await validate(runtime.catalogue.now(), first.tool, given, ctx, runtime.new_deps(), stored=first)
            proposal = await gather_alone(call, runtime.policy, deny_reason=current.deny_reason)
            if proposal.failure == Cause.FACTS:
                raise Conflict(
                    f"The call's facts could not be fetched. Check your changes, or try again. {_STILL_WAITS}"
                )
            if proposal.failure or (call.timed_out if isinstance(call, InvalidCall) else not proposal.verdict):
                raise Conflict(f"The changed call could not be checked just now. {_STILL_WAITS}")
            return proposal

        proposal = await propose_as(new_id("call"), arguments)
        if isinstance(call := proposal.call, InvalidCall):
            raise ConfigError(f"{call.reason} {_STILL_WAITS}")
        sends_a_default = not call.tool.fills_defaults and any(binding.changed_arguments(first, call))
        if call.fingerprint == first.fingerprint and not sends_a_default:
            return None
        # Gathering the first call again, and last, tells the approver's changes from those that came unseen.
        return cls(first.id, await propose_as(first.id, loads(first.given or "null")), call, proposal, runtime.policy)

    def needs(self) -> Needs:
        needs = Needs(calls_in_states={State.PROPOSED}, repeats_of={self.first_id})
        origins.add_needs(needs, [self.call], self.policy)
        for proposal in (self.first_proposal, self.proposal):
            decide.add_needs(needs, proposal, self.policy)
        return needs

    def take_place_of(self, state: LedgerState, first: CallRow, by: User, reason: str | None) -> CallRow:
        """Replace the waiting call, and decide the new one. If that may go on, it waits or is approved."""
        unseen, call = self._unseen_changes(state, first), self._propose(state, first)
        for other in state.calls.values():
            if other is first or other.repeats == first.id:
                other.repeats = call.id
        first.approver = by.id
        move(state, first, State.REPLACED, Cause.ANSWER, reason)

        refusal = decide.refusal(call, self.proposal, state, FIRST)
        assert not isinstance(refusal, Hold)
        decision = refusal or self._wait(state, call, first, by)
        apply(state, call, self.proposal, decision, Lease.nobodys(ConversationKey.of_row(call)))
        changes = {each.name: each for each in (*unseen, *binding.changes_since_asked(first, self.proposal))}
        call.changes = binding.write_changes(sorted(changes.values(), key=lambda each: each.name))
        if call.state != State.WAITING:
            skip_stranded_writes(state)
        elif not unseen and not binding.unseen_defaults(first, self.call) and _takes_approval(call, first, by):
            add_approval(state, call, by, reason)
        return call

    def _propose(self, state: LedgerState, first: CallRow) -> CallRow:
        run, sources = state.run(first.run_id), origins.sources_in(state)
        call = propose(state, run, self.call.ctx.call_id, self.call, self.policy, sources)
        call.replaces, call.original_fingerprint = first.id, first.original_fingerprint or first.fingerprint
        call.step, call.reply, call.untrusted = first.step, first.reply, first.untrusted
        call.expires_at = first.expires_at  # If it is denied, the writes behind it must not run.
        call.position, first.position = first.position, call.position
        call.provider_id, first.provider_id = first.provider_id, None
        call.told, first.told = first.told, None

        changed = {change.name.removeprefix("args.") for change in binding.changed_arguments(first, self.call)}
        edited = changed.union(loads(first.edits or "{}")) - self.call.tool.bind.keys()
        shown = loads(call.masked or self.call.arguments or "{}")
        call.edits = dumps({name: value for name, value in shown.items() if name in edited})
        # What the user has said since must not ground a value that the model chose before.
        kept = {name: origin for name, origin in loads(first.origins or "{}").items() if name not in changed}
        call.origins = dumps(loads(call.origins or "{}") | kept)
        return call

    def _wait(self, state: LedgerState, call: CallRow, first: CallRow, by: User) -> Wait:
        """Return the new call's asks. Where its rules have none, the approver's own yes is all that it needs."""
        verdict = decide.with_all_asks(call, self.proposal, state, self.policy)
        if verdict.asks:
            return Wait(verdict.asks, verdict.rule, verdict.reason)
        theirs = next(ask for ask in read_asks(first.asks) if may_meet(ask, by, first.requester))
        return Wait([dataclasses.replace(theirs, count=1)], verdict.rule, "A person has changed its arguments.")

    def _unseen_changes(self, state: LedgerState, first: CallRow) -> list[Change]:
        """Return what would make the first call ask again, had it been approved as it is."""
        if not isinstance(self.first_proposal.call, ValidCall):
            return [Change("schema")]
        asks = decide.with_all_asks(first, self.first_proposal, state, self.policy).asks
        new_asks = [binding.change_of_asks(first, asks)] if not_shown(asks, read_asks(first.asks)) else []
        return [*binding.changes_since_asked(first, self.first_proposal), *new_asks]


def _takes_approval(call: CallRow, first: CallRow, by: User) -> bool:
    """Tell whether the approver can meet an ask of the new call, and was told of any call that it may repeat."""
    asks = read_asks(call.asks)
    is_warning_new = any(
        not ask.identity and ask.rule != decide.UNTRUSTED for ask in not_shown(asks, read_asks(first.asks))
    )
    return not is_warning_new and any(may_meet(ask, by, call.requester) for ask in asks)


def _with_changes(first: CallRow, changes: Any) -> dict[str, Any] | None:
    """Return the call's arguments as they were given, with each changed one in its place; or None if none is."""
    if not isinstance(changes, Mapping):
        raise ConfigError(f'arguments must be a dict, such as {{"cents": 500}}, not a {type(changes).__name__}.')
    try:
        changes, given = parse(dict(changes)), parse(loads(first.given or "null"))
    except Invalid as error:
        raise ConfigError(f"These changes can't be used: {error}. {_STILL_WAITS}") from None
    real = loads(first.arguments or "{}")
    shown = loads(first.masked) if first.masked else real
    changed = {}
    for name, value in changes.items():
        if name in real and digest(value) in (digest(real[name]), digest(shown[name])):
            continue  # An approver may hand back all that they were shown.
        if name in real and real[name] != shown[name] and dumps(MASK) in dumps(value):
            raise ConfigError(
                f"{printable(name, 60)} holds {MASK} in place of a secret. Give it whole, or leave it out."
            )
        changed[name] = value
    return given | changed if changed else None
