"""Write images and PDFs in each wire format, and carry them from one format to another. Nothing here does I/O.

The ledger stores a file once. A stored message has a reference in its place, which becomes the provider's own
content part when the message is sent.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from callgate.files import PDF, File, pdf_name
from callgate.models.payload import as_label, as_object, as_objects, as_text
from callgate.models.wire import Api, Item

REFERENCE = "callgate_file"
REFERENCE_IN_JSON = f'"type":"{REFERENCE}"'
"""Inside a JSON string its quotes would be escaped, so no text can pass for a reference."""
TEXT_KINDS = ("text", "input_text")
_KINDS: dict[Api, tuple[str, ...]] = {
    "responses": ("input_image", "input_file"),
    "chat": ("image_url", "file", "input_audio"),
    "anthropic": ("image", "document", "search_result", "container_upload"),
}
_ERASED = "(A file was here, and is no longer on record.)"


class _Attachment(NamedTuple):
    is_pdf: bool
    url: str
    """Its address, or a `data:` URL that holds it."""
    name: str | None = None


def reference_to(file: File) -> Item:
    """Return the content part that stands for a file in the ledger."""
    about = {"name": file.name, "media_type": file.media_type, "bytes": len(file.data), "trusted": file.trusted}
    return {"type": REFERENCE, "sha256": file.sha256, **about}


def text_part(api: Api, text: str) -> Item:
    return {"type": "input_text" if api == "responses" else "text", "text": text}


def is_text(part: Item) -> bool:
    return part.get("type") in TEXT_KINDS


def is_reference(part: Item) -> bool:
    return part.get("type") == REFERENCE


def has_references(items: str | None) -> bool:
    """Tell from a stored message's JSON whether it refers to a file."""
    return items is not None and REFERENCE_IN_JSON in items


def references_in(items: Iterable[Item]) -> list[Item]:
    return [part for parts in _lists_of_parts(items) for part in as_objects(parts) if is_reference(part)]


def count_in(items: Iterable[Item]) -> int:
    """Count the files in these items: references, and the providers' own parts."""
    kinds = [REFERENCE, *chain.from_iterable(_KINDS.values())]
    return sum(part.get("type") in kinds for parts in _lists_of_parts(items) for part in as_objects(parts))


def fill_in(items: list[Item], api: Api, base64_of: Mapping[str, str]) -> None:
    """Put the format's own part in the place of each reference."""

    def written(part: Item) -> Item:
        if (data := base64_of.get(part["sha256"])) is None:
            return text_part(api, _ERASED)
        media_type = part["media_type"]
        own = _WRITERS[api](_Attachment(media_type == PDF, f"data:{media_type};base64,{data}", part["name"]))
        assert own, "Every format can carry a file's data."
        return own

    for parts in _lists_of_parts(items):
        parts[:] = [written(part) if is_reference(as_object(part)) else part for part in parts]


def in_format(part: Item, api: Api) -> Item | None:
    """Return a content part of any format as `api` writes it, or None if that format can't carry it."""
    kind = as_label(part.get("type"))
    if kind in TEXT_KINDS:
        own = text_part(api, as_text(part.get("text")))
        return part if kind == own["type"] else own
    if not any(kind in kinds for other, kinds in _KINDS.items() if other != api):
        return part
    source = as_object(part.get("source"))
    if source.get("type") == "text":  # Anthropic's document of plain text.
        return text_part(api, as_text(source.get("data")))
    attachment = _read(part)
    return attachment and _WRITERS[api](attachment)


def _lists_of_parts(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Yield the content of each message and of each tool result."""
    for item in items:
        if isinstance(parts := item.get("content", item.get("output")), list):
            yield parts
            yield from _lists_of_parts(part for part in as_objects(parts) if part.get("type") == "tool_result")


def _read(part: Item) -> _Attachment | None:
    """Read a provider's own image or PDF. One that is known only by its id at that provider gives None."""
    kind = part.get("type")
    if kind in ("image", "document"):
        source, name = as_object(part.get("source")), part.get("title")
        inline = f"data:{source.get('media_type')};base64,{source.get('data')}"
        url = inline if source.get("type") == "base64" else source.get("url")
    elif kind in ("input_image", "image_url"):
        url, name = as_object(part.get("image_url")).get("url") or part.get("image_url"), None
    else:
        fields = as_object(part.get("file")) or part
        url, name = fields.get("file_url") or fields.get("file_data"), fields.get("filename")
    is_pdf = kind in ("document", "input_file", "file")
    starts = ("https://", "http://", f"data:{PDF};base64," if is_pdf else "data:image/")
    return _Attachment(is_pdf, url, as_text(name) or None) if isinstance(url, str) and url.startswith(starts) else None


def _for_responses(file: _Attachment) -> Item:
    if not file.is_pdf:
        return {"type": "input_image", "image_url": file.url, "detail": "auto"}
    if not file.url.startswith("data:"):
        return {"type": "input_file", "file_url": file.url}
    return {"type": "input_file", "filename": pdf_name(file.name), "file_data": file.url}


def _for_chat(file: _Attachment) -> Item | None:
    if not file.is_pdf:
        return {"type": "image_url", "image_url": {"url": file.url}}
    if not file.url.startswith("data:"):
        return None
    return {"type": "file", "file": {"filename": pdf_name(file.name), "file_data": file.url}}


def _for_anthropic(file: _Attachment) -> Item:
    source: Item = {"type": "url", "url": file.url}
    if file.url.startswith("data:"):
        header, _, data = file.url.partition(",")
        source = {"type": "base64", "media_type": header.removeprefix("data:").partition(";")[0], "data": data}
    if not file.is_pdf:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": file.name} if file.name else {})


_WRITERS: dict[Api, Callable[[_Attachment], Item | None]] = {
    "responses": _for_responses,
    "chat": _for_chat,
    "anthropic": _for_anthropic,
}
