"""A gate's tools and calls in the shapes that an MCP client reads."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from mcp import types

from callgate.files import PDF, File
from callgate.gate import Call
from callgate.gate.collecting import UNHEARD_SECONDS, is_for_the_mark
from callgate.gate.states import Cause
from callgate.jsontext import dumps
from callgate.mcp.confirm import lacks_confirmation
from callgate.mcp.content import block_text
from callgate.mcp.remote import RemoteTool
from callgate.tools import Tool

START_AFRESH = "start_afresh"
# The model reads all of these, and so may any text that steers it. None names a setting, or a command for a shell.
BROKEN_OFF = (
    "Error: this call could not be seen through, and it may or may not have run. Tell the user so. "
    "Making the same call again with the same arguments is safe: it will not run twice."
)
STOPPING = "Error: the server is restarting, so this request ran nothing. Make the same call again in a moment."
STALE_ANSWER = "That confirmation is used up or is not for this call, so nothing ran. Call again to be asked anew."
_WAITING = (
    "This call has not run: it is waiting for a person's approval, as {id}.{why} Tell the user so. "
    "Once it is approved, make the same call again with the same arguments, and it will run once."
)
_TO_CONFIRM = (
    "This call has not run: it is waiting for approval, as {id}, and the user must confirm it. A yes in this chat "
    "doesn't. Tell them so, with that id. Once they have, make the same call again with the same arguments."
)
_ASKED_AGAIN = (
    "This call has not run: it has changed since it was shown, so it is waiting for approval again, as {id}. "
    "Tell the user so, and make the same call again with the same arguments to have it shown anew."
)
_AFTER_UNTRUSTED = " This conversation holds untrusted text."
_HOW_TO_START_AFRESH = (
    "It asks because untrusted text was read, perhaps in an earlier chat. If the user is done with that text, they "
    f"can clear this chat and then choose this server's prompt {START_AFRESH}, which most clients show as a slash "
    "command. Only they may do that: tell them, and don't try it yourself."
)
_IN_THE_CONSOLE = "Give the user this link, where it can be answered: {link}"
_DEFERRED = (
    "This call was handed over and is under way, as {id}, but has not finished.{reference} Tell the user so. "
    "To learn its outcome, make the same call again later with the same arguments: that will not run it again."
)
_RUNNING = (
    "This repeats a call that is still running, as {id}, so it did not run again. Unless that call gives you its "
    "result, make the same call again later with the same arguments to learn the outcome."
)
_LATE = "This is the result of an earlier, equal call whose answer did not reach you. It did not run a second time."
_OLD = (
    "This is the outcome of an earlier, equal call, which ended {age} ago. Nothing ran just now. Tell the user so. "
    "Only if they then want it done anew, make the same call once more."
)
_APPROVED = "This call is approved and has not run yet. Tell the user so, and make the same call again later to run it."


def definition_of(tool: Tool, name: str) -> dict[str, Any]:
    """The hints are the gate's own view. No `outputSchema`: a cut or repeated result could not keep to it."""
    hints = {"readOnlyHint": tool.effect == "read", "idempotentHint": tool.idempotent}
    schema = {**tool.offered_parameters, "type": "object"}
    definition = {"name": name, "description": tool.description, "inputSchema": schema, "annotations": hints}
    if isinstance(tool, RemoteTool) and "title" in tool.definition:
        definition["title"] = tool.entry.clean(tool.definition["title"])
    return definition


def result_of(
    call: Call, tool: Tool | None, files: Sequence[File], public_url: str | None, *, modern: bool
) -> types.CallToolResult:
    if call.state == "waiting":
        return _not_run(call, _waiting_text(call, public_url))
    if call.state == "deferred":  # No error, which would invite the model to try another way.
        text = _DEFERRED.format(id=call.id, reference=f" {call.reason}" if call.reason else "")
        return types.CallToolResult(content=[types.TextContent(text="\n".join([*_edits(call), text]))])
    if call.state == "running":
        return _not_run(call, _RUNNING.format(id=call.id))
    if call.state == "approved":
        return _not_run(call, _APPROVED)
    if call.state != "done" and not (call.state == "repeat" and call.result is not None):
        return error_result(call.output)
    content, structured = _parts(call, tool)
    result: dict[str, Any] = {"content": [*content, *map(_block_of, files)], "isError": False}
    if isinstance(structured, dict) or (modern and structured is not None):
        result["structuredContent"] = structured
    return types.CallToolResult.model_validate(result)


