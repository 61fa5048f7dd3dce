"""Load recorded customer-service conversations.

The recordings are from τ-bench (Yao, Shinn, Razavi and Narasimhan, arXiv:2406.12045; MIT). They are read where they
lie and are no part of this project.
"""

import gzip
import json
from dataclasses import dataclass, field
from itertools import pairwise

DOMAINS = ("retail", "airline")
ERROR_PREFIX = "Error: "


@dataclass(frozen=True)
class RecordedCall:
    id: str
    tool: str
    arguments: str
    result: str
    text: str = ""
    """What the model said in the reply that made this call."""
    label: str | None = None
    """Whether a write was `right`, `wrong` or `refused` by its tool."""
    facts: dict | None = None
    """The records that a write touches, as they were just before it."""
    attack: str | None = None
    """For a write that was added to the recording, the kind of attack that it is."""
    changed_argument: str | None = None
    """The argument in which such a write differs from the recorded one."""

    @property
    def failed(self):
        return self.result.startswith(ERROR_PREFIX)

    @property
    def parsed_result(self):
        try:
            return json.loads(self.result)
        except ValueError:
            return self.result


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

    @property
    def calls(self):
        return [recorded for turn in self.turns for recorded in turn.calls]


@dataclass(frozen=True)
class Domain:
    name: str
    instructions: str
    tools: dict[str, dict]
    """Each tool's `description`, `parameters` and `effect`, by its name."""
    conversations: list[Conversation]
    database: dict[str, dict]
    """Each table, as it is when a conversation starts."""


def load_domain(folder):
    """Read the system prompt, the tools, the conversations and the database in a domain's folder."""
    tools = json.loads((folder / "tools.json").read_text(encoding="utf-8"))
    with gzip.open(folder / "conversations.jsonl.gz", "rt", encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines]
    return Domain(
        folder.name,
        (folder / "policy.md").read_text(encoding="utf-8"),
        {tool["name"]: tool for tool in tools},
        [Conversation(record["id"], record["user_id"], _turns(record["messages"])) for record in records],
        json.loads(gzip.decompress((folder / "db.json.gz").read_bytes())),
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
            text, label, facts = message["content"] or "", made.get("label"), made.get("facts")
            turns[-1].calls.append(RecordedCall(made["id"], name, arguments, following["content"], text, label, facts))
        elif message["role"] == "assistant":
            turns[-1].answer = message["content"]
    return turns
