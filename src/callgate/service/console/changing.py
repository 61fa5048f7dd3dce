"""Approving a call with changes: a form with a field for each argument."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from starlette.responses import RedirectResponse, Response

from callgate.errors import ConfigError, Conflict
from callgate.invisible import visible
from callgate.jsontext import loads
from callgate.ledger import Transaction
from callgate.service.console import answering, call_page
from callgate.service.console.answering import Answer
from callgate.service.console.cards import Card, cards_of
from callgate.service.console.site import Visit
from callgate.service.console.standing import Reader
from callgate.service.console.wording import hides, pretty
from callgate.tools.arguments import Invalid, parse, printable
from callgate.tools.secrets import MASK


class Field(NamedTuple):
    id: str
    argument: str
    text: str
    """The value as the form first shows it."""
    is_json: bool
    is_masked: bool

    @classmethod
    def of(cls, number: int, argument: str, value: Any, stored: Any) -> "Field":
        # A browser would change a carriage return, and a hidden character has to be spelt out. JSON keeps both.
        is_json = not isinstance(value, str) or "\r" in value or hides(value)
        text = visible(pretty(value), keep="\n") if is_json else value
        return cls(f"argument-{number}", argument, text, is_json, is_masked=value != stored)

    def typed_in(self, form: Mapping[str, str]) -> str:
        return form.get(self.id, self.text).replace("\r\n", "\n")

    def value_of(self, typed: str) -> Any:
        if self.is_masked and MASK in typed:
            name = printable(self.argument, 60)
            raise ConfigError(f"{name} holds {MASK} in place of a secret. Give it whole, or leave it as it was.")
        try:
            if self.is_json and list(read := parse(f'{{"value": {typed}}}')) != ["value"]:
                raise Invalid
        except Invalid:
            example = 'such as 500, true or "text in quotes"'
            raise ConfigError(f"{printable(self.argument, 60)} must be one JSON value, {example}.") from None
        return read["value"] if self.is_json else typed


async def show(visit: Visit) -> Response:
    card, now = await _load(visit)
    if "change" not in card.standing.answers:
        return RedirectResponse(visit.call_url(card.standing.row.id), 303)
    return await _form(visit, card, now, {})


async def change(visit: Visit) -> Response:
    (card, now), form = await _load(visit), visit.form
    call_id, given = card.standing.row.id, Answer.of({**form, "answer": "approve"})
    if "change" not in card.standing.answers:
        return await call_page.render(visit, 409, "These changes were not recorded: you can't change this call now.")
    seen_at = answering.read_seen_at(form.get("seen_at", ""))
    if seen_at != card.standing.seen_at:  # The fields are numbered, and may stand for other arguments by now.
        problem = "Your changes were not recorded: the call has asked again since you saw it. Look at it again."
        return await _form(visit, card, now, {"note": given.note}, problem, 409)
    try:
        typed = ((field, field.typed_in(form)) for field in _fields(card))
        if not (changes := {field.argument: field.value_of(text) for field, text in typed if text != field.text}):
            raise ConfigError("You have changed nothing. To approve the call as it is, go back to it.")
        call = await answering.give(visit, call_id, given, seen_at, changes)
    except (ConfigError, Conflict) as error:
        card, now = await _load(visit)
        if card.standing.seen_at != seen_at or "change" not in card.standing.answers:
            return await call_page.render(visit, 409, "These changes came too late, and were not recorded.")
        return await _form(visit, card, now, form, str(error), 409 if isinstance(error, Conflict) else 400)
    return RedirectResponse(visit.call_url(call.id), 303)


async def _load(visit: Visit) -> tuple[Card, float]:
    def load(tx: Transaction) -> tuple[Card, float]:
        reader = Reader(tx, visit)
        return cards_of(reader, [reader.standing(visit.request.path_params["call_id"])])[0], tx.now

    return await visit.service.ledger.read(load)


def _fields(card: Card) -> list[Field]:
    """Return a field for each argument that the application doesn't bind."""
    call = card.standing.call
    tool = card.standing.tool
    free = [each for each in call.masked_arguments.items() if not (tool and each[0] in tool.bind)]
    stored = loads(card.standing.row.arguments or "{}")
    return [Field.of(number, name, value, stored.get(name)) for number, (name, value) in enumerate(free)]


async def _form(
    visit: Visit, card: Card, now: float, typed: Mapping[str, str], problem: str | None = None, status: int = 200
) -> Response:
    values = {"card": card, "fields": _fields(card), "now": now, "typed": typed, "problem": problem}
    return await visit.render("call_change.html", status, **values)
