"""Check the content parts of users' messages and tools' results. This shares no code with what writes them."""

import base64
import re
from typing import Any

from callgate.models.wire import Api, Item
from callgate.testing.history import Refusal, require

_KINDS = {"input_text", "input_image", "input_file", "text", "image_url", "file", "image", "document", "callgate_file"}
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_PDF = ("application/pdf",)


def check_parts(api: Api, body: Item) -> None:
    """Raise `Refusal` for a part of another format, or an image or a PDF in the wrong shape."""
    items = body["input" if api == "responses" else "messages"]
    check = {"responses": _check_responses_part, "chat": _check_chat_part, "anthropic": _check_anthropic_part}[api]
    for item in _listed(items):
        if item.get("role") == "tool":
            is_text = all(part["type"] == "text" for part in _listed(item["content"]))
            require(is_text, "A tool message can hold only text.")
        elif item.get("role") == "user" or item.get("type") == "function_call_output":
            for part in _listed(item.get("content", item.get("output"))):
                check(part)


def _listed(content: Any) -> list[Item]:
    return content if isinstance(content, list) else []


def _refuse_foreign(kind: str, own: tuple[str, ...]) -> None:
    """Refuse a part of another format. A kind that none is known to have passes, since providers add kinds."""
    require(kind in own or kind not in _KINDS, f"Unknown content part {kind!r}.")


def _check_responses_part(part: Item) -> None:
    kind = part["type"]
    _refuse_foreign(kind, own=("input_text", "input_image", "input_file"))
    if kind == "input_image" and not part.get("file_id"):
        _check_image_url(part["image_url"])
    elif kind == "input_file" and not part.get("file_url"):
        _check_file(part)


def _check_chat_part(part: Item) -> None:
    kind = part["type"]
    _refuse_foreign(kind, own=("text", "image_url", "file", "document"))  # Some compatible servers take a document.
    if kind == "image_url":
        _check_image_url(part["image_url"]["url"])
    elif kind == "file":
        _check_file(part["file"])


def _check_anthropic_part(part: Item) -> None:
    kind = part["type"]
    _refuse_foreign(kind, own=("text", "image", "document"))
    if kind == "text":
        require(part["text"].strip(), "Text content blocks must not be blank.")
    elif kind == "tool_result":
        for inner in _listed(part.get("content")):
            _check_anthropic_part(inner)
    elif kind in ("image", "document"):
        source = part["source"]
        require(source["type"] in ("base64", "url", "file", "text", "content"), "Unknown type of source.")
        if source["type"] == "base64":
            _check_data(source["media_type"], source["data"], _IMAGES if kind == "image" else _PDF)


def _check_image_url(url: str) -> None:
    if not url.startswith(("http://", "https://")):
        _check_data_url(url, _IMAGES)


def _check_file(file: Item) -> None:
    if not file.get("file_id"):
        require(file.get("filename"), "A file's data needs a filename.")
        _check_data_url(file["file_data"], _PDF)


def _check_data_url(url: str, media_types: tuple[str, ...]) -> None:
    match = re.match(r"data:([^;,]+);base64,", url)
    if match is None:
        raise Refusal("Expected a base64 data URL.")
    _check_data(match[1], url[match.end() :], media_types)


def _check_data(media_type: str, data: str, media_types: tuple[str, ...]) -> None:
    require(media_type in media_types, f"The media type {media_type!r} is not one of {', '.join(media_types)}.")
    try:
        require(base64.b64decode(data, validate=True), "The file is empty.")
    except ValueError:
        raise Refusal("The file's data is not base64.") from None
