"""Read the text files that users write, within a limit on size and time."""

import io
import os
import select
import stat
import time

from callgate.errors import ConfigError

MAX_BYTES = 2_000_000
_PIPE_SECONDS = 5.0


def read_text(path: str | os.PathLike[str], what: str, *, max_bytes: int = MAX_BYTES) -> str:
    """Return a UTF-8 file's text, with no BOM and with "\\n" ending each line. Errors call the file `what`."""
    try:
        data = _read_bytes(path, max_bytes + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Can't read the {what} {os.path.abspath(path)}: {cause}.") from None
    if len(data) > max_bytes:
        raise ConfigError(f"The {what} {path} is too large: the limit is {max_bytes:,} bytes.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"The {what} {path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None


def _read_bytes(path: str | os.PathLike[str], size: int) -> bytearray:
    """Read at most `size` bytes. A pipe or a device may never end, so it also gets a deadline."""
    data, deadline = bytearray(), time.monotonic() + _PIPE_SECONDS
    with open(path, "rb", buffering=0, opener=_open_without_waiting) as file:
        may_wait = os.name == "posix" and not stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        while len(data) < size:
            if may_wait and not select.select([file], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise TimeoutError(f"it is a pipe or a device, and did not end within {_PIPE_SECONDS:g} s")
            if (chunk := file.read(min(size - len(data), 65_536))) == b"":
                break
            data += chunk or b""
    return data


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
