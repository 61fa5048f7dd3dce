"""An approver sees what a server will be sent, which has no default that the model left out."""

import pytest

from callgate import Gate, Tool, User, ask
from callgate.forks import cached_property

LEAD = User("lead", roles=["approver"])
SCHEMA = {"type": "object", "properties": {"$id": {"type": "integer"}, "private": {"default": False}}}


class Remote(Tool):
    fills_defaults = False

    @cached_property
    def meaning(self):
        return f"{super().meaning} at one server"


@pytest.mark.parametrize(
    ("changes", "again", "sent"),
    [
        (None, {"private": False}, {"$id": 7}),
        ({"private": False}, {}, {"$id": 7, "private": False}),
        ({"$id": 8}, {}, {"$id": 8}),
    ],
)
def test_a_server_is_sent_exactly_what_was_approved(changes, again, sent):
    received = []
    update = Remote("update", "", SCHEMA, lambda arguments, ctx: received.append(arguments))
    with Gate([update], [ask("update")], "sqlite://") as gate:
        name, _ = gate.definitions("anthropic")[0]["input_schema"]["properties"]
        waiting = gate.call_sync("update", {name: 7}, user="u1")
        assert waiting.arguments == {"$id": 7}
        assert gate.approve_sync(waiting.id, by=LEAD, arguments=changes).arguments == sent
        assert gate.call_sync("update", {name: 7, **again}, user="u1").state == "done"
    assert received == [sent]


def test_an_override_can_add_to_what_an_approval_binds():
    assert Remote("update", "", SCHEMA, print).meaning.endswith("at one server")
