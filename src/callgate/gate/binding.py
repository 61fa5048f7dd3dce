"""What an approval binds beside its asks: the arguments, the meaning of the tool's schema, and the facts shown.

Nothing here does I/O.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from callgate.gate.gather import Proposal
from callgate.gate.validate import ValidCall
from callgate.jsontext import digest, dumps, loads
from callgate.ledger.rows import CallRow
from callgate.policy.asks import Ask, read_asks
from callgate.tools import stored_defaults
from callgate.tools.summary import Path, look_up


@dataclass(frozen=True, slots=True)
class Change:
    """One way in which a call differs from what approvers were shown before. Secret values are masked."""

    name: str
    """`args.NAME`, `facts.NAME`, `summary`, `schema`, `asks`, or `deps` for a bound value that is never stored."""
    before: Any = None
    after: Any = None


def bound_facts(call: CallRow, proposal: Proposal) -> str | None:
    """Return the stored form of the facts that approving this proposal would bind."""
    return dumps([[path, _digest(call, proposal, path)] for path in paths]) if (paths := _paths(proposal)) else None


def changes_since_asked(call: CallRow, proposal: Proposal) -> list[Change]:
    """Return how a valid proposal differs from what its call's approvers were shown."""
    valid = proposal.call
    assert isinstance(valid, ValidCall)
    changes = [Change("schema")] if call.definition != valid.tool.meaning else []
    if call.fingerprint != valid.fingerprint:
        changes += list(changed_arguments(call, valid)) or [Change("deps")]
    elif unseen := unseen_defaults(call, valid):
        changes += [change for change in changed_arguments(call, valid) if change.name.removeprefix("args.") in unseen]
    return changes + list(changed_facts(call, proposal))


def unseen_defaults(call: CallRow, valid: ValidCall) -> set[str]:
    """Return the arguments in which a factory has made a value that the stored call doesn't have."""
    return stored_defaults.unseen(valid.values, loads(call.arguments or "{}")) - valid.tool.from_deps


def changed_arguments(call: CallRow, valid: ValidCall) -> Iterator[Change]:
    before, after = loads(call.arguments or "{}"), loads(valid.arguments or "{}")
    shown = loads(call.masked) if call.masked else before, loads(valid.masked) if valid.masked else after
    for name in before | after:
        is_same = name in before and name in after and digest(before[name]) == digest(after[name])
        if not is_same and not valid.tool.binds_an_id(name):
            yield Change(f"args.{name}", *(values.get(name) for values in shown))


def changed_facts(call: CallRow, proposal: Proposal) -> Iterator[Change]:
    """Yield each bound fact that differs, and the summary if an attribute of the user's in it does."""
    bound = {tuple(path): stored for path, stored in loads(call.bound_facts or "[]")}
    changed = [path for path, stored in bound.items() if stored != _digest(call, proposal, path)]
    unbound = (path for path in _paths(proposal) if not any(path[: end + 1] in bound for end in range(len(path))))
    shown = {"facts": loads(call.facts or "{}")}, {"facts": shown_facts(proposal)}
    for path in (*changed, *unbound):
        if path[0] == "facts":
            yield Change(".".join(path), *(look_up(values, path) for values in shown))
    if any(path[0] == "user" for path in changed):
        yield Change("summary", call.summary, shown_summary(proposal))


def change_of_asks(call: CallRow, asks: Sequence[Ask]) -> Change:
    return Change("asks", [ask.rule for ask in read_asks(call.asks)], [ask.rule for ask in asks])


def shown_summary(proposal: Proposal, *, for_approver: bool = True) -> str | None:
    if not (given := proposal.given) or not isinstance(valid := proposal.call, ValidCall):
        return None
    return valid.tool.summarise(valid.values, given.facts, valid.ctx.user, for_approver=for_approver)


def shown_facts(proposal: Proposal) -> Any:
    """Return a proposal's facts as an approver sees them, or None if it has none."""
    given = proposal.given
    return given and given.tool.fact_secrets.mask(given.facts, for_approver=True)


def read_changes(stored: str | None) -> list[Change]:
    return [Change(*change) for change in loads(stored)] if stored else []


def write_changes(changes: Sequence[Change]) -> str | None:
    return dumps([[change.name, change.before, change.after] for change in changes]) if changes else None


def _paths(proposal: Proposal) -> list[Path]:
    """Return the facts and the user's attributes that the summary names, or all facts where there is no summary."""
    if not (given := proposal.given):
        return []
    if not (summary := given.tool.summary):
        return [("facts", name) for name in given.facts or ()]
    named = [*(("facts", *path) for path in summary.fact_paths), *(("user", *path) for path in summary.user_paths)]
    return list(dict.fromkeys(named))


def _digest(call: CallRow, proposal: Proposal, path: Path) -> str:
    """Digest the value itself, since one that is masked can change too."""
    given = proposal.given
    return digest([call.run_id, look_up(given and {"facts": given.facts, "user": given.user.as_dict()}, path)])
