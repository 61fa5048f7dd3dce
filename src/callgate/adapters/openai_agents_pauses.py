"""Pausing a run of the Agents SDK at a call that was deferred.

The SDK decides about a pause before it starts a tool, and only the tool can tell whether it defers. To run the tool
that early would bypass the SDK's guardrails, so the method that starts a tool is wrapped.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

from callgate.errors import needs_extra

with needs_extra("openai-agents"):
    from agents import FunctionToolResult, ToolApprovalItem
    from agents._tool_identity import get_function_tool_lookup_key_for_tool
    from agents.run_internal.tool_execution import _FunctionToolBatchExecutor
    from agents.tool import get_function_tool_origin
    from agents.tool_context import ToolContext

_can_pause: ContextVar[ToolContext[Any] | None] = ContextVar("can_pause", default=None)
"""The context of the gate's tool that the SDK itself has started in this task."""


class _Pause(Exception):
    """Leaves the tool before the SDK has stored an output for it."""


def pause_if_possible(ctx: ToolContext[Any]) -> None:
    """Make this call one of its run's interruptions. Return if other code than a `Runner` has invoked the tool."""
    if _can_pause.get() is ctx:
        raise _Pause


def let_started_tools_pause(is_gated: Callable[[Any], bool]) -> None:
    """From now on, let a gate's tools call `pause_if_possible`."""
    start: Any = _FunctionToolBatchExecutor._execute_single_tool_body

    @wraps(start)
    async def start_or_pause(batch: _FunctionToolBatchExecutor, **given: Any) -> Any:
        tool, ctx = given["func_tool"], given["tool_context"]
        _can_pause.set(ctx if is_gated(tool) else None)
        try:
            return await start(batch, **given)
        except _Pause:
            # Otherwise the SDK would refuse to start it again. The gate answers that start from the ledger.
            batch.context_wrapper._tool_invocations[ctx.tool_call_id].executed = False
            interruption = ToolApprovalItem(
                agent=batch.public_agent,
                raw_item=given["task_state"].tool_run.tool_call,
                tool_name=tool.name,
                tool_namespace=ctx.tool_namespace,
                tool_origin=get_function_tool_origin(tool),
                tool_lookup_key=get_function_tool_lookup_key_for_tool(tool),
            )
            return FunctionToolResult(tool=tool, output=None, run_item=interruption)

    _FunctionToolBatchExecutor._execute_single_tool_body = start_or_pause  # type: ignore[method-assign, assignment]
