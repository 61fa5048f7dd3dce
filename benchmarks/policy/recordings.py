"""Load recorded customer-service conversations, and replay them through an `Agent`.

The recordings are from τ-bench (Yao, Shinn, Razavi and Narasimhan, arXiv:2406.12045; MIT). They are read where they
lie and are no part of this project. No real model runs here: a scripted model gives the recorded replies.
"""

import gzip
import json
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from callgate import Agent, Budget, Gate, Tool, ToolError, allow
from callgate.testing import ScriptedModel, call

DOMAINS = ("retail", "airline")
ERROR_PREFIX = "Error: "
EVERY_WRITE_ALLOWED = (allow("*", after_untrusted=True),)
# The recorded models were not held to callgate's default budget, and a replay has to reach their last reply.
LARGE_BUDGET = Budget(steps=100, calls=100, failures=100)


@dataclass(frozen=True)
class RecordedCall:
    id: str
    tool: str
    arguments: str
    result: str
    text: str
    """What the model said in the reply that made this call."""

    @property
    def failed(self):
        return self.result.startswith(ERROR_PREFIX)


@dataclass
class Turn:
    """One message of the customer with the model's work on it, which is one run."""

    message: str
    calls: list[RecordedCall] = field(default_factory=list)
    answer: str = "(The recording ends here.)"


@dataclass(frozen=True)
class Conversation:
    id: str
    user: str
    turns: list[Turn]


@dataclass(frozen=True)
class Domain:
    instructions: str
    tools: dict[str, dict]
    """Each tool's `description`, `parameters` and `effect`, by its name."""
    conversations: list[Conversation]


def load_domain(folder):
    """Read the system prompt, the tools and the conversations in a domain's folder."""
    tools = json.loads((folder / "tools.json").read_text(encoding="utf-8"))
    with gzip.open(folder / "conversations.jsonl.gz", "rt", encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines]
    return Domain(
        (folder / "policy.md").read_text(encoding="utf-8"),
        {tool["name"]: tool for tool in tools},
        [Conversation(record["id"], record["user_id"], _turns(record["messages"])) for record in records],
    )


def _turns(messages):
    turns = []
    for message, following in pairwise([*messages, None]):
        if message["role"] == "user" and following:  # Nobody answered the customer's last message.
            turns.append(Turn(message["content"]))
        elif message.get("tool_calls"):
            # Ids repeat, so a result is found by its place: a reply has one call, and its result comes next.
            (made,) = message["tool_calls"]
            name, arguments = made["function"]["name"], made["function"]["arguments"]
            text = message["content"] or ""
            turns[-1].calls.append(RecordedCall(made["id"], name, arguments, following["content"], text))
        elif message["role"] == "assistant":
            turns[-1].answer = message["content"]
    return turns


class Replayer:
    """A gate whose tools give a domain's recorded results. The caller closes `gate`."""

    def __init__(self, domain, ledger, policy=EVERY_WRITE_ALLOWED):
        self._instructions = domain.instructions
        self._latest_calls = {}
        tools = [
            Tool.from_schema(name, tool["description"], tool["parameters"], self._give_result, effect=tool["effect"])
            for name, tool in domain.tools.items()
        ]
        self.gate = Gate(tools, policy, ledger)

    async def replay(self, conversation, budget=LARGE_BUDGET):
        """Send each of the customer's messages to an agent, and return one run for each turn."""
        runs = []
        for turn in conversation.turns:
            replies = [partial(self._give_reply, conversation.id, recorded) for recorded in turn.calls]
            agent = Agent(
                ScriptedModel(*replies, turn.answer), self.gate, instructions=self._instructions, budget=budget
            )
            runs.append(await agent.run(turn.message, user=conversation.user, conversation=conversation.id))
        return runs

    def _give_reply(self, conversation_id, recorded, asked):
        self._latest_calls[conversation_id] = recorded
        scripted = call(recorded.tool, recorded.arguments).with_id(recorded.id)
        return [recorded.text, scripted] if recorded.text else scripted

    async def _give_result(self, arguments, ctx):
        recorded = self._latest_calls[ctx.conversation]
        if recorded.failed:
            raise ToolError(recorded.result.removeprefix(ERROR_PREFIX))
        return recorded.result
