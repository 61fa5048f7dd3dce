"""One answer to several calls: a page that shows each call first, and then one that gives each outcome."""

from typing import Any

from starlette.responses import Response

from callgate.errors import CallgateError, ConfigError, Conflict, LedgerError, NotFound
from callgate.gate.approvals import checked_reason
from callgate.gate.recovery import sweep
from callgate.ledger import Transaction
from callgate.service.console import answering
from callgate.service.console.answering import Answer
from callgate.service.console.cards import cards_of
from callgate.service.console.following import MAX_FOLLOWED
from callgate.service.console.site import Visit
from callgate.service.console.standing import Reader

_CHOSEN = "call:"
"""Begins the name of a chosen call's field, whose value names the ask that was shown."""
_NO_LEDGER = "The ledger could not be reached, so this answer may not have been recorded."


async def review(visit: Visit) -> Response:
    ids = chosen_ids(visit)
    await sweep(visit.service.runtime)

    def load(tx: Transaction) -> dict[str, Any]:
        reader = Reader(tx, visit)
        standings = reader.standings(ids)
        ready = [each for each in standings if each.answers & {"approve", "confirm"}]
        others = [each for each in standings if not each.answers & {"approve", "confirm"}]
        return {"cards": cards_of(reader, ready), "others": others, "unseen": len(ids) - len(standings), "now": tx.now}

    return await visit.render("several.html", **await visit.service.ledger.read(load))


async def answer(visit: Visit) -> Response:
    given, fields = Answer.of(visit.form), visit.form.items()
    chosen = {name[len(_CHOSEN) :]: answering.read_seen_at(seen) for name, seen in fields if name.startswith(_CHOSEN)}
    if given.choice not in ("approve", "reject") or not 0 < len(chosen) <= MAX_FOLLOWED:
        raise ConfigError(f"Choose from 1 to {MAX_FOLLOWED} calls, and approve or reject them.")
    checked_reason(given.reason), checked_reason(given.note, "note")
    problems = {call_id: await _give(visit, call_id, given, seen_at) for call_id, seen_at in chosen.items()}
    standings = await visit.service.ledger.read(lambda tx: Reader(tx, visit).standings(list(chosen)))
    return await visit.render("several_outcomes.html", standings=standings, problems=problems, choice=given.choice)


def chosen_ids(visit: Visit) -> list[str]:
    ids = list(dict.fromkeys(visit.request.query_params.getlist("call")))
    if len(ids) > MAX_FOLLOWED:
        raise ConfigError(f"Choose at most {MAX_FOLLOWED} calls at once.")
    return ids


async def _give(visit: Visit, call_id: str, given: Answer, seen_at: float | None) -> str | None:
    """Answer one of the calls, and return why that was not taken. The others are answered all the same."""
    try:
        try:
            await answering.give(visit, call_id, given, seen_at)
        except Conflict as error:
            return await answering.why_not_taken(visit, call_id, given, error)
    except NotFound:
        return "There is no such call that you may see."
    except CallgateError as error:
        return _NO_LEDGER if isinstance(error, LedgerError) else str(error)
    return None
