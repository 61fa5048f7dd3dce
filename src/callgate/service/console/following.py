"""Keeping a page's cards up to date. Its script names the cards that it shows, and gets those that have changed."""

from collections.abc import Sequence
from typing import Any

from callgate.jsontext import digest
from callgate.ledger import inbox_queries
from callgate.service.console.cards import cards_of
from callgate.service.console.site import Visit
from callgate.service.console.standing import Reader

MAX_FOLLOWED = 150
"""As in inbox.js. More would not fit the header that proxies allow."""


def followed(visit: Visit) -> dict[str, str]:
    """Return the version of each card that the page's script shows, by its call's id."""
    cards = visit.request.headers.get("x-console-cards", "").split()[:MAX_FOLLOWED]
    return dict(card.partition(":")[::2] for card in cards)


def page_version(reader: Reader, visit: Visit, ids: Sequence[str], *more: object) -> str:
    """Return a text that changes whenever one of these calls may have."""
    pauses = [(each.tenant, each.tools, each.reason) for each in reader.pauses]
    return digest([visit.secret, inbox_queries.versions(reader.tx, ids), pauses, *more])


def changed_cards(reader: Reader, visit: Visit, ids: Sequence[str]) -> dict[str, Any]:
    """Return what `call_cards.html` needs to show these calls, and those that the page shows already."""
    shown = followed(visit)
    standings = reader.standings([*ids, *shown])
    return {
        "cards": cards_of(reader, [each for each in standings if each.version != shown.get(each.row.id)]),
        "out_of_sight": sorted(shown.keys() - {each.row.id for each in standings}),
        "now": reader.tx.now,
    }
