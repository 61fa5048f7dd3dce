"""Finding where the run of a LangGraph call began: at the checkpoint that took the user's message, if there is one.

Middleware may summarise or trim a graph's messages, but not its checkpoints. Without those, a run is known by its
first reply, and lasts as long as the invocation.
"""

import asyncio
import time
from collections.abc import Mapping
from typing import Any

from callgate.adapters.base import RunStart
from callgate.adapters.langchain_messages import has_calls, histories_in, is_result
from callgate.adapters.recent import Recent
from callgate.errors import Conflict, needs_extra
from callgate.ledger.rows import new_id

with needs_extra("langchain"):
    from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, convert_to_messages
    from langchain_core.runnables import RunnableConfig
    from langgraph.checkpoint.base import CheckpointTuple

_SAVE_SECONDS, _POLL_SECONDS = 30.0, 0.005
_NOT_IN_CHECKPOINTS = ""
_COMMAND_TASK = "00000000-0000-0000-0000-000000000000"
"""The task id under which LangGraph stores the update in a `Command` that a graph is invoked with."""
_first_checkpoints = Recent[str]()
"""The first checkpoint of each checkpoint's run, so that each step reads only those that are new."""


async def first_checkpoint(config: RunnableConfig, *, is_async: bool) -> str | None:
    """Return the id of the outermost graph's checkpoint at which this run began, if checkpoints show that."""
    settings = config.get("configurable", {})
    saver, checkpoints = settings.get("__pregel_checkpointer"), settings.get("checkpoint_map")
    if not saver or not checkpoints or _saves_only_at_exit(config):
        return None
    namespace = min(checkpoints, key=len)
    latest = checkpoints[namespace]

    async def load(checkpoint_id: str) -> CheckpointTuple | None:
        address = {"configurable": {**settings, "checkpoint_ns": namespace, "checkpoint_id": checkpoint_id}}
        found = await (saver.aget_tuple(address) if is_async else asyncio.to_thread(saver.get_tuple, address))
        return found if found and found.checkpoint["id"] == checkpoint_id else None

    if (first := _first_checkpoints.get(latest)) is not None:
        return first or None
    deadline = time.monotonic() + _SAVE_SECONDS
    while (child := await load(latest)) is None:  # By default, LangGraph saves in the background.
        if time.monotonic() > deadline:
            raise Conflict("The checkpointer has not saved this step, so its calls did not run. Check it, and resume.")
        await asyncio.sleep(_POLL_SECONDS)
    while (first := _started_by_input(child)) is None:
        parent_id = child.parent_config["configurable"]["checkpoint_id"] if child.parent_config else None
        parent = await load(parent_id) if parent_id else None
        if parent is None or _has_a_gap(parent, child):
            first = _NOT_IN_CHECKPOINTS
        elif _takes_a_message(parent, child):
            first = child.checkpoint["id"]
        elif (first := _first_checkpoints.get(parent_id)) is None:
            child = parent
            continue
        break
    return _first_checkpoints.keep(latest, first) or None


def run_start(config: RunnableConfig, first: str | None, messages: list[BaseMessage], *, by_model: bool) -> RunStart:
    """Describe the start of a call's run. `messages` end with the call's reply, and `first` is its first checkpoint."""
    settings = config.get("configurable", {})
    # One invocation has one `RunControl`, which its subgraphs share.
    control = getattr(settings.get("__pregel_runtime"), "control", None)
    invocation = control and (control, first)
    # The outer graph's run is out of sight, and that graph may invoke this one again.
    is_sure = not _has_a_thread_of_its_own(config)
    if first:
        return RunStart(first, is_sure, invocation)
    if not messages:  # Code that invokes a tool for a model, outside any graph, shows nothing of its loop.
        return RunStart(new_id("run"), is_sure and (bool(control) or not by_model), invocation)

    places = (place for place, each in enumerate(messages) if isinstance(each, HumanMessage) and not is_result(each))
    asked = max(places, default=-1)
    is_sure = is_sure and asked >= 0 and _opens_a_turn(messages, asked)
    if is_sure and _saves_only_at_exit(config) and not is_nested(config):
        # After a crash the thread is as it was, and the application sends the same message again.
        before = messages[asked - 1].id if asked else str(settings.get("thread_id"))
        return RunStart([before, str(messages[asked].text)], True, invocation)
    first_reply = next(place for place in range(asked + 1, len(messages)) if isinstance(messages[place], AIMessage))
    return RunStart(identity_of_reply(messages[: first_reply + 1]), is_sure, invocation)


