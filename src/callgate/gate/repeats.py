"""Finding the earlier call that a call repeats, or may repeat. Nothing here does I/O or changes anything."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from callgate.gate.likeness import are_alike
from callgate.gate.states import UNDER_WAY, State
from callgate.gate.validate import ValidCall
from callgate.jsontext import loads
from callgate.ledger import LedgerState, Needs
from callgate.ledger.rows import CallRow
from callgate.ledger.state import KEY_HOLDING_STATES
from callgate.tools.arguments import Invalid, parse
from callgate.tools.function import FunctionTool
from callgate.tools.values import Values, stable_values

_ENDED = (State.DONE, State.NO_EFFECT, State.REJECTED)
"""An equal write in the same run repeats a call in one of these states."""


def add_needs(needs: Needs, call: ValidCall) -> None:
    """Add all that `first_of` and `doubts` will read from the ledger."""
    needs.open_fingerprints.add(call.fingerprint)
    needs.deferred_like.setdefault((call.name, call.tool.meaning), set()).add(call.fingerprint)
    if call.effect == "write":
        needs.unknown_of_tools.add(call.name)
        needs.queued_fingerprints.add(call.fingerprint)
        needs.unheard_fingerprints.add(call.fingerprint)
        if not call.tool.repeatable:
            needs.run_fingerprints.add((call.ctx.run_id, call.fingerprint))
            needs.writes_of_other_definitions.add((call.ctx.run_id, call.name, call.tool.meaning))
            if (call.tool.from_deps or _has_factories(call)) and call.arguments and call.given:
                needs.writes_with_arguments.add((call.ctx.run_id, call.name, call.arguments, call.given))
    if call.business_key and call.plain_key:
        needs.business_keys.add(call.business_key)
        needs.plain_keys.add(call.plain_key)


def first_of(call: CallRow, valid: ValidCall, state: LedgerState) -> CallRow | None:
    """Return the earlier call that this one would repeat, or that has its business key."""
    if holders := state.holders_of(call.business_key):
        return holders[0]
    is_write = valid.effect == "write"
    changed = [other for other in _of_other_definitions(valid, state) if is_same(other, valid)]
    if _has_factories(valid):
        changed += [other for other in state.calls_in(*_ENDED) if _got_the_same(other, valid)]
    alike = state.calls_with(call.fingerprint)
    equal = [*(each for each in alike if each.fingerprint == call.fingerprint or was_made_as(each, call)), *changed]
    in_run = [other for other in equal if other.run_id == call.run_id] if is_write and not valid.tool.repeatable else []
    if call.state == State.APPROVED:  # An equal open call came later. One that is done has succeeded late.
        return next((other for other in in_run if other.state == State.DONE), None)
    same_key = [other for other in state.calls_with(call.business_key) if other.business_key == call.business_key]
    for other in chain(equal, same_key):
        if other.state in (State.WAITING, State.APPROVED, State.DEFERRED, State.UNKNOWN):
            return other
        if other.state == State.RUNNING and is_write:
            return other
        if other.state == State.DONE and (other.unheard_until or 0) > state.now:
            return other
        if is_write and is_queued_before(other, call) and waits_for_approval(state, other.run_id):
            return other
    return next((other for other in in_run if other.state in _ENDED), None)


def doubts(call: CallRow, valid: ValidCall, state: LedgerState) -> Iterator[tuple[str, str]]:
    """Yield a label and a reason for each sign that this call may do again what an earlier one did."""
    if unknown := next((other for other in state.calls_in(State.UNKNOWN) if other.tool == call.tool), None):
        reason = f"An earlier {call.tool} call here ({unknown.id}) has an unknown outcome, and may have happened."
        yield "unknown", reason
    elif unknown := next((each for each in state.elsewhere if _is_unknown_and_alike(each, valid, state.now)), None):
        reason = f"The user made a similar call in another conversation ({unknown.id}). Its outcome is unknown."
        yield "unknown", reason

    for other in chain(state.calls_with(call.plain_key), state.elsewhere) if call.plain_key else ():
        if other.plain_key == call.plain_key and other.state in KEY_HOLDING_STATES:
            whose = f"an earlier call ({other.id})" if other.user_id == call.user_id else "another user's call"
            names = ", ".join(valid.tool.key)
            yield "similar key", f"Its key ({names}) equals that of {whose}, but for case, width, blanks or dashes."
            break

    if valid.effect == "write" and not valid.tool.repeatable and not valid.tool.key:
        done = [other for other in state.calls_in(State.DONE) if (other.run_id, other.tool) == (call.run_id, call.tool)]
        if purged := next((other for other in done if other.fingerprint is None), None):
            yield "purged", f"It may repeat an earlier call of its run ({purged.id}), whose arguments were purged."
        if twin := next((other for other in done if valid.tool.from_deps and _sent_the_same(other, valid)), None):
            yield "deps", f"An earlier call of its run ({twin.id}) differs only in a value that the application binds."


def is_same(other: CallRow, valid: ValidCall) -> bool:
    """Tell whether an earlier call of the tool asked for the same, even if the tool has had other parameters since."""
    if other.fingerprint == valid.fingerprint or _got_the_same(other, valid):
        return True
    return other.definition != valid.tool.meaning and _sent_the_same(other, valid) and _had_same_deps(other, valid)


def was_made_as(other: CallRow, call: CallRow) -> bool:
    """Tell whether `other` is what an approver made of a call like this one. An approver's own is not such a call."""
    return call.replaces is None and other.original_fingerprint == call.fingerprint


