"""A gate's tools in Pydantic AI."""

import copy
from typing import Any, Self

from callgate.adapters import stop_reasons
from callgate.adapters.base import Adapter, ReplyIdentity, read_strictly, shown
from callgate.adapters.pydantic_ai_progress import CallgateProgress, emitting_progress
from callgate.adapters.pydantic_ai_runs import ANSWER_PARTS, note_start, start_of
from callgate.errors import ConfigError, needs_extra
from callgate.gate import framework_door
from callgate.gate.framework_door import FrameworkReply
from callgate.gate.states import UNSTARTED
from callgate.models import untrusted
from callgate.models.offers import loose_schema

with needs_extra("pydantic-ai"):
    from pydantic_ai import AgentRunResult, DeferredToolRequests, DeferredToolResults, RunContext, ToolDefinition
    from pydantic_ai._run_context import get_current_run_context
    from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ToolFailed
    from pydantic_ai.messages import BinaryContent, ModelMessage, ModelRequest, ModelResponse, UserPromptPart
    from pydantic_ai.result import StreamedRunResult, StreamedRunResultSync
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

__all__ = ["CallgateProgress", "GateTools"]

Ctx = RunContext[Any]
Paused = AgentRunResult[Any] | DeferredToolRequests
_UNREAD = "callgate_unread"
_OWN_PARTS = ("text", "thinking", "compaction", "tool-call")
_TEXT_KINDS = ("text-content", "structured-content", "cache-point")


class GateTools(Adapter[Ctx, Paused, DeferredToolResults], AbstractToolset[Any]):
    """`Agent(..., toolsets=[gated], output_type=[str, DeferredToolRequests])`.

    A waiting call is among the requests' `approvals`, and a deferred one among their `calls`.
    With no `conversation`, it is the run's `conversation_id`.
    """

    _is_outermost_run = False
    """Whether the run is known not to be inside another, whose model may have written its prompt."""

    @property
    def id(self) -> str:
        return "callgate"

    async def for_run(self, ctx: Ctx) -> Self:
        own, outer = copy.copy(self), get_current_run_context()  # From now on, this run will be the current one.
        own._is_outermost_run = outer is None
        note_start(ctx, outer)
        return own

    async def get_tools(self, ctx: Ctx) -> dict[str, ToolsetTool[Any]]:
        catalogue, tools = self._runtime.catalogue.now(), {}
        names = [name for name in catalogue.tools if self._offers(name, ctx)]
        for name, (wire_name, description, parameters) in zip(names, catalogue.definitions(names), strict=True):
            definition = ToolDefinition(
                name=wire_name,
                description=description,
                parameters_json_schema=loose_schema(parameters),
                sequential=catalogue.tools[name].effect == "write",
            )
            tools[wire_name] = ToolsetTool(toolset=self, tool_def=definition, max_retries=1, args_validator=_Reader())
        return tools

    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: Ctx, tool: ToolsetTool[Any]) -> Any:
        unread = tool_args.get(_UNREAD)
        arguments = str(unread) if isinstance(unread, _Text) else tool_args
        reply = next((each for each in reversed(ctx.messages) if isinstance(each, ModelResponse)), None)
        origin = await self._locate(ctx, reply)
        requested = origin.requested(ctx.tool_call_id, self._own_name(name), arguments)
        provider_ids = [each.tool_call_id for each in reply.tool_calls] if reply else []
        if ctx.tool_call_approved and ctx.tool_call_id and provider_ids.count(ctx.tool_call_id) < 2:
            requested = await framework_door.check_edit(self._runtime, origin, ctx.tool_call_id, requested)
        async with emitting_progress(ctx) as emit:
            call, output = await framework_door.call(self._runtime, origin, requested, on_progress=emit)
        if call.state in UNSTARTED:  # Waiting, or behind a write of its reply that is.
            raise ApprovalRequired(shown(call))
        if self._waits_for_outcome(call):
            raise CallDeferred(shown(call))
        if call.is_error:
            raise ToolFailed(output)
        files = [BinaryContent(each.data, media_type=each.media_type) for each in await self._runtime.files_of(call)]
        return [output, *files] if files else output

    async def resume(self, paused: Paused) -> DeferredToolResults:
        # This only lets Pydantic AI ask the gate again, so a deferred call's result too comes from the ledger.
        return DeferredToolResults(approvals=dict.fromkeys(_ours(paused), True))

    async def _run_ids(self, paused: Paused) -> list[str]:
        return list(_ours(paused).values())

    async def _locate(self, ctx: Ctx, reply: ModelResponse | None) -> FrameworkReply:
        turn, step, source, said = None, 0, None, []
        runs: set[str | None] = {None}  # A message with no run was made by hand, as a summary is.
        for message in ctx.messages:
            source = source or _untrusted_source(message)
            if isinstance(message, ModelResponse):
                step += 1
            elif prompts := [part for part in message.parts if isinstance(part, UserPromptPart)]:
                turn, step = prompts[-1].timestamp.timestamp(), 0
                if message.run_id not in runs and len(prompts) == 1:
                    said.append(_typed_text(prompts[0], message, ctx))
            runs.add(message.run_id)
        value = [reply.timestamp.timestamp(), reply.provider_response_id] if reply else ctx.run_id
        identity = ReplyIdentity(value, step, (turn or value, value))
        origin = await self._reply(ctx, ctx.conversation_id, start_of(ctx, reply), identity)
        is_whole = reply is None or _is_whole(reply)
        return origin._replace(is_whole=is_whole, untrusted=source, said=said if self._is_outermost_run else ())