def identity_of_reply(messages: list[BaseMessage]) -> Any:
    """Return a JSON value that tells the last of these messages from other replies."""
    reply = messages[-1]
    assert isinstance(reply, AIMessage)
    if reply.id is None:
        return [[str(each.text) for each in messages], [call["id"] for call in reply.tool_calls]]
    is_from_cache = "total_cost" in (reply.usage_metadata or {})  # It then has the id of the reply that was cached.
    return [reply.id, messages[-2].id] if is_from_cache and len(messages) > 1 else reply.id


def is_nested(config: RunnableConfig) -> bool:
    """Tell whether this graph runs inside another, whose model may have written its input."""
    return "|" in config.get("configurable", {}).get("checkpoint_ns", "") or _has_a_thread_of_its_own(config)


def _has_a_thread_of_its_own(config: RunnableConfig) -> bool:
    """Recognise an inner graph that was given a `thread_id`. Only its metadata is still the outer graph's."""
    settings, metadata = config.get("configurable", {}), config.get("metadata", {})
    keys = ["thread_id"] if "|" in settings.get("checkpoint_ns", "") else ["thread_id", "checkpoint_ns"]
    return any(metadata.get(key) and settings.get(key) and str(metadata[key]) != str(settings[key]) for key in keys)


def _saves_only_at_exit(config: RunnableConfig) -> bool:
    settings = config.get("configurable", {})
    return bool(settings.get("__pregel_checkpointer")) and settings.get("__pregel_durability") == "exit"


def _started_by_input(saved: CheckpointTuple) -> str | None:
    """Return this checkpoint's id if the input that it holds starts a run, or None if the run began before it."""
    if saved.metadata.get("source") != "input":
        return None
    given = saved.checkpoint["channel_values"].get("__start__")
    if isinstance(given, Mapping) and isinstance(given.get("messages"), list):
        try:
            messages = convert_to_messages(given["messages"])
        except (ValueError, NotImplementedError):  # The graph keeps something of its own under that key.
            return saved.checkpoint["id"]
        if not any(isinstance(each, HumanMessage) for each in messages):
            if len(given) == 1 and saved.parent_config and all(isinstance(each, ToolMessage) for each in messages):
                return None
        elif is_result(messages[-1]) or has_calls(messages[-1]):  # A history in mid-run was handed in.
            return _NOT_IN_CHECKPOINTS
    return saved.checkpoint["id"]


def _has_a_gap(parent: CheckpointTuple, child: CheckpointTuple) -> bool:
    """Tell whether the steps between two checkpoints were never saved, so that one of them may have taken input."""
    return child.metadata.get("source") == "loop" and child.metadata["step"] > parent.metadata["step"] + 1


def _takes_a_message(parent: CheckpointTuple, child: CheckpointTuple) -> bool:
    """Tell whether a user's next message came in between, by `update_state`, a `Command` or an answered interrupt."""
    writes = parent.pending_writes or ()
    is_resumed = any(task == _COMMAND_TASK or channel == "__resume__" for task, channel, _ in writes)
    if not is_resumed and child.metadata.get("source") != "update":
        return False
    known = {each.id or str(each.text) for found in histories_in(parent.checkpoint["channel_values"]) for each in found}
    return any(
        isinstance(each, HumanMessage) and (each.id or str(each.text)) not in known and _opens_a_turn(found, place)
        for found in histories_in(child.checkpoint["channel_values"])
        for place, each in enumerate(found)
    )


def _opens_a_turn(messages: list[BaseMessage], place: int) -> bool:
    """Tell whether a `HumanMessage` is neither a summary nor in the midst of the model's calls."""
    before = next((each for each in reversed(messages[:place]) if isinstance(each, AIMessage | ToolMessage)), None)
    is_amid_calls = before is not None and (isinstance(before, ToolMessage) or has_calls(before))
    return not is_amid_calls and "lc_source" not in messages[place].additional_kwargs
