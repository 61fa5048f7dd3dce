"""A gate's tools and calls in the shapes that an MCP client reads."""

from typing import Any

from mcp import types

from callgate.gate import Call
from callgate.mcp.remote import RemoteTool, text_of
from callgate.tools import Tool

_WAITING = (
    "This call has not run: it is waiting for a person's approval, as {call.id}. {call.reason} Tell the user so. "
    "Once it is approved, make the same call again with the same arguments, and it will run once."
)
_APPROVED = "This call is approved and has not run yet. Make the same call again to run it."


def definition_of(tool: Tool, name: str) -> dict[str, Any]:
    """The hints are the gate's own view. No `outputSchema`: a cut or repeated result could not keep to it."""
    hints = {"readOnlyHint": tool.effect == "read", "idempotentHint": tool.idempotent}
    schema = {**tool.parameters, "type": "object"}
    definition = {"name": name, "description": tool.description, "inputSchema": schema, "annotations": hints}
    if isinstance(tool, RemoteTool) and "title" in tool.definition:
        definition["title"] = tool.definition["title"]
    return definition


def result_of(call: Call, tool: Tool | None, *, modern: bool) -> types.CallToolResult:
    if call.state == "waiting":
        return error_result(_WAITING.format(call=call))
    if call.state == "approved":
        return error_result(_APPROVED)
    if call.state != "done" and not (call.state == "repeat" and call.result is not None):
        return error_result(call.output)
    content, structured = _parts(call, tool)
    result: dict[str, Any] = {"content": content, "isError": False}
    if isinstance(structured, dict) or (modern and structured is not None):
        result["structuredContent"] = structured
    return types.CallToolResult.model_validate(result)


def error_result(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=True)


def _parts(call: Call, tool: Tool | None) -> tuple[list[Any], Any]:
    """The content and the structured content. Both are whole unless the text is over the tool's `max_result`."""
    told = [{"type": "text", "text": call.output}]
    if tool is None or call.state == "repeat" or not isinstance(call.result, dict):
        return told, None
    if not isinstance(tool, RemoteTool):
        return told, None if "\n[truncated: " in call.output else call.result
    blocks = call.result["content"]
    if len(text_of(call.result)) <= tool.max_result:
        return blocks or told, call.result.get("structuredContent")
    return told + [block for block in blocks if "text" not in block.get("resource", block)], None
