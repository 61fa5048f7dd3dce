"""Giving each run of the Agents SDK an id, which the SDK doesn't do.

The id is kept among the context's approvals, as an entry that approves nothing. The SDK copies those into a `RunState`,
stores and loads them, and keeps them through hand-offs. None of this has a public interface.
"""

from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from callgate.adapters.base import RunStart
from callgate.errors import needs_extra
from callgate.ledger.rows import new_id

with needs_extra("openai-agents"):
    from agents import Agent, RunContextWrapper, Tool, usage
    from agents.agent_tool_state import get_agent_tool_state_scope
    from agents.run_context import _ApprovalRecord

Ctx = RunContextWrapper[Any]
_STAMP, _CONTEXT = "callgate run ", "callgate context"
_get_all_tools = Agent.get_all_tools
_last_uses: WeakKeyDictionary[_ApprovalRecord, tuple[object, str | None]] = WeakKeyDictionary()
"""The outermost invocation and the SDK's scope in which each stamp was last seen."""


class Stamp(NamedTuple):
    start: RunStart
    """An agent that runs as a tool shares this with the outermost run."""
    own: str
    """This differs for each such agent's run, since their call ids may be equal."""


def stamp_of(ctx: Ctx) -> Stamp:
    """Return the stamp of this context's run, and add one if it has none."""
    outermost, scope = next(iter(invocations()), None), get_agent_tool_state_scope(ctx)
    shared = {} if outermost is None else vars(outermost)
    if _STAMP not in shared and len(invocations()) > 1 and _CONTEXT in shared and (outer := shared.pop(_CONTEXT)()):
        stamp_of(outer)  # Only its stamp is stored if the outer run pauses later.
    key = next((key for key in ctx._approvals if isinstance(key, str) and key.startswith(_STAMP)), None)
    last_outermost, last_scope = _last_uses.get(ctx._approvals[key], (outermost, scope)) if key else (outermost, scope)
    # The application may give one context to several runs. A state that is resumed twice keeps its scope.
    if key is None or (outermost is not None and last_outermost is not outermost and last_scope != scope):
        has_paused_unstamped = key is None and bool(ctx._approvals)
        is_sure = outermost is not None and not has_paused_unstamped and not _may_go_on(ctx)
        start = shared.get(_STAMP) or RunStart(new_id("run"), is_sure)
        ctx._approvals.pop(key or _STAMP, None)
        key = f"{_STAMP}{start.mark} {'sure' if start.is_sure else 'unsure'} {new_id('part')}"
        ctx._approvals[key] = _ApprovalRecord()
    if outermost is not None:
        _last_uses[ctx._approvals[key]] = outermost, scope
    mark, sureness, own = key.removeprefix(_STAMP).split()
    start = RunStart(mark, sureness == "sure")
    shared.setdefault(_STAMP, start)
    return Stamp(start, own)


def invocations() -> tuple[object, ...]:
    """Return an object for each `Runner.run` that this code is inside, the outermost first."""
    scopes = getattr(usage, "_span_usage_scopes", None)
    return () if scopes is None else tuple(scopes.get())


def _may_go_on(ctx: Ctx) -> bool:
    """Tell whether a run's input is a history that ends in mid-run, as after a crash."""
    items: list[Any] = ctx.turn_input
    return any(item.get("type") == "function_call_output" for item in items[-1:])


@wraps(_get_all_tools)
async def _note_context(agent: Agent[Any], run_context: Ctx) -> list[Tool]:
    """Let an agent inside a tool find the outermost run's context, even if that run has none of a gate's tools."""
    if len(current := invocations()) == 1:
        vars(current[0]).setdefault(_CONTEXT, ref(run_context))
    return await _get_all_tools(agent, run_context)


Agent.get_all_tools = _note_context  # type: ignore[method-assign, assignment]
