"""What people are told of a deferred call that is overdue, against a mail server of our own."""

import handovers
from handovers import defer
from mail_server import Mailbox

from callgate import Deferred, ToolError, allow, tool


def test_people_hear_that_a_call_is_overdue_unless_it_has_ended_since(sqlite_gates, pass_time):
    with Mailbox() as mail:
        gate = sqlite_gates(handovers.tools(), handovers.POLICY, notify=[mail.url("ops")])
        _, settled = defer(gate, "7"), defer(gate, "8")
        pass_time(3601)
        assert len(sqlite_gates([]).pending_sync()) == 2
        gate.complete_sync(settled.id, "paid")
        gate.recover_sync()
        (told,) = mail.of("ops")
    assert told["Subject"] == "Outcome unknown: transfer"
    assert "Overdue since: " in told.get_content() and "Reference: TR-7" in told.get_content()


def test_a_call_that_a_retry_handed_over_is_news_when_it_is_overdue(sqlite_gates, pass_time):
    tries = []

    @tool(idempotent=True)
    def transfer() -> Deferred:
        """Hand a transfer over. The first try loses its lease."""
        tries.append(1)
        if len(tries) == 1:
            pass_time(600)
            sender.pending_sync()
            raise ToolError("The line dropped.")
        return Deferred(timeout="1h")

    with Mailbox() as mail:
        gate, sender = sqlite_gates([transfer], [allow("*")]), sqlite_gates([], notify=[mail.url("ops")])
        call = gate.call_sync("transfer", {}, user="u")
        gate.recover_sync()
        sender.recover_sync()
        assert (call.state, gate.get_call_sync(call.id).state, mail.of("ops")) == ("unknown", "deferred", [])
        pass_time(3601)
        sender.recover_sync()
        assert ["Overdue since" in told.get_content() for told in mail.of("ops")] == [True]
