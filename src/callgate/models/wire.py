"""What the three wire formats have in common. Nothing here does I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import add, attrgetter
from typing import Any, Literal, NamedTuple, Protocol

from callgate.errors import CallgateError

Api = Literal["responses", "chat", "anthropic"]
Item = dict[str, Any]
"""One element of a provider's history, as the provider spells it."""

Stop = Literal[
    "calls",  # whole, and its calls may run
    "end",  # whole, and a final answer; calls in it must not run
    "cut",  # ended early, or for a reason that we don't know
    "refused",  # the model or a content filter declined
    "pause",  # the provider wants the turn back as it is, to go on
    "discard",  # the provider says that the reply is unusable
    "overflow",  # the context filled up during the reply
]


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens. Cached ones are a part of the input, reasoning ones a part of the output."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, counts(self), counts(other)))


counts = attrgetter(*Usage.__slots__)
"""A usage's numbers, in the order of its fields."""


class WireCall(NamedTuple):
    id: str
    """The provider's id: empty when it is missing or unusable, and maybe not unique."""
    name: str
    arguments: Any
    """JSON text where the provider sent text, else the value that it sent."""


class WireResult(NamedTuple):
    id: str
    text: str
    error: bool


class Definition(NamedTuple):
    name: str
    """Already a name that every provider accepts."""
    description: str
    parameters: dict[str, Any]


class Reply(NamedTuple):
    """One assistant turn: the provider's own items, and our view of them."""

    id: str
    items: list[Item]
    """Empty when nothing in the turn could be sent back."""
    text: str
    calls: list[WireCall]
    stop: Stop
    finish: str = ""
    """The provider's own word for why it stopped."""
    model: str = ""
    usage: Usage = field(default_factory=Usage)


class Request(NamedTuple):
    """Tools and history come serialised, so that neither is encoded again at each step."""

    instructions: str | None
    tools: bytes
    """A JSON array; empty bytes for no tools."""
    history: Sequence[bytes]
    """Each is one or more items as JSON, joined by commas."""
    tool_choice: str | None = None
    """`auto`, `none`, `required`, or the wire name of a tool."""
    adds_tools: bool = False
    """Whether the history has items from `Codec.add_tools`."""


class ModelError(CallgateError):
    """A model request failed for good. The message never holds a key."""

    def __init__(
        self,
        message: str,
        kind: Literal[
            "transient",  # worth another try
            "rejected",  # the key, the quota or the request is wrong
            "overflow",  # the history is too long
            "stale",  # the provider no longer accepts something in the history
            "halt",  # the provider ordered this conversation stopped
        ] = "rejected",
        *,
        retry_after: float | None = None,
        status: int = 0,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
        self.status = status


class Assembler(Protocol):
    """Builds, from one stream's events, the body that the same request would have got without streaming."""

    def add(self, event: Item) -> str:
        """Take one event, and return any text in it that the user should see."""

    def body(self) -> Item | None:
        """Return the response body, or None if the stream ended early."""


class Codec(Protocol):
    """One wire format."""

    api: Api

    def definitions(self, tools: Sequence[Definition]) -> list[Item]:
        """The `tools` of a request, each strict where that keeps its meaning."""

    def add_tools(self, definitions: Sequence[Item]) -> list[Item]:
        """Items that offer more tools from their place in the history on. Empty for no tools."""

    def added_tools(self, items: Sequence[Item]) -> list[Item]:
        """The definitions in items that `add_tools` made."""

    def user(self, content: str | Sequence[Item]) -> list[Item]:
        """A user's message, from text or the provider's own content parts."""

    def assistant(self, text: str) -> list[Item]:
        """An assistant turn of plain text."""

    def results(self, results: Sequence[WireResult]) -> list[Item]:
        """The answers to all calls of one reply."""

    def assembler(self) -> Assembler:
        """Return a new assembler for one streamed response."""

    def decode(self, body: Item, max_tokens: int | None = None) -> Reply:
        """Read a whole response. Raises `ModelError` for an error inside it or a shape that isn't one."""

    def replay(self, reply: Reply, ids: Sequence[str]) -> list[Item]:
        """The reply's items as they go back, with `ids` as its calls' ids."""

    def text(self, items: Sequence[Item]) -> str:
        """What a person would read in stored items: a user's, an assistant's or results."""

    def bound(self, items: Sequence[Item]) -> bool:
        """Whether the provider refuses these items under other instructions or tools."""

    def body(self, fields: bytes, request: Request) -> bytes:
        """A whole request. `fields` is the model's name and settings, as JSON members joined by commas."""
