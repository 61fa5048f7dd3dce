"""Which calls the inbox lists for a viewer: filters, search, order and pages."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from callgate.errors import ConfigError
from callgate.gate.grounding import values_in
from callgate.gate.states import State
from callgate.jsontext import loads
from callgate.ledger import inbox_queries
from callgate.ledger.rows import CallRow
from callgate.policy.asks import is_requester
from callgate.service.console.cards import messages_behind
from callgate.service.console.site import Visit
from callgate.service.console.standing import Reader
from callgate.service.visibility import is_put_to, is_to_confirm
from callgate.spelling import has_words

PAGE = 50
ORDERS = {"": "Oldest first", "newest": "Newest first", "time-left": "Least time left"}
KINDS = {
    "": "All",
    "mine": "For you to answer",
    "others": "For others to answer",
    "waiting": "Waiting for approval",
    "unknown": "Outcome unknown",
}
_SEARCHED_AT_ONCE = 100
_NEVER = 1e15


class Place(NamedTuple):
    """Where a call stands in the list. A page begins at a place, so it stays put while earlier calls are answered."""

    is_for_others: int
    time: float
    position: int
    call_id: str

    def __str__(self) -> str:
        return "~".join(map(str, self))

    @classmethod
    def read(cls, text: str | None) -> "Place | None":
        try:
            group, time, position, call_id = (text or "").split("~", 3)
            return cls(int(group), float(time), int(position), call_id)
        except ValueError:
            if text:
                raise ConfigError("That is no place in the inbox. Use the page's own links.") from None
        return None


class Page(NamedTuple):
    ids: list[str]
    start: int
    """How many calls stand before it."""
    previous: Place | None
    """The place of its first call, if there is a page before it."""
    next: Place | None
    """The place of its last call, if there is a page after it."""


@dataclass(frozen=True, slots=True)
class Filters:
    q: str | None = None
    tool: str | None = None
    tenant: str | None = None
    show: str | None = None
    order: str | None = None

    @classmethod
    def of(cls, visit: Visit) -> "Filters":
        filters = cls(*map(visit.query, ("q", "tool", "tenant", "show", "order")))
        for name, choices in (("show", KINDS), ("order", ORDERS)):
            if (getattr(filters, name) or "") not in choices:
                raise ConfigError(f"{name} must be one of {', '.join(filter(None, choices))}.")
        return filters

    @property
    def narrow(self) -> bool:
        return bool(self.q or self.tool or self.tenant or self.show)

    def place(self, reader: Reader, call: CallRow) -> Place:
        time = -call.created_at if self.order == "newest" else call.created_at
        if self.order == "time-left":  # An unknown call doesn't expire.
            time = (call.expires_at or 0) if call.state == State.WAITING else _NEVER + time
        return Place(int(not reader.may_answer(call)), time, call.position, call.id)

    def apply(self, reader: Reader, calls: list[CallRow]) -> list[Place]:
        """Return the places of the calls that match, in order. Those that wait for the viewer come first."""
        places = [
            self.place(reader, call)
            for call in calls
            if self.tool in (None, call.tool)
            and self.tenant in (None, call.tenant)
            and self.show in (None, call.state, "mine" if reader.may_answer(call) else "others")
        ]
        found = set(_search(reader, [place.call_id for place in places], self.q)) if self.q else None
        return sorted(place for place in places if found is None or place.call_id in found)


def listed(reader: Reader) -> list[CallRow]:
    """Return the calls that wait for the viewer and their own waiting ones. With `audit`, return all that they see."""
    viewer = reader.viewer

    def is_listed(call: CallRow) -> bool:
        is_own = call.state == State.WAITING and is_requester(viewer.user, call.requester)
        return is_own or "audit" in viewer.scopes or reader.may_answer(call)

    return list(filter(is_listed, inbox_queries.pending(reader.tx, viewer.only_tenant)))


def page_of(places: list[Place], after: Place | None, before: Place | None) -> Page:
    """Return the page after or before a place. It is empty only if the whole list is."""
    start = bisect_right(places, after) if after else 0
    if before:
        start = max(bisect_left(places, before) - PAGE, 0)
    if start >= len(places):
        start = max(len(places) - PAGE, 0)
    shown = places[start : start + PAGE]
    has_more = start + PAGE < len(places)
    return Page([place.call_id for place in shown], start, shown[0] if start else None, shown[-1] if has_more else None)


def neighbours(reader: Reader, call: CallRow) -> tuple[str | None, str | None]:
    """Return the ids of the calls before and after one in the inbox. An answered call keeps the place that it had."""
    calls, filters = listed(reader), Filters()
    places, own = filters.apply(reader, [each for each in calls if each.id != call.id]), filters.place(reader, call)
    if all(each.id != call.id for each in calls):
        own = own._replace(is_for_others=0)
    index = bisect_left(places, own)
    return places[index - 1].call_id if index else None, places[index].call_id if index < len(places) else None


def _search(reader: Reader, ids: list[str], query: str) -> Iterator[str]:
    """Yield the calls in which each word stands. Only what the viewer would be shown is searched, and so no secret."""
    viewer = reader.viewer
    for start in range(0, len(ids), _SEARCHED_AT_ONCE):
        calls = inbox_queries.calls(reader.tx, ids[start : start + _SEARCHED_AT_ONCE])
        runs = inbox_queries.runs_of(reader.tx, calls)
        whole = {call.id: call for call in calls if "audit" in viewer.scopes or is_put_to(call, viewer.user)}
        messages = messages_behind(reader, list(whole.values()), runs)
        for call in calls:
            shown = list(map(str, values_in(loads(call.masked or call.arguments or "null"))))
            if call.id in whole or is_to_confirm(call, viewer.user):
                shown += [call.summary or "", str(loads(runs[call.run_id].actor).get("email") or "")]
            shown += [call.reference or ""] * (call.id in whole)
            message = messages[call.id].text if call.id in messages else ""
            if call.id == query or _matches(reader, call, "\n".join(shown), message, query):
                yield call.id


def _matches(reader: Reader, call: CallRow, values: str, message: str, query: str) -> bool:
    names = f"{call.user_id}\n{call.tenant}\n{call.tool}"
    # Masking reads the conversation's calls, so it is done only for a call that would match without it.
    if not has_words(f"{names}\n{values}\n{message}", query):
        return False
    return has_words(f"{names}\n{reader.scrubber_of_values(call)(values)}\n{reader.scrubber(call)(message)}", query)
