"""What `Agent.stream` yields before the final `Run`."""

from dataclasses import dataclass
from typing import ClassVar

from callgate.gate.views import Call, Run


@dataclass(frozen=True, slots=True)
class Text:
    """The next piece of what the model is saying."""

    type: ClassVar[str] = "text"
    text: str


@dataclass(frozen=True, slots=True)
class CallProposed:
    """The model's reply is whole, and holds this call."""

    type: ClassVar[str] = "proposed"
    call: Call


@dataclass(frozen=True, slots=True)
class CallDecided:
    """The call is running, waiting or refused."""

    type: ClassVar[str] = "decided"
    call: Call


@dataclass(frozen=True, slots=True)
class CallWaiting:
    """The call needs a person's approval."""

    type: ClassVar[str] = "waiting"
    call: Call


@dataclass(frozen=True, slots=True)
class CallProgress:
    """The call's tool has said how far it has come, in `call.progress`."""

    type: ClassVar[str] = "progress"
    call: Call


@dataclass(frozen=True, slots=True)
class CallDeferred:
    """The call's work was handed over, and its end comes later."""

    type: ClassVar[str] = "deferred"
    call: Call


@dataclass(frozen=True, slots=True)
class CallFinished:
    """The call has the result that the model will get."""

    type: ClassVar[str] = "finished"
    call: Call


Event = Text | CallProposed | CallDecided | CallWaiting | CallProgress | CallDeferred | CallFinished | Run
