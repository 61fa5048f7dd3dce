"""The part of a command's output that is kept."""


class Output:
    """The start and the end of a stream: an error is usually at one or the other."""

    def __init__(self, cap: int) -> None:
        self.size = 0
        self._cap = cap
        self._kept = bytearray()

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._kept += chunk
        excess = len(self._kept) - self._cap
        if excess > 0:
            del self._kept[self._cap // 2 : self._cap // 2 + excess]

    def text(self) -> str:
        kept = self._kept
        if self.size > self._cap:
            note = f"\n[{self.size - self._cap:,} bytes left out]\n".encode()
            kept = kept[: self._cap // 2] + note + kept[self._cap // 2 :]
        # The command has run, so its output can't be refused. A byte that isn't UTF-8 is shown by its value.
        return kept.decode(errors="backslashreplace").replace("\0", "\\x00")