def are_of_one_reply(one: CallRow, other: CallRow) -> bool:
    return one.reply is not None and (one.run_id, one.reply) == (other.run_id, other.reply)


def is_queued_before(other: CallRow, call: CallRow) -> bool:
    """Tell whether `other` came in an earlier reply than `call`, and is still only proposed."""
    return other.state == State.PROPOSED and other.created_at < call.created_at and not are_of_one_reply(other, call)


def waits_for_approval(state: LedgerState, run_id: str) -> bool:
    """Tell whether a run has a call that waits for a person, or is approved and has yet to run."""
    return bool(state.open_counts[run_id, State.WAITING] or state.open_counts[run_id, State.APPROVED])


def _of_other_definitions(valid: ValidCall, state: LedgerState) -> list[CallRow]:
    """Return the tool's started or rejected calls from before it last changed, and those that were purged."""
    return [
        other
        for other in state.calls_in(*UNDER_WAY, State.UNKNOWN, *_ENDED)
        if other.tool == valid.name and other.definition != valid.tool.meaning
    ]


def _has_factories(valid: ValidCall) -> bool:
    return isinstance(valid.tool, FunctionTool) and valid.tool.has_factories


def _got_the_same(other: CallRow, valid: ValidCall) -> bool:
    """Tell whether two calls have equal values, where one may have been sent what a factory made for the other."""
    is_all_stored = not valid.tool.from_deps and not (isinstance(valid.values, Values) and valid.values.sent)
    return _has_factories(valid) and is_all_stored and (other.tool, other.arguments) == (valid.name, valid.arguments)


def _sent_the_same(other: CallRow, valid: ValidCall) -> bool:
    if not (other.given and other.arguments and valid.given):
        return False
    old, new = valid.tool.schema.with_defaults(loads(other.arguments)), valid.values
    with suppress(Invalid):  # Arguments at the size limit are stored cut short.
        return _agrees(parse(loads(other.given)), old, new) and _agrees(parse(loads(valid.given)), new, old)
    return False


def _had_same_deps(other: CallRow, valid: ValidCall) -> bool:
    """Tell whether an earlier call had today's values from `deps`, or none. Only its fingerprint covers them."""
    tool, stored = valid.tool, loads(other.arguments or "{}")
    bound = {name: valid.values.get(name) for name in tool.from_deps}
    return not bound or other.fingerprint in (tool.fingerprint(stored | bound), tool.fingerprint(stored))


def _agrees(sent: Any, own: Any, other: Any) -> bool:
    """Tell whether each value that one call sent is the other call's too. `own` is `sent` with its defaults."""
    if isinstance(sent, dict) and isinstance(own, dict) and isinstance(other, dict):
        # A null for a property that the other call lacks is how strict mode leaves it out.
        names = [name for name in sent if sent[name] is not None or (name in own and name in other)]
        if all(name in own for name in names):
            return all(name in other and _agrees(sent[name], own[name], other[name]) for name in names)
    if isinstance(sent, list) and isinstance(own, list) and isinstance(other, list):
        if len(sent) == len(own) == len(other):
            return all(map(_agrees, sent, own, other))
    return bool(own == other)


def _is_unknown_and_alike(other: CallRow, valid: ValidCall, now: float) -> bool:
    is_unknown = other.state == State.UNKNOWN or (other.state in UNDER_WAY and other.under_way_until < now)
    if not is_unknown or (other.tool, other.user_id) != (valid.name, valid.ctx.user.id):
        return False
    if other.business_key and valid.business_key:  # Their keys tell whether they are the same.
        return False
    chosen = {name: value for name, value in stable_values(valid.values).items() if name not in valid.tool.bind}
    return are_alike(loads(other.arguments or "{}"), chosen)
