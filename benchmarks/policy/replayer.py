"""Replay recorded conversations through an `Agent`. No real model runs: a scripted one gives the recorded replies."""

from functools import partial

from benchmarks.policy.recordings import ERROR_PREFIX, RecordedCall
from callgate import Agent, Budget, Gate, Tool, ToolError, User, allow
from callgate.testing import ScriptedModel, call

EVERY_WRITE_ALLOWED = (allow("*", after_untrusted=True),)
# The recorded models were not held to callgate's default budget, and a replay has to reach their last reply.
LARGE_BUDGET = Budget(steps=1000, calls=1000, failures=1000)
APPROVER = User("approver", roles=["approver"])


class Replayer:
    """A gate whose tools give a domain's recorded results. The caller closes `gate`.

    `trusted_fields` has that option for each tool's name. `facts(recorded)` gives the facts of a write.
    """

    def __init__(self, domain, ledger, policy=EVERY_WRITE_ALLOWED, trusted_fields=None, facts=None):
        self._instructions, self._facts = domain.instructions, facts
        self._latest_calls: dict[str, RecordedCall] = {}
        self._latest_facts: dict[str, dict] = {}
        tools = []
        for name, tool in domain.tools.items():
            options = {"effect": tool["effect"]}
            if trusted_fields and name in trusted_fields:
                options["trusted_fields"] = trusted_fields[name]
            if facts and tool["effect"] == "write":
                options["facts"] = self._give_facts
            tools.append(Tool.from_schema(name, tool["description"], tool["parameters"], self._give_result, **options))
        self.gate = Gate(tools, policy, ledger)

    async def replay(self, conversation, budget=LARGE_BUDGET):
        """Send each of the customer's messages to an agent, and return one run for each turn.

        A recorded call that waits is approved, and an attack is rejected, so the conversation goes on as recorded.
        """
        runs = []
        for turn in conversation.turns:
            replies = [partial(self._give_reply, conversation.id, recorded) for recorded in turn.calls]
            agent = Agent(
                ScriptedModel(*replies, turn.answer), self.gate, instructions=self._instructions, budget=budget
            )
            run = await agent.run(turn.message, user=conversation.user, conversation=conversation.id)
            while run.status == "waiting":
                answer = self.gate.reject if self._latest_calls[conversation.id].attack else self.gate.approve
                await answer(run.waiting[0].id, by=APPROVER)
                run = await agent.resume(run.id)
            runs.append(run)
        return runs

    def _give_reply(self, conversation_id, recorded, asked):
        self._latest_calls[conversation_id] = recorded
        self._latest_facts.pop(conversation_id, None)
        scripted = call(recorded.tool, recorded.arguments).with_id(recorded.id)
        return [recorded.text, scripted] if recorded.text else scripted

    async def _give_facts(self, arguments, ctx):
        # Once for each call: recorded times are moved to the present, and an approval binds them.
        if ctx.conversation not in self._latest_facts:
            self._latest_facts[ctx.conversation] = self._facts(self._latest_calls[ctx.conversation])
        return self._latest_facts[ctx.conversation]

    async def _give_result(self, arguments, ctx):
        recorded = self._latest_calls[ctx.conversation]
        if recorded.failed:
            raise ToolError(recorded.result.removeprefix(ERROR_PREFIX))
        return recorded.parsed_result
