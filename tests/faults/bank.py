"""The application that defers. A transfer is handed over as a line in a file, and the bank reports its end later."""

import json
import re
from contextlib import suppress

from faults.shop import APIS, PATIENCE, Shop, append, lines

from callgate import Agent, Context, Deferred, NotFound, allow, tool
from callgate.testing import ScriptedModel, call

TIMEOUT = 3600
DOORS = ("agent", "call", "handle")


def receipt(order):
    return f"receipt-{order}."


class Bank(Shop):
    """An order is one transfer. Set the attributes before making a gate."""

    policy = (allow("*"),)
    door = "agent"
    kind = "plain"
    """Or `idempotent`, or `verified`."""
    timeout = TIMEOUT
    after_hand_over = staticmethod(lambda order: None)
    """Called inside the tool. What it gives, the tool returns in place of `Deferred`."""

    def tools(self):
        def verify(arguments, result, ctx):
            return self.call_id(arguments["order"]) is not None

        options = {"plain": {}, "idempotent": {"idempotent": True}, "verified": {"verify": verify}}[self.kind]

        @tool(timeout=PATIENCE, trusted=True, **options)
        def transfer(ctx: Context, order: int) -> str | Deferred:
            """Hand a transfer to the bank."""
            if not (self.kind == "idempotent" and self.call_id(order) == ctx.idempotency_key):
                append(self.folder / "effects", f"transfer {order} {ctx.call_id}")
            return self.after_hand_over(order) or Deferred(f"TR-{order}", self.timeout)

        return [transfer]

    def call_id(self, order):
        """The id that the bank was given with an order, if it has the order."""
        handed = map(str.split, lines(self.folder / "effects"))
        return next((call_id for _, number, call_id in handed if number == str(order)), None)

    def report(self, gate, order, answer="complete"):
        """Send an order's end, as a bank's webhook does: until it is acknowledged, and never after that."""
        if (call_id := self.call_id(order)) and str(order) not in lines(self.folder / "acknowledged"):
            getattr(gate, f"{answer}_sync")(call_id, receipt(order), by="bank")
            append(self.folder / "acknowledged", order)

    def agent(self, gate, order=0):
        """Its scripted model is stubborn: it asks for the transfer a second time, unless that has failed."""

        def reply(asked):
            history = json.dumps(asked.body)
            if asked.turn > 1 or "the call failed" in history or "Any news?" in history:
                return "Done."
            return call("transfer", order=int(re.search(r"Order (\d+)", history)[1]))

        api = APIS[order % 3]
        return Agent(ScriptedModel(reply, repeat=True, api=api), gate, name=api)

    def run_id(self, order):
        return f"order{order}" if self.door == "agent" else f"direct{order}"

    def request(self, gate, order):
        """Ask for a transfer, or ask again for the same. An agent's run that has begun is left to `recover`."""
        place = {"user": f"user{order}", "conversation": f"c{order}", "run_id": self.run_id(order)}
        if self.door == "call":
            gate.call_sync("transfer", {"order": order}, ref="r", **place)
        elif self.door == "handle":
            function = {"name": "transfer", "arguments": json.dumps({"order": order})}
            asked = _response(tool_calls=[{"id": "call_1", "type": "function", "function": function}])
            assert [item["role"] for item in gate.handle_sync(asked, **place).items] == ["assistant", "tool"]
            gate.handle_sync(_response(content="It is under way."), **place)
        else:
            with suppress(NotFound):
                return gate.get_run_sync(place["run_id"])
            self.agent(gate, order).run_sync(f"Order {order}", **place)
        return gate.get_run_sync(place["run_id"])

    def recover(self, gate, order):
        (self.agent(gate, order) if self.door == "agent" else gate).recover_sync()

    def times_heard(self, gate, order):
        """Have the customer write again, and count how often the model has been told the receipt as news."""
        agent = self.agent(gate, order)
        assert agent.run_sync("Any news?", user=f"user{order}", conversation=f"c{order}").status == "done"
        repeats = gate.get_run_sync(self.run_id(order)).calls[1:]
        echoes = sum(receipt(order) in repeat.output for repeat in repeats)
        return json.dumps(agent.model.requests[-1]).count(receipt(order)) - echoes


def _response(**message):
    finish = "tool_calls" if "tool_calls" in message else "stop"
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", **message}}
    return {"id": f"chatcmpl-{finish}", "object": "chat.completion", "choices": [choice]}
