"""The work that every contender does: the same tools, called in the same order."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

INSTRUCTIONS = "You work at a help desk. Use the tools to answer."
PARAMETERS = {
    "type": "object",
    "properties": {
        "order_id": {"type": "integer", "description": "The order's number."},
        "detail": {"type": "string", "enum": ["short", "full"], "description": "How much of it."},
        "note": {"type": "string", "description": "Why the customer asks."},
    },
    "required": ["order_id", "detail", "note"],
    "additionalProperties": False,
}
"""The tools' schema, for the loops that derive none from the functions."""

Run = Callable[[str, str], Awaitable[str]]
"""From a message and an id for its user and conversation, to the final text."""

executed: list[int] = []


class Detail(StrEnum):
    SHORT = "short"
    FULL = "full"


@dataclass(frozen=True)
class Workload:
    name: str
    turns: int = 5
    """Replies with one call each. One more has the answer."""
    tools: int = 3
    result_size: int = 60
    effect: Literal["read", "write"] = "read"
    at_once: int = 1
    latency: float = 0
    detail: Any = Literal["short", "full"]
    """The annotation of the tools' `detail` parameter."""

    def result(self, order_id: int) -> str:
        return f"Order {order_id} ".ljust(self.result_size, "x")

    def functions(self) -> list[Callable[..., Awaitable[str]]]:
        return [self._function(f"order_tool_{number}") for number in range(self.tools)]

    def _function(self, name: str) -> Callable[..., Awaitable[str]]:
        async def function(order_id: int, detail: self.detail, note: str) -> str:
            """Work on one of the customer's orders, and say how it stands.

            Args:
                order_id: The order's number.
                detail: How much of it.
                note: Why the customer asks.
            """
            executed.append(order_id)
            return self.result(order_id)

        function.__name__ = function.__qualname__ = name
        return function


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("small"),
        Workload("tools", tools=100),
        Workload("long", turns=50, result_size=1024),
        Workload("crowd", at_once=200, latency=0.05),
        Workload("writes", effect="write"),
        Workload("cold", detail=Detail),
        Workload("marathon", turns=500, result_size=1024),
    )
}


def final_text(run_id: str) -> str:
    return f"All orders of {run_id} are in hand."


def definitions(functions: list[Callable[..., Awaitable[str]]]) -> list[dict]:
    return [
        {
            "type": "function",
            "function": {"name": each.__name__, "description": each.__doc__.split("\n")[0], "parameters": PARAMETERS},
        }
        for each in functions
    ]
