"""Finding the run that a Pydantic AI call belongs to: the one that took the user's prompt.

Each `Agent.run` has an id of its own, also when it only goes on after a pause or runs inside another's tool.
"""

from typing import Any

from callgate.adapters.base import RunStart
from callgate.adapters.recent import Recent
from callgate.errors import needs_extra

with needs_extra("pydantic-ai"):
    from pydantic_ai import RunContext
    from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, UserPromptPart

Ctx = RunContext[Any]
ANSWER_PARTS = ("tool-return", "retry-prompt", "retry-feedback")
_starts = Recent[RunStart]()
"""By the id of each `Agent.run`, as found when it began. History processors may change its messages later."""


def note_start(ctx: Ctx, outer: Ctx | None = None) -> RunStart:
    """Return where the run of this `Agent.run` began. `outer` is the run that is current as this one begins."""
    if outer is not None and outer.run_id != ctx.run_id and not _follows(ctx, outer):
        return _starts.keep(ctx.run_id, note_start(outer))
    # Pydantic AI also reports a prompt that it has found in the last request of the history.
    earlier = [each for each in ctx.messages[-1:] if each.run_id != ctx.run_id and isinstance(each, ModelRequest)]
    is_from_history = any(part.content is ctx.prompt for each in earlier for part in _prompts(each))
    if ctx.prompt is not None and not is_from_history:
        return _starts.keep(ctx.run_id, RunStart(ctx.run_id, True, (ctx.run_id, "prompt")))
    return _starts.keep(ctx.run_id, _start_in(ctx.messages, ctx.run_id))


def start_of(ctx: Ctx, reply: ModelResponse | None) -> RunStart:
    """Return where the run of a reply began. One that was paused at stays in its run, even if a new prompt follows."""
    start = note_start(ctx)
    if reply is not None and reply.run_id != ctx.run_id and start.mark == ctx.run_id:
        return _start_in(ctx.messages, ctx.run_id)
    return start


def _follows(ctx: Ctx, outer: Ctx) -> bool:
    """Tell whether this is the next turn of a run that has answered, but whose `async with` block is still open."""
    last = next((each for each in reversed(ctx.messages) if isinstance(each, ModelResponse)), None)
    return outer.tool_name is None and last is not None and last.run_id == outer.run_id and not last.tool_calls


def _start_in(messages: list[ModelMessage], run_id: str | None) -> RunStart:
    """Find the start of the run that a history is in the midst of."""
    invocation, opening, runs = (run_id, "history"), None, set[str | None]()
    for message in messages:
        is_first = message.run_id is None or message.run_id not in runs
        if is_first and _prompts(message) and not any(part.part_kind in ANSWER_PARTS for part in message.parts):
            opening = message
        runs.add(message.run_id)
    if opening is not None and opening is messages[-1]:
        return RunStart(opening.run_id or _prompts(opening)[-1].timestamp.timestamp(), True, invocation)
    last = next((each for each in reversed(messages) if isinstance(each, ModelResponse)), None)
    if last is None:
        return RunStart(run_id, True, invocation)
    if opening is not None and last.run_id is not None and last.run_id == opening.run_id:
        return RunStart(last.run_id, True, invocation)
    return RunStart(last.run_id or last.timestamp.timestamp(), False, invocation)


def _prompts(message: ModelMessage) -> list[UserPromptPart]:
    return [part for part in message.parts if isinstance(part, UserPromptPart)]