def _is_whole(reply: ModelResponse) -> bool:
    """Tell whether a reply was neither cut off nor filtered. `provider_details` has the provider's own reason."""
    details = reply.provider_details or {}
    verdict = stop_reasons.is_whole({"details": details, "finish_reason": reply.finish_reason})
    # A stream that ends right after a call's name leaves no broken JSON to show it.
    may_lack_arguments = reply.provider_url and any(call.args in ("", None) for call in reply.tool_calls)
    return reply.state == "complete" and (not may_lack_arguments if verdict is None else verdict)


def _typed_text(prompt: UserPromptPart, request: ModelRequest, ctx: Ctx) -> str:
    """Return what the user typed in the first request of a run. Tools and hooks write the prompts of its later ones."""
    is_resumed = any(part.part_kind in ANSWER_PARTS for part in request.parts)
    is_rewritten = request.run_id == ctx.run_id and prompt.content != ctx.prompt
    if is_resumed or is_rewritten or request.conversation_id != ctx.conversation_id:
        return ""
    contents = [prompt.content] if isinstance(prompt.content, str) else prompt.content
    return "\n\n".join(content for content in contents if isinstance(content, str))


def _untrusted_source(message: ModelMessage) -> str | None:
    """Name an attachment in a request, or what the provider's own tools put in a response."""
    if isinstance(message, ModelResponse):
        for part in message.parts:
            if part.part_kind not in _OWN_PARTS:
                return untrusted.hosted(getattr(part, "tool_name", part.part_kind))
            if getattr(part, "citations", None):
                return untrusted.hosted("citations")
        details = message.provider_details or {}
        metadata = {"model": message.model_name, "usage": message.usage.details, **details}
        return untrusted.in_parts([{**details, "type": "text"}]) or untrusted.in_metadata(metadata)
    for prompt in message.parts:
        if isinstance(prompt, UserPromptPart) and not isinstance(prompt.content, str):
            for content in prompt.content:
                if not isinstance(content, str) and content.kind not in _TEXT_KINDS:
                    return untrusted.attachment(content.kind)
    return None


class _Text(str):
    """Arguments that aren't strict JSON. A model can't make one of these."""


class _Reader:
    """Stands in for Pydantic's validator, so that the gate judges what the model sent."""

    def validate_json(self, input: str | bytes | bytearray, **options: Any) -> dict[str, Any]:
        arguments = read_strictly(input if isinstance(input, str) else input.decode(errors="surrogateescape"))
        return arguments if isinstance(arguments, dict) else {_UNREAD: _Text(arguments)}

    def validate_python(self, input: Any, **options: Any) -> Any:
        return input


def _ours(paused: Paused) -> dict[str, str]:
    """Our run for each of the provider's call ids."""
    if isinstance(paused, StreamedRunResult | StreamedRunResultSync):
        raise ConfigError("A stream doesn't show which calls wait. Pass what its get_output() returns.")
    requests = paused.output if isinstance(paused, AgentRunResult) else paused
    details = requests.metadata if isinstance(requests, DeferredToolRequests) else {}
    return {call_id: said["run_id"] for call_id, said in details.items() if "callgate_id" in said}
