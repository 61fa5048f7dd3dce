"""An approved call runs with the defaults that its approver saw, whichever door takes it up again."""

import uuid

import pytest
from pydantic import BaseModel, Field

from callgate import Agent, User, tool
from callgate.testing import ScriptedModel, call

LEAD = User("lead", roles=["approver"])


class Notice(BaseModel):
    text: str
    pinned: bool = False
    id: uuid.UUID = Field(default_factory=uuid.uuid4)

    def model_post_init(self, context):
        self._link = f"/notices/{self.id}"


@tool
def announce(notice: Notice):
    return [notice._link, sorted(notice.model_fields_set)]


def as_approved(waiting):
    return [f"/notices/{waiting.arguments['id']}", ["text"]]


@pytest.mark.parametrize(("ref", "again"), [(None, {}), ("r1", {}), (None, {"pinned": False})])
def test_asking_again_runs_the_approved_call_as_it_was_stored(sqlite_gates, ref, again):
    waiting = sqlite_gates([announce]).call_sync("announce", {"text": "sale"}, user="u", ref=ref)
    gate = sqlite_gates([announce])
    gate.approve_sync(waiting.id, by=LEAD)
    assert gate.call_sync("announce", {"text": "sale", **again}, user="u", ref=ref).result == as_approved(waiting)


def test_so_does_an_agent(sqlite_gates):
    model, gate = ScriptedModel(call("announce", text="sale"), "Done."), sqlite_gates([announce])
    run = Agent(model, gate).run_sync("Announce the sale", user="u")
    gate.approve_sync(run.waiting[0].id, by=LEAD)
    assert Agent(model, sqlite_gates([announce])).resume_sync(run.id).calls[0].result == as_approved(run.waiting[0])
