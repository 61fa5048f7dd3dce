"""A gate's tools in the OpenAI Agents SDK."""

import asyncio
import json
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any
from weakref import WeakValueDictionary

from callgate.adapters.base import Adapter, read_strictly
from callgate.errors import NotFound, needs_extra
from callgate.gate import Gate, piecemeal
from callgate.gate.piecemeal import Origin
from callgate.gate.views import Call
from callgate.jsontext import dumps
from callgate.models.offers import openai_function
from callgate.models.payload import readable
from callgate.models.wire import Definition
from callgate.tools import Tool
from callgate.user import User

with needs_extra("openai-agents"):
    from agents import FunctionTool, RunContextWrapper, RunResult, RunResultStreaming, RunState, ToolApprovalItem
    from agents.tool_context import ToolContext

Ctx = RunContextWrapper[Any]
Result = RunResult | RunResultStreaming


class GateTools(Adapter[Ctx, Result, RunState[Any]]):
    """`Agent(..., tools=gated.tools)`. A waiting call is one of the result's `interruptions`."""

    def __init__(
        self,
        gate: Gate,
        *,
        user: User | str | Callable[[Ctx], User | str],
        conversation: str | Callable[[Ctx], str],  # The SDK has no id to go by.
        run_id: str | Callable[[Ctx], str] | None = None,
    ) -> None:
        super().__init__(gate, user=user, conversation=conversation, run_id=run_id)
        self._queues: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()

    @property
    def tools(self) -> list[Any]:
        """The gate's tools as they are now, as `FunctionTool`s."""
        catalogue = self._core.catalogue.now()
        return list(map(self._function_tool, catalogue.tools.values(), catalogue.definitions(catalogue.tools)))

    def resume(self, paused: Result) -> RunState[Any]:
        state = paused.to_state()
        for item in paused.interruptions:
            if self._own_name(item.name or "") in self.gate.tools and _is_unread(item):
                state.approve(item)  # Only so that it reaches the gate.
        return state

    async def waiting(self, paused: Result) -> list[Call]:
        with suppress(NotFound):  # The pause is none of the gate's.
            return await super().waiting(paused)
        return []

    def _run_ids(self, paused: Result) -> list[str]:
        return [self._locate(paused.context_wrapper).run_id] if paused.interruptions else []

    def _function_tool(self, tool: Tool, definition: Definition) -> FunctionTool:
        async def needs_approval(ctx: Ctx, parsed: dict[str, Any], call_id: str) -> bool:
            origin, arguments = self._locate(ctx), read_strictly(json.dumps(parsed))
            async with self._queue(tool, origin):
                return await piecemeal.must_wait(self._core, origin, call_id, tool.name, arguments)

        async def invoke(ctx: ToolContext[Any], text: str) -> str:
            origin = self._locate(ctx)
            async with self._queue(tool, origin):
                _, output = await piecemeal.call(self._core, origin, ctx.tool_call_id, tool.name, read_strictly(text))
            return output

        asks = any(rule.then == "ask" for rule in self._core.policy.rules_for(tool.name))
        offer = openai_function(definition)
        made = FunctionTool(
            definition.name,
            definition.description,
            json.loads(dumps(offer["parameters"])),
            invoke,
            strict_json_schema=False,
            is_enabled=lambda ctx, agent: self._offers(tool.name, ctx),
            needs_approval=needs_approval if asks or tool.outbound or tool.effect == "write" else False,
        )
        made.strict_json_schema = offer["strict"]  # Set afterwards, or the SDK would compile the schema again.
        return made

    def _locate(self, ctx: Ctx) -> Origin:
        """A run has no id, so it is known by its input; within one, the SDK lets no call id repeat."""
        said = [readable(dict(item).get("content")) for item in ctx.turn_input if item.get("role") == "user"]
        # Where the provider keeps the history, only the first request's size tells equal messages apart.
        turn = [said, [request.input_tokens for request in ctx.usage.request_usage_entries[:1]]]
        return self._origin(ctx, None, turn, turn, ctx.usage.requests, whole=True)

    def _queue(self, tool: Tool, origin: Origin) -> AbstractAsyncContextManager[None]:
        """The SDK starts a reply's calls in order and then runs them side by side. A lock is first come first."""
        if tool.effect != "write":
            return nullcontext()
        return self._queues.setdefault((id(asyncio.get_running_loop()), origin.run_id), asyncio.Lock())


def _is_unread(item: ToolApprovalItem) -> bool:
    """The SDK pauses by itself, without asking `needs_approval`, at arguments that it can't parse."""
    return not (item.arguments or "").strip() or isinstance(read_strictly(item.arguments), str)
