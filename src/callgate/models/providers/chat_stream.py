"""Assemble a streamed Chat Completions reply."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from callgate.models.failures import raise_if_error
from callgate.models.payload import Unparsed, as_count, as_object, as_objects, as_text, joined_text
from callgate.models.providers.chat_stops import is_whole, reason_of
from callgate.models.providers.deltas import PartialObject, join_text, parse_streamed_json
from callgate.models.size import ValueCount
from callgate.models.wire import Item

_TEXT_FIELDS = ("refusal", "reasoning_content", "reasoning", "reasoning_text", "thinking")
_DETAIL_TEXTS = {"reasoning.text": "text", "reasoning.summary": "summary"}


@dataclass
class _PartialCall:
    entry: PartialObject
    function: PartialObject
    has_name: bool = False


class ChatAssembler:
    def __init__(self) -> None:
        self._count = ValueCount()
        self._response = PartialObject(self._count)
        self._message = PartialObject(self._count)
        self._calls: list[_PartialCall] = []
        self._by_index: dict[int, _PartialCall] = {}
        self._by_id: dict[str, _PartialCall] = {}
        self._content: list[str | Item] = []
        self._finish = ""
        self._is_counted = False
        """Whether the usage has come since the last of the reply."""
        self._is_done = False

    def add(self, event: Item) -> str:
        for key, value in event.items():
            if value and key in ("id", "model", "created", "usage"):
                self._response.fields[key] = value
            elif key == "x_groq" and (usage := as_object(value).get("usage")):
                self._response.fields.setdefault("usage", usage)
            elif value and key not in self._response.fields and key != "choices":  # Such as a search's results.
                self._response.merge(key, value)
        choice = next((each for each in as_objects(event.get("choices")) if not each.get("index")), {})
        raise_if_error(choice)
        # A later "stop" must not hide that the reply was cut off.
        if (reason := reason_of(choice)) and (not self._finish or is_whole(self._finish)):
            self._finish = reason
        delta = as_object(choice.get("delta"))
        has_more = delta.get("content") or delta.get("tool_calls")
        self._is_counted = not has_more and (self._is_counted or bool(event.get("usage")))
        for key, value in delta.items():
            if key == "tool_calls":
                for entry in as_objects(value):
                    self._add_call(entry)
            elif key == "content":
                self._add_content(value)
            elif key in _TEXT_FIELDS and isinstance(value, str):
                self._message.append_text(key, value)
            elif isinstance(value, list):
                self._message.extend_list(key, value)
            else:
                self._message.merge(key, value)
        return joined_text(delta.get("content")) + as_text(delta.get("refusal"))

    def end(self) -> None:
        self._is_done = True

    def _add_content(self, content: Any) -> None:
        """Add text or a list of chunks. Mistral's streams change between the two."""
        if isinstance(content, str):
            self._content.append(content)
        elif chunks := as_objects(content):
            self._count.add_value(chunks)
            self._content += chunks

    def _whole_content(self) -> str | list[Item] | None:
        texts = [piece for piece in self._content if isinstance(piece, str)]
        if len(texts) == len(self._content):
            return join_text(texts) if texts else None
        chunks: list[Item] = []
        for is_text, run in groupby(filter(None, self._content), lambda piece: isinstance(piece, str)):
            pieces: list[Any] = list(run)
            chunks += [{"type": "text", "text": "".join(pieces)}] if is_text else pieces
        return _join_chunks(chunks)

    def _add_call(self, entry: Item) -> None:
        function = as_object(entry.get("function"))
        index = entry["index"] if type(entry.get("index")) is int else None
        call_id = as_text(entry.get("id"))
        call = self._find_continued_call(index, call_id, function)
        if call is None:
            call = _PartialCall(PartialObject(self._count), PartialObject(self._count))
            self._calls.append(call)
        if index is not None:
            self._count.add(index not in self._by_index)
            self._by_index[index] = call
        if call_id:
            self._by_id[call_id] = call
        call.has_name = call.has_name or bool(function.get("name"))
        for key, value in entry.items():
            if key not in ("index", "function"):
                call.entry.merge(key, value)
        for key, value in function.items():
            if key == "arguments" and isinstance(value, str) and value:
                call.function.append_text(key, value)
            else:
                call.function.merge(key, value)

    def _find_continued_call(self, index: int | None, call_id: str, function: Item) -> _PartialCall | None:
        """Find the call that a delta continues, or return None for a new call.

        Servers may repeat or leave out ids, indexes or both.
        """
        if not self._calls or (index is not None and index not in self._by_index):
            # A delta with no id and no name holds only a signature or more arguments, so it continues the last call.
            is_new = call_id or function.get("name") or not self._calls
            return None if is_new else self._calls[-1]
        call = self._calls[-1] if index is None else self._by_index[index]
        if call_id and call.entry.fields.get("id") and call.entry.fields["id"] != call_id:
            if call_id not in self._by_id:
                return None
            call = self._by_id[call_id]
        if call.has_name and function.get("name") and _starts_new_call(call.function.assemble(), function):
            return None
        return call

    def body(self) -> Item | None:
        # Some servers give no stop reason. A proxy may add [DONE] to a broken stream, so the usage is needed too.
        if not self._finish and not (self._is_done and self._is_counted):
            return None
        message = {"role": "assistant", "content": self._whole_content(), **self._message.assemble()}
        if details := as_objects(message.get("reasoning_details")):
            message["reasoning_details"] = _join_details(details)
        if self._calls:
            message["tool_calls"] = [
                {**call.entry.assemble(), "function": call.function.assemble()} for call in self._calls
            ]
        choice = {"index": 0, "message": message, "finish_reason": self._finish}
        return {**self._response.assemble(), "object": "chat.completion", "choices": [choice]}


