"""Read a response's bytes into one body, however they are split and whether or not they are streamed."""

from collections.abc import Callable
from typing import Any

from callgate.jsontext import storable
from callgate.models.failures import raise_if_error
from callgate.models.payload import load
from callgate.models.providers import CODECS
from callgate.models.size import check_values
from callgate.models.wire import Api, Item, ModelError

MAX_RESPONSE_BYTES = 64 * 2**20
MAX_STREAM_LINES = 1_000_000
_BOM_AND_WHITESPACE = b"\xef\xbb\xbf \t\r\n"


class Reader:
    """Reads one response. It detects a stream from the first bytes, because some servers ignore `stream`."""

    def __init__(self, api: Api, on_text: Callable[[str], None] | None = None) -> None:
        self.has_emitted_text = False
        """Whether `on_text` has been given any text."""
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
            chunk = chunk.lstrip(_BOM_AND_WHITESPACE)
            if not chunk:
                return
            if chunk[:1] in b"deir:":  # A stream starts with data, event, id, retry or a comment.
                self._stream = _EventStream(self._api, self._emit_text)
        if self._stream:
            self._stream.feed(chunk)
        else:
            self._pending.append(chunk)

    def body(self) -> Item:
        """Return the complete response body. Raise `ModelError` if it was cut off or is not JSON."""
        body: Item | None = None
        if self._stream:
            body = self._stream.close()
        elif self._pending:
            body = _parse_json(b"".join(self._pending))
        if body is None:
            raise ModelError("The server's answer ended before the model's reply did.", "transient")
        return body

    def _emit_text(self, text: str) -> None:
        if text and self._on_text:
            self.has_emitted_text = True
            self._on_text(storable(text))


class _EventStream:
    """Parses server-sent events. Only their data is read, because every format repeats the event's type there."""

    def __init__(self, api: Api, emit_text: Callable[[str], None]) -> None:
        self._assembler = CODECS[api].assembler()
        self._emit_text = emit_text
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False
        self._lines = 0

    def feed(self, chunk: bytes) -> None:
        if not chunk:
            return
        start = 1 if self._after_cr and chunk.startswith(b"\n") else 0
        self._after_cr = chunk.endswith(b"\r")
        self._lines += max(chunk.count(b"\n"), chunk.count(b"\r"))
        if self._lines > MAX_STREAM_LINES:
            raise ModelError(f"The server's stream is longer than {MAX_STREAM_LINES:,} lines.")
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
        elif line.startswith(b"error:"):  # llama.cpp sends errors in a field of its own.
            self._data.append(b'{"error":%b}' % line[6:])

    def _end_event(self) -> None:
        data = b"\n".join(self._data).strip()
        self._data.clear()
        if data == b"[DONE]":
            self._assembler.end()
        if data in (b"", b"[DONE]"):
            return
        # An unreadable event fails the reply. Skipping it could leave arguments that are valid but wrong.
        event = _parse_json(data)
        if isinstance(event, dict):
            raise_if_error(event)
            self._emit_text(self._assembler.add(event))


def _parse_json(data: bytes) -> Any:
    check_values(data)
    try:
        return load(data)
    except ValueError:
        pass
    if data.startswith(b"{"):
        raise ModelError("The server's answer is broken or cut-off JSON.", "transient")
    raise ModelError("The server's answer is not JSON. Check the base URL.")
