"""A response's bytes, however they are split and whether streamed or not, to one body."""

from collections.abc import Callable
from typing import Any

from callgate.jsontext import storable
from callgate.models.failures import raise_if_error
from callgate.models.payload import load
from callgate.models.providers import CODECS
from callgate.models.wire import Api, Item, ModelError

MAX_RESPONSE_BYTES = 64 * 2**20
_LEADING = b"\xef\xbb\xbf \t\r\n"


class Reader:
    """Goes by what arrives, not by what was asked for: some servers ignore `stream`."""

    def __init__(self, api: Api, on_text: Callable[[str], None] | None = None) -> None:
        self.spoke = False
        """Whether any text has been passed on."""
        self._api = api
        self._on_text = on_text
        self._size = 0
        self._pending: list[bytes] = []
        self._stream: _EventStream | None = None

    def feed(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > MAX_RESPONSE_BYTES:
            raise ModelError(f"The server's answer is larger than {MAX_RESPONSE_BYTES >> 20} MB.")
        if not self._stream and not self._pending:
            chunk = chunk.lstrip(_LEADING)
            if not chunk:
                return
            if chunk[:1] in b"deir:":  # data, event, id, retry or a comment
                self._stream = _EventStream(self._api, self._say)
        if self._stream:
            self._stream.feed(chunk)
        else:
            self._pending.append(chunk)

    def body(self) -> Item:
        body: Item | None = None
        if self._stream:
            body = self._stream.close()
        elif self._pending:
            body = _json(b"".join(self._pending))
        if body is None:
            raise ModelError("The server's answer ended before the model's reply did.", "transient")
        return body

    def _say(self, text: str) -> None:
        if text and self._on_text:
            self.spoke = True
            self._on_text(storable(text))


class _EventStream:
    """Server-sent events. Each format names an event's type in its data, so only data is read."""

    def __init__(self, api: Api, say: Callable[[str], None]) -> None:
        self._assembler = CODECS[api].assembler()
        self._say = say
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> None:
        if not chunk:
            return
        start = 1 if self._after_cr and chunk.startswith(b"\n") else 0
        self._after_cr = chunk.endswith(b"\r")
        for piece in chunk[start:].splitlines(keepends=True):
            self._line.append(piece)
            if piece.endswith((b"\n", b"\r")):
                self._end_line()

    def close(self) -> Item | None:
        self._end_line()
        self._end_event()
        return self._assembler.body()

    def _end_line(self) -> None:
        line = b"".join(self._line).rstrip(b"\r\n")
        self._line.clear()
        if not line:
            self._end_event()
        elif line.startswith(b"data:"):
            self._data.append(line[5:])
        elif line.startswith(b"error:"):  # llama.cpp's own field
            self._data.append(b'{"error":%b}' % line[6:])

    def _end_event(self) -> None:
        data = b"\n".join(self._data).strip()
        self._data.clear()
        if data in (b"", b"[DONE]"):
            return
        # An event that can't be read fails the turn: skipping it could leave other, valid arguments.
        event = _json(data)
        if isinstance(event, dict):
            raise_if_error(event)
            self._say(self._assembler.add(event))


def _json(data: bytes) -> Any:
    try:
        return load(data)
    except ValueError:
        pass
    if data.startswith(b"{"):
        raise ModelError("The server's answer is broken or cut-off JSON.", "transient")
    raise ModelError("The server's answer is not JSON. Check the base URL.")
