"""What the console and a replay make of a user who has cleared their conversation's untrusted mark."""

from service.console.desk import text_of

from callgate import User
from callgate.blocking import run_blocking
from callgate.gate import doors
from callgate.gate.gate import runtime_of
from callgate.ledger import ConversationKey
from callgate.review import Replay


def test_what_was_read_before_a_fresh_start_no_longer_counts(sqlite_gate, sites):
    def call(tool, **arguments):
        return sqlite_gate.call_sync(tool, arguments, user=user)

    user = User("minji")
    call("read_mail", text="the old mail")
    before = call("refund", cents=1)
    run_blocking(doors.start_afresh(runtime_of(sqlite_gate), user, ConversationKey.of(user, None), "Over HTTP."))
    fresh = call("refund", cents=2)
    call("read_mail", text="the new mail")
    after = call("refund", cents=3)
    assert [each.state for each in (before, fresh, after)] == ["waiting", "done", "waiting"]
    assert list(Replay(sqlite_gate)) == []

    dana = sites.signed_in(sites.serve(sqlite_gate), sqlite_gate)
    for asked, read in ((before, [True, False]), (after, [False, True])):
        card = text_of(dana.get(f"/calls/{asked.id}"))
        assert ["the old mail" in card, "the new mail" in card] == read
    for path in ("/runs", f"/conversations/{after.conversation}", "/audit"):
        page = text_of(dana.get(path)).lower()
        assert "started afresh" in page and "marked as untrusted" not in page
