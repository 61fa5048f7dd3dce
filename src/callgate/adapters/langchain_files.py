"""Giving the images and PDFs of a tool's result to a model under LangChain."""

import base64
from collections.abc import Sequence
from typing import Any

from callgate.adapters.langchain_messages import FILES_OF_RESULT, messages_in, place_of_reply
from callgate.errors import needs_extra
from callgate.files import PDF, File, pdf_name

with needs_extra("langchain"):
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
    from langgraph.prebuilt import ToolRuntime
    from langgraph.types import Command

_NOT_SHOWN = "Its files can't be shown to you here."


def with_files(
    name: str, text: str, files: Sequence[File], reply: AIMessage | None, runtime: ToolRuntime[Any, Any]
) -> Any:
    """Return a tool's output.

    Chat Completions refuses a file in a tool's message, and would then refuse the thread for good. There the files
    follow in a message with the user's role, which may only come after all results of the reply.
    """
    if not files:
        return text
    blocks: list[str | dict[str, Any]] = [_block(file) for file in files]
    if reply is None and runtime.tool_call_id:  # Nothing shows which format the model speaks.
        return f"{text}\n{_NOT_SHOWN}"
    if reply is None or not str(reply.response_metadata.get("finish_reason")).startswith(("tool_calls", "stop")):
        return [{"type": "text", "text": text}, *blocks]
    call_id = runtime.tool_call_id
    takes_commands = runtime.execution_info and not isinstance(runtime.state, list)
    is_in_messages = place_of_reply(messages_in(runtime.state), call_id) is not None
    if not (takes_commands and is_in_messages):
        return f"{text}\n{_NOT_SHOWN}"
    if reply.tool_calls[-1]["id"] != call_id:
        return f"{text}\n{_NOT_SHOWN} They can if this is the last call in your reply."
    caption = {"type": "text", "text": f"From the result of {call_id}:"}
    shown = HumanMessage([caption, *blocks], additional_kwargs={"lc_source": FILES_OF_RESULT})
    return Command(update={"messages": [ToolMessage(text, tool_call_id=call_id, name=name), shown]})


def _block(file: File) -> dict[str, Any]:
    block = {"base64": base64.b64encode(file.data).decode(), "mime_type": file.media_type}
    if file.media_type == PDF:
        return {"type": "file", **block, "extras": {"filename": pdf_name(file.name)}}
    return {"type": "image", **block}
