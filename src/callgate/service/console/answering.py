"""Giving one answer to one call, and saying truly why it was not taken."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from starlette.responses import RedirectResponse, Response

from callgate.errors import ConfigError, Conflict
from callgate.gate import approvals
from callgate.gate.runtime import Runtime
from callgate.gate.states import State
from callgate.gate.views import Call
from callgate.ledger import Transaction, queries
from callgate.service.console import call_page
from callgate.service.console.site import Visit
from callgate.service.console.standing import Reader
from callgate.service.visibility import refuse_stranger

_RECORDED_AS = {
    "approve": (State.APPROVED, "given"),
    "reject": (State.REJECTED,),
    "happened": (State.DONE,),
    "did-not-happen": (State.FAILED,),
}
"""Each answer, and the outcomes of the events that record it."""


class Answer(NamedTuple):
    choice: str
    reason: str
    """It reaches the model, and so may reach the user."""
    note: str
    """It is for the record."""

    @classmethod
    def of(cls, form: Mapping[str, str]) -> "Answer":
        if form.get("answer") not in _RECORDED_AS:
            raise ConfigError(f"The answer must be one of {', '.join(_RECORDED_AS)}.")
        return cls(form["answer"], *(form.get(name, "").replace("\r\n", "\n").strip() for name in ("reason", "note")))


async def answer(visit: Visit) -> Response:
    call_id, given = visit.request.path_params["call_id"], Answer.of(visit.form)
    try:
        await give(visit, call_id, given, read_seen_at(visit.form.get("seen_at")))
    except Conflict as error:
        return await call_page.render(visit, 409, await why_not_taken(visit, call_id, given, error))
    except ConfigError as error:
        return await call_page.render(visit, 400, str(error))
    if visit.from_script:
        return await call_page.render(visit)
    # Not back to the inbox, where the next call's button would come to lie under the pointer.
    return RedirectResponse(visit.call_url(call_id), 303)


async def give(visit: Visit, call_id: str, given: Answer, seen_at: float | None, changes: Any = None) -> Call:
    """Give the viewer's answer to the gate. `seen_at` names the ask that they were shown."""
    service, by = visit.service, visit.viewer.user

    def look(tx: Transaction) -> Runtime:
        runtime = service.apps.runtime_for(tx, found := queries.call(tx, call_id))
        refuse_stranger(found, by, runtime.policy)
        return runtime

    runtime = await service.ledger.read(look)
    if given.choice == "approve":  # An approval has one text, which is for the record. Nothing typed is dropped.
        note = "\n".join(filter(None, (given.reason, given.note)))
        call = await approvals.approve(runtime, call_id, by, note, arguments=changes, seen_at=seen_at)
    elif given.choice == "reject":
        call = await approvals.reject(runtime, call_id, by, given.reason, given.note)
    else:
        call = await approvals.resolve(runtime, call_id, by, given.choice == "happened", given.reason)
    visit.service.go_on(call.run_id)
    return call


async def why_not_taken(visit: Visit, call_id: str, given: Answer, error: Conflict) -> str:
    """Explain a refused answer from the call's events. The card beside these words says what has happened."""

    def explain(tx: Transaction) -> str:
        standing = Reader(tx, visit).standing(call_id)
        if any(each.is_viewers and each.event.outcome in _RECORDED_AS[given.choice] for each in standing.latest):
            return "You had given this answer already, and it counts once."
        if standing.row.state != (State.WAITING if given.choice in ("approve", "reject") else State.UNKNOWN):
            return "This answer came too late, and was not recorded."
        if standing.has_asked_again:
            return "This answer was not recorded: the call has asked again since you saw it. Look at it again."
        return str(error)

    return await visit.service.ledger.read(explain)


def read_seen_at(text: str | None) -> float | None:
    try:
        if text is None or math.isfinite(float(text)):
            return None if text is None else float(text)
    except ValueError:
        pass
    raise ConfigError("The form is damaged. Load the page again.")
