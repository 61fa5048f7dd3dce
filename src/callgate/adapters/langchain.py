"""A gate's tools in LangChain and LangGraph."""

import asyncio
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, NoReturn

from pydantic import BaseModel

from callgate.adapters.base import Adapter, shown
from callgate.blocking import run_blocking
from callgate.errors import NotFound, needs_extra
from callgate.gate import framework_door
from callgate.gate.framework_door import FrameworkReply
from callgate.gate.states import UNSTARTED
from callgate.gate.views import Call
from callgate.ledger.rows import new_id
from callgate.models import untrusted
from callgate.models.offers import loose_schema
from callgate.models.payload import as_objects

with needs_extra("langchain"):
    from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage
    from langchain_core.runnables import ensure_config
    from langchain_core.tools import BaseTool, ToolException
    from langgraph.prebuilt import ToolRuntime
    from langgraph.runtime import get_runtime
    from langgraph.types import Command, Interrupt, interrupt

Ctx = ToolRuntime[Any, Any]
_RUNTIME = "callgate_runtime"
_NOT_WHOLE = ("length", "max_tokens", "incomplete", "content_filter", "refusal", "model_context_window_exceeded")
_OWN_BLOCKS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "reasoning_content")
"""The blocks that only LangChain has, of those that a model writes by itself."""
_GRACE_SECONDS, _POLL_SECONDS = 5.0, 0.005
_pausing = threading.Lock()


class GateTools(Adapter[Ctx, Any, Command[Any]]):
    """`create_agent(model, gated.tools)` or `ToolNode(gated.tools)`. A waiting call is an `interrupt`.

    With no `conversation`, it is the `thread_id`. A pause is a graph's result, or its state from `get_state`.
    """

    @property
    def tools(self) -> list[BaseTool]:
        """The gate's tools as they are now."""
        catalogue = self._runtime.catalogue.now()
        return [
            _Tool(name=name, description=description, args_schema=loose_schema(parameters), adapter=self)
            for name, description, parameters in catalogue.definitions(catalogue.tools)
        ]

    async def resume(self, paused: Any) -> Command[Any]:
        return Command(resume={each.id: True for each in _ours(paused)})

    def _run_ids(self, paused: Any) -> list[str]:
        return [each.value["run_id"] for each in _ours(paused)]

    async def _invoke(self, wire_name: str, arguments: dict[str, Any], runtime: Ctx) -> tuple[Call, str]:
        messages, name = _messages(runtime.state), self._own_name(wire_name)
        origin = self._locate(runtime, messages)
        if self._is_write(name) and (ahead := self._write_before(runtime.tool_call_id, messages)):
            await self._until_recorded(origin.call_id(ahead["id"], self._own_name(ahead["name"]), ahead["args"]))
        return await framework_door.call(self._runtime, origin, runtime.tool_call_id, name, arguments)

    async def _until_recorded(self, call_id: str) -> None:
        """A reply's calls start side by side. Once the one ahead is on record, the gate keeps their order."""
        deadline = time.monotonic() + _GRACE_SECONDS  # Middleware may keep it from ever coming.
        while time.monotonic() < deadline:
            with suppress(NotFound):
                await self.gate.get_call(call_id)
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _locate(self, runtime: Ctx, messages: list[BaseMessage]) -> FrameworkReply:
        config = runtime.config.get("configurable", {})
        thread = str(config["thread_id"]) if config.get("thread_id") is not None else None
        # With no messages to go by, a graph's task is what stays the same in a replay.
        turn: Any = config.get("checkpoint_ns") or new_id("turn")
        reply, step, whole, source, said = turn, 0, True, None, []
        is_users_turn = True
        for before, message in zip([None, *messages], messages, strict=False):
            source, is_users_turn = source or _untrusted_source(message), _is_users_turn(message, is_users_turn)
            if isinstance(message, AIMessage):
                stops = (message.response_metadata.get(key) for key in ("finish_reason", "stop_reason", "status"))
                reply, step, whole = message.id or reply, step + 1, not any(stop in _NOT_WHOLE for stop in stops)
            elif isinstance(message, HumanMessage):
                # Not its own id, which is made anew if the process dies before the next checkpoint.
                turn, step = [before and before.id, str(message.text)], 0
                if is_users_turn:
                    said.append(untrusted.typed_text(message.content))
        origin = self._reply(runtime, thread, turn, reply, step, whole)
        return origin._replace(untrusted=source, said=() if _is_nested(runtime) else said)

    def _write_before(self, provider_id: str | None, messages: list[BaseMessage]) -> ToolCall | None:
        """The nearest earlier write of this call's reply that has no result yet."""
        since = takewhile(lambda message: not isinstance(message, AIMessage), reversed(messages))
        answered, ahead = {message.tool_call_id for message in since if isinstance(message, ToolMessage)}, None
        for call in next((each.tool_calls for each in reversed(messages) if isinstance(each, AIMessage)), []):
            if call["id"] == provider_id:
                return ahead
            if self._is_write(self._own_name(call["name"])) and call["id"] not in answered:
                ahead = call
        return None

    def _is_write(self, name: str) -> bool:
        return name in self.gate.tools and self.gate.tools[name].effect == "write"