def _starts_new_call(so_far: Item, function: Item) -> bool:
    """Tell whether a delta with a name starts a new call. Some servers repeat the name in every delta."""
    if function["name"] != so_far.get("name"):
        return True
    arguments = so_far.get("arguments")
    if not isinstance(arguments, str):
        return arguments is not None
    if not arguments.rstrip().endswith("}") or isinstance(parse_streamed_json(arguments), Unparsed):
        return False
    return bool(function.get("arguments"))


def _join_chunks(chunks: list[Item], *, is_nested: bool = False) -> list[Item]:
    """Join each run of text chunks, and each run of Mistral's thinking chunks, into one chunk."""
    joined: list[Item] = []
    for kind, group in groupby(chunks, lambda chunk: chunk.get("type")):
        run = list(group)
        if kind == "text":
            if text := join_text([as_text(chunk.get("text")) for chunk in run]):
                joined.append({**_merged(run), "text": text})
        elif kind == "thinking" and not is_nested and all(isinstance(chunk.get("thinking"), list) for chunk in run):
            thoughts = [thought for chunk in run for thought in as_objects(chunk["thinking"])]
            joined.append({**_merged(run), "thinking": _join_chunks(thoughts, is_nested=True)})
        else:
            joined += run
    return joined


def _join_details(pieces: list[Item]) -> list[Item]:
    """Join the pieces of `reasoning_details` into whole blocks, since a signature covers its block's whole text."""
    blocks: list[list[Item]] = []
    unfinished: dict[int, list[Item]] = {}
    for piece in pieces:
        block = unfinished.get(index := as_count(piece.get("index")))
        if block is None or not _continues(block, piece):
            blocks.append(block := [])
            unfinished[index] = block
        block.append(piece)
    return [_whole_detail(block) for block in blocks]


def _continues(block: list[Item], piece: Item) -> bool:
    """Tell whether a piece belongs to the block before it. Some servers give every block the index 0."""
    first, last = block[0], block[-1]
    if piece.get("type") != first.get("type") or as_text(piece.get("type")) not in _DETAIL_TEXTS:
        return False
    if any(piece.get(key) and first.get(key) and piece[key] != first[key] for key in ("id", "signature")):
        return False
    # A signature ends its block, unless it came ahead of the text.
    is_signed = last.get("signature") and (last is not first or last.get("text"))
    return not is_signed or piece.get("signature") == last["signature"]


def _whole_detail(pieces: list[Item]) -> Item:
    detail = _merged(pieces)
    if (key := _DETAIL_TEXTS.get(as_text(detail.get("type")))) and key in detail:
        detail[key] = join_text([as_text(piece.get(key)) for piece in pieces])
    return detail


def _merged(pieces: list[Item]) -> Item:
    """Merge objects. An empty value never replaces an earlier one."""
    merged: Item = {}
    for piece in pieces:
        merged.update({key: value for key, value in piece.items() if value or key not in merged})
    return merged
