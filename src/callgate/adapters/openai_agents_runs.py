"""Giving each run of the Agents SDK an id, which the SDK doesn't do.

The id is kept among the context's approvals, as an entry that approves nothing. The SDK copies those into a `RunState`,
stores and loads them, and keeps them through hand-offs. None of this has a public interface.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from callgate.adapters.base import RunStart
from callgate.errors import needs_extra
from callgate.ledger.rows import new_id

with needs_extra("openai-agents"):
    from agents import RunContextWrapper, usage
    from agents.agent_tool_state import get_agent_tool_state_scope
    from agents.run_context import _ApprovalRecord
    from agents.tool_context import ToolContext

Ctx = RunContextWrapper[Any]
_STAMP = "callgate run "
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
    key = next((key for key in ctx._approvals if isinstance(key, str) and key.startswith(_STAMP)), None)
    last_outermost, last_scope = _last_uses.get(ctx._approvals[key], (outermost, scope)) if key else (outermost, scope)
    # The application may give one context to several runs. A state that is resumed twice keeps its scope.
    if key is None or (outermost is not None and last_outermost is not outermost and last_scope != scope):
        is_sure = outermost is not None and (key is not None or not _may_be_resumed(ctx))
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


def _may_be_resumed(ctx: Ctx) -> bool:
    """Tell whether a run that has no stamp may have paused before any of the gate's tools was offered to it."""
    if ctx._approvals:
        return True
    if not isinstance(ctx, ToolContext) or ctx.agent is None:
        return False
    # This is an agent that runs as a tool. The outer agent's context is out of its sight.
    pausing = [tool.name for tool in ctx.agent.tools if getattr(tool, "needs_approval", False)]
    return ctx.tool_name in pausing or (bool(pausing) and ctx.usage.requests > 1)