class _Injected(BaseModel):
    model_config = {"arbitrary_types_allowed": True}

    callgate_runtime: ToolRuntime[Any, Any]


class _Tool(BaseTool):
    adapter: Any
    handle_tool_error: bool = True

    def get_input_schema(self, config: Any = None) -> type[BaseModel]:
        """Asks a `ToolNode` for its runtime. The model is shown `args_schema`."""
        return _Injected

    def run(self, tool_input: Any, *args: Any, **options: Any) -> Any:
        return super().run(_with_runtime(tool_input, options), *args, **options)

    async def arun(self, tool_input: Any, *args: Any, **options: Any) -> Any:
        return await super().arun(_with_runtime(tool_input, options), *args, **options)

    def _run(self, /, callgate_runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
        adapter: GateTools = self.adapter
        call, output = run_blocking(adapter._invoke(self.name, arguments, callgate_runtime))
        return _result(call, output, callgate_runtime)

    async def _arun(self, /, callgate_runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
        call, output = await self.adapter._invoke(self.name, arguments, callgate_runtime)
        return _result(call, output, callgate_runtime)


def _result(call: Call, output: str, runtime: Ctx) -> str:
    if call.state in UNSTARTED and "checkpoint_ns" in runtime.config.get("configurable", {}):
        _pause(call)
    if call.is_error:
        raise ToolException(output)
    return output


def _pause(call: Call) -> NoReturn:
    """The ledger has just said that the call waits, so whatever the graph was resumed with is no answer."""
    with _pausing:  # The threads of one ToolNode share a count of its interrupts.
        while True:
            interrupt(shown(call))


def _with_runtime(tool_input: Any, options: dict[str, Any]) -> Any:
    """A `ToolNode` adds its runtime to the arguments. Where other code invokes the tool, make one."""
    if not isinstance(tool_input, dict) or isinstance(tool_input.get(_RUNTIME), ToolRuntime):
        return tool_input
    context = None
    with suppress(RuntimeError, LookupError, AttributeError):  # Outside a graph too.
        context = get_runtime().context
    config = ensure_config(options.get("config"))
    runtime: Ctx = ToolRuntime({}, context, config, lambda chunk: None, options.get("tool_call_id"), None)
    return {**tool_input, _RUNTIME: runtime}


def _messages(state: Any) -> list[BaseMessage]:
    found = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", state)
    return [message for message in found if isinstance(message, BaseMessage)] if isinstance(found, list) else []


def _is_users_turn(message: BaseMessage, was_users_turn: bool) -> bool:
    """Tell whether the user has the word at this message. Only the model's final answer gives it back to them.

    A tool can add a `HumanMessage` with a `Command`. Middleware and other agents put a mark or a name on theirs, and a
    summary hides whether the message after it came from a tool.
    """
    if isinstance(message, AIMessage):
        return not (message.tool_calls or message.invalid_tool_calls)
    if isinstance(message, HumanMessage):
        return was_users_turn and not (message.name or message.additional_kwargs)
    return was_users_turn and not isinstance(message, ToolMessage)


def _is_nested(runtime: Ctx) -> bool:
    """Tell whether this graph runs inside another, whose model may have written its input."""
    own = runtime.config.get("configurable", {}).get("checkpoint_ns", "")
    # A graph that is given a `thread_id` starts its namespace anew, but inherits the outer one in its metadata.
    return "|" in own or (runtime.config.get("metadata", {}).get("checkpoint_ns") or own) != own


def _untrusted_source(message: BaseMessage) -> str | None:
    """Name an attachment in a user's message, or what the provider's own tools put in a reply."""
    if not isinstance(message, AIMessage):
        return None if isinstance(message, ToolMessage) else untrusted.in_message(message.content)
    extras = {key: value for key, value in message.additional_kwargs.items() if not key.startswith("__")}
    return (
        untrusted.in_parts(as_objects(message.content), _OWN_BLOCKS)
        or untrusted.in_chat_message(extras)
        or untrusted.in_metadata(message.response_metadata)
    )


def _ours(paused: Any) -> list[Interrupt]:
    found = paused.get("__interrupt__", ()) if isinstance(paused, Mapping) else paused.interrupts
    return [each for each in found if isinstance(each.value, dict) and "callgate_id" in each.value]
