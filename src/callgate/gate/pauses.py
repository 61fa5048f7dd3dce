"""Pausing tools, in every process at once. `decide` reads the pauses from the ledger for each call."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from callgate.errors import ConfigError, Conflict, NotPermitted, did_you_mean
from callgate.gate.approvals import checked_reason
from callgate.gate.catalogue import Catalogue
from callgate.gate.runtime import Runtime
from callgate.gate.states import Door
from callgate.gate.transitions import update_status
from callgate.ledger import ConversationKey, LedgerState, Needs
from callgate.ledger.rows import PauseRow, RunRow, new_id
from callgate.policy.entries import Names, read_names
from callgate.user import User, check_name


async def pause(
    runtime: Runtime,
    tools: Names,
    by: User,
    reason: str | None,
    *,
    everywhere: bool,
    catalogues: Sequence[Catalogue] = (),
) -> None:
    """Pause tools for `by`'s tenant, or with `everywhere` for all tenants. Pausing again renews the reason.

    `catalogues` are those of all gates of a service, any of which may have the tools.
    """
    patterns, reason = _patterns(tools), checked_reason(reason)
    _check_spelling(catalogues or [runtime.catalogue], patterns)

    def add(state: LedgerState, run: RunRow) -> None:
        own = {each.tools: each for each in state.pauses if each.everywhere == everywhere}
        for pattern in patterns:
            if pattern in own:
                own[pattern].paused_by, own[pattern].reason = by.id, reason
            else:
                state.added.append(PauseRow(int(everywhere), run.tenant, pattern, by.id, state.now, reason))
            state.record(run, "pause", "paused", tool=pattern, rule=_scope(everywhere), approver=by.id, reason=reason)

    await _change(runtime, by, add)


async def unpause(
    runtime: Runtime, tools: Names, by: User, *, everywhere: bool, catalogues: Sequence[Catalogue] = ()
) -> None:
    """Lift those of the tenant's pauses, or with `everywhere` of those for all tenants, that these names cover."""
    patterns = _patterns(tools)

    def lift(state: LedgerState, run: RunRow) -> None:
        own = [each for each in state.pauses if each.everywhere == everywhere]
        lifted = [each for each in own if _is_named(each, patterns)]
        for other in own:
            if other not in lifted and any(map(other.covers, patterns)):
                raise Conflict(f"The pause of {other.tools!r} covers that too. Unpause {other.tools!r} as a whole.")
        for other in state.pauses if not lifted else ():
            if other.everywhere and (_is_named(other, patterns) or any(map(other.covers, patterns))):
                raise NotPermitted(f"{other.tools!r} is paused for all tenants, so only staff can unpause it.")
        if not lifted:
            _check_spelling(catalogues or [runtime.catalogue], patterns)
        for each in lifted:
            state.removed.append(each)
            state.record(run, "pause", "unpaused", tool=each.tools, rule=_scope(everywhere), approver=by.id)
        state.is_discarded = not lifted

    await _change(runtime, by, lift)


def _patterns(tools: Names) -> Sequence[str]:
    return [check_name("A tool's name", name) for name in dict.fromkeys(read_names("tools", tools))]


def _check_spelling(catalogues: Sequence[Catalogue], patterns: Sequence[str]) -> None:
    """Refuse a name that matches none of the tools, if there are any."""
    known = [name for catalogue in catalogues for name in catalogue.now().tools]
    for pattern in patterns if known else ():
        if not (any(fnmatchcase(name, pattern) for name in known) or any(c.may_offer(pattern) for c in catalogues)):
            raise ConfigError(f"No tool matches {pattern!r}, so nothing has changed.{did_you_mean(pattern, known)}")


def _is_named(pause: PauseRow, patterns: Sequence[str]) -> bool:
    return any(pattern == pause.tools or fnmatchcase(pause.tools, pattern) for pattern in patterns)


def _scope(everywhere: bool) -> str:
    return "all tenants" if everywhere else "tenant"


async def _change(runtime: Runtime, by: User, change: Callable[[LedgerState, RunRow], None]) -> None:
    """Change the pauses in a run of the operator's own, which holds the audit events."""
    run_id = new_id("run")

    def work(state: LedgerState) -> None:
        update_status(state, run := state.add_run(run_id, by, str(Door.CALL)))
        change(state, run)

    await runtime.transact(ConversationKey.of(by, None), Needs(pauses=True, changes_pauses=True), work, durable=True)