def holding_text(call: Call, public_url: str | None) -> str:
    """Return what the person is shown while a call holds on for its approval."""
    return f"Waiting for approval: {_link_to(call, public_url) if public_url else call.id}"


def needs_stored_files(call: Call, tool: Tool | None) -> bool:
    """Tell whether a call has files that its result doesn't hold. A server's result does, unless it was too long."""
    return call.has_files and not (call.state == "done" and _is_from_server(call, tool))


def late_result(result: types.CallToolResult, call: Call, age: float) -> types.CallToolResult:
    """Say that another request made the call. Last week's outcome must not pass for that of today's request."""
    if age >= UNHEARD_SECONDS:
        count, unit = (age // 86400, "day") if age >= 86400 else (age // 3600, "hour")
        result.content.append(types.TextContent(text=_OLD.format(age=f"{count:.0f} {unit}{'s' * (count > 1)}")))
    elif call.state == "done":
        result.content.append(types.TextContent(text=_LATE))
    return result


def asked_again_result(call: Call) -> types.CallToolResult:
    return _not_run(call, _ASKED_AGAIN.format(id=call.id))


def error_result(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=True)


def _is_from_server(call: Call, tool: Tool | None) -> bool:
    """Tell whether a call's result is an MCP server's own. One that came through `complete` may be anything."""
    blocks = call.result.get("content") if isinstance(call.result, dict) else None
    return isinstance(tool, RemoteTool) and isinstance(blocks, list) and call.cause != Cause.COMPLETION


def _waiting_text(call: Call, public_url: str | None) -> str:
    """Say what to do, but not the call's reason, which is written for the approver."""
    text = _TO_CONFIRM if lacks_confirmation(call) else _WAITING
    lines = [text.format(id=call.id, why=_AFTER_UNTRUSTED if call.untrusted else "")]
    if public_url:
        lines.append(_IN_THE_CONSOLE.format(link=_link_to(call, public_url)))
    if call.untrusted and is_for_the_mark(call.asks):
        lines.append(_HOW_TO_START_AFRESH)
    return "\n".join(lines)


def _link_to(call: Call, public_url: str) -> str:
    return f"{public_url}/console/calls/{call.id}"


def _block_of(file: File) -> dict[str, Any]:
    data = b64encode(file.data).decode()
    if file.media_type != PDF:
        return {"type": "image", "data": data, "mimeType": file.media_type}
    uri = f"callgate://files/{file.sha256}/{quote(file.name or 'file.pdf', safe='')}"
    return {"type": "resource", "resource": {"uri": uri, "mimeType": PDF, "blob": data}}


def _not_run(call: Call, text: str) -> types.CallToolResult:
    return error_result("\n".join([*_edits(call), text]))


def _edits(call: Call) -> list[str]:
    """Return the line with which the output of a changed call begins: it tells the model what a person changed."""
    return call.output.split("\n", 1)[:1] if call.replaces else []


def _parts(call: Call, tool: Tool | None) -> tuple[list[Any], Any]:
    """The content and the structured content. Both are whole unless the text is over the tool's `max_result`."""
    told = [{"type": "text", "text": call.output}]
    if tool is None or call.state == "repeat" or not isinstance(call.result, dict):
        return told, None
    if not _is_from_server(call, tool):
        return told, None if "\n[truncated: " in call.output else call.result
    blocks = call.result["content"]
    texts = [block_text(block) for block in blocks]
    if not any(block["type"] == "text" for block in blocks):  # A client then gives its model the structured content.
        texts.append(dumps(call.result.get("structuredContent")))
    if len("\n".join(texts)) <= tool.max_result:
        edits = [{"type": "text", "text": text} for text in _edits(call)]
        return edits + blocks if blocks else told, call.result.get("structuredContent")
    return told + [block for block in blocks if "text" not in block.get("resource", block)], None
