"""A gate with one write, and the script of the models that call it."""

import itertools

from callgate import Gate, User, allow, ask, tool
from callgate.testing import call

LEAD = User("lead", roles=["approver"])
PAY, PAY_MUCH = call("pay", cents=7), call("pay", cents=900)


class Shop:
    """A payment of 100 or more waits. Call ids start anew with each `script`, as some providers' do with each run."""

    def __init__(self, ledger="sqlite://"):
        self.paid = []

        @tool
        def pay(cents: int = 0) -> int:
            """Pay."""
            self.paid.append(cents)
            return cents

        self.gate = Gate([pay], [allow("pay"), ask("pay", "args.cents >= 100")], ledger)

    def script(self, *replies):
        self._replies, self._ids = list(replies), (f"c{number}" for number in itertools.count())

    def next_reply(self):
        """Return a text, or each call's id, name and arguments."""
        reply = self._replies.pop(0) if self._replies else "Done."
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, str):
            return reply
        calls = reply if isinstance(reply, list) else [reply]
        return [(each.id or next(self._ids), each.name, each.arguments) for each in calls]

    def approve(self, **options):
        (waiting,) = self.gate.pending_sync()
        return self.gate.approve_sync(waiting.id, LEAD, **options)
