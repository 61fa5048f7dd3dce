"""Give a write's recorded records to the rules. This module joins records and moves the clock, and decides nothing."""

import json
from datetime import UTC, datetime

from callgate import ToolError

RECORDED_NOW = datetime(2024, 5, 15, 15)
"""The airline's present time. It is in EST, as all of its times are."""


def facts_for(database, recorded):
    """Return the facts of a write. Raise `ToolError` if it names a record that doesn't exist."""
    facts, arguments = dict(recorded.facts), json.loads(recorded.arguments)
    for name in ("user", "order", "reservation"):
        if name in facts and facts[name] is None:
            raise ToolError(f"There is no such {name}.")
    if "reservation" in facts:
        facts["reservation"] = _moved_to_the_present(facts["reservation"])
    if "reservations" in facts:
        facts["reservations"] = [each | {"flights": legs_of(each, database)} for each in facts["reservations"]]
    if "new_item_ids" in arguments:
        facts["swaps"] = _swaps(arguments, facts["order"], database)
    return facts


def legs_of(reservation, database):
    """Return a reservation's legs, each with its status."""
    return [
        {name: leg[name] for name in ("flight_number", "date", "origin", "destination")}
        | {"status": database["flights"][leg["flight_number"]]["dates"][leg["date"]]["status"]}
        for leg in reservation["flights"]
    ]


def _moved_to_the_present(reservation):
    """Make a reservation as old by the real clock, which rules see as `now`, as it was in the recording."""
    age = RECORDED_NOW - datetime.fromisoformat(reservation["created_at"])
    return reservation | {"created_at": datetime.now(UTC) - age}


def _swaps(arguments, order, database):
    """Pair the items by their place in the two lists. An item that doesn't exist is null, so its rule denies."""
    ordered = {item["item_id"]: item for item in order["items"]}
    offered = {
        item_id: item | {"product_id": product_id}
        for product_id, product in database["products"].items()
        for item_id, item in product["variants"].items()
    }
    pairs = zip(arguments["item_ids"], arguments["new_item_ids"], strict=False)
    return [{"old": ordered.get(old), "new": offered.get(new)} for old, new in pairs]
