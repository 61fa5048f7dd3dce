"""Giving the images and PDFs of a tool's result to a model under the Agents SDK."""

import base64
from collections.abc import Container, Sequence
from typing import Any

from callgate.errors import needs_extra
from callgate.files import PDF, File, pdf_name
from callgate.models.payload import as_objects

with needs_extra("openai-agents"):
    from agents import ToolOutputFileContent, ToolOutputImage, ToolOutputText
    from agents.models.fake_id import FAKE_RESPONSES_ID

Output = str | list[ToolOutputText | ToolOutputImage | ToolOutputFileContent]


def with_files(text: str, files: Sequence[File]) -> Output:
    return [ToolOutputText(text=text), *map(_part, files)] if files else text


def move_files_for_chat(items: list[Any], tool_names: Container[str]) -> None:
    """Change one request's input so that these tools' files follow their results, in a message with the user's role.

    Chat Completions takes only text from a tool, so the SDK would drop them. It gives that format's calls a fake id.
    """
    moved: list[Any] = []
    call_ids, files = set[str](), list[Any]()
    for item in items:
        if (kind := item.get("type")) == "function_call":
            is_ours = item.get("name") in tool_names and item.get("id", FAKE_RESPONSES_ID) == FAKE_RESPONSES_ID
            (call_ids.add if is_ours else call_ids.discard)(item["call_id"])
        if kind != "function_call_output" and files:
            moved.append({"role": "user", "content": files})
            files = []
        if kind == "function_call_output" and item["call_id"] in call_ids and (parts := as_objects(item["output"]))[1:]:
            item = {**item, "output": parts[:1]}
            files += [{"type": "input_text", "text": f"From the result of {item['call_id']}:"}, *parts[1:]]
        moved.append(item)
    items[:] = [*moved, {"role": "user", "content": files}] if files else moved


def _part(file: File) -> ToolOutputImage | ToolOutputFileContent:
    url = f"data:{file.media_type};base64,{base64.b64encode(file.data).decode()}"
    if file.media_type == PDF:
        return ToolOutputFileContent(file_data=url, filename=pdf_name(file.name))
    return ToolOutputImage(image_url=url, detail="auto")
