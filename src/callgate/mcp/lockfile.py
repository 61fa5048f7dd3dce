"""The lock file, which holds pins beside a configuration."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from callgate.errors import ConfigError
from callgate.mcp.config import Source
from callgate.mcp.files import read_json
from callgate.mcp.pins import INSTRUCTIONS, Pins

_FORMAT = 1
_MAX_BYTES = 16_000_000
_TURN_SECONDS = 5


class Lock(NamedTuple):
    pins: Pins
    is_reviewed: bool
    """Whether `callgate pin` wrote it. Otherwise it holds the tools as a gate first saw them."""


def lock_path(source: Source, lock: str | os.PathLike[str] | None) -> Path | None:
    """Return the lock file that is named, else `mcp.lock.json` beside `mcp.json`."""
    if lock is not None:
        return Path(lock).expanduser().absolute()
    if isinstance(source, Mapping) or not (path := Path(source).expanduser().absolute()).is_file():
        return None
    return path.with_suffix(".lock.json")


def read_lock(path: Path) -> Lock:
    """Read a lock file. One that does not exist is empty."""
    if stamp_of(path) is None:
        return Lock({}, is_reviewed=False)
    match read_json(path, "lock file", _MAX_BYTES):
        case {"format": number, "servers": dict(servers), **rest} if number == _FORMAT and all(
            map(_is_table, servers.values())
        ):
            texts = rest.get("instructions", {})
            if isinstance(texts, dict) and all(isinstance(text, str | None) for text in texts.values()):
                for server, text in texts.items():
                    servers.setdefault(server, {})[INSTRUCTIONS] = {"instructions": text} if text else {}
                return Lock(servers, is_reviewed=rest.get("first_seen") is not True)
    raise ConfigError(f"{path} is no lock file of this version. Remove it and run `callgate pin`.")


def write_lock(path: Path, lock: Lock) -> None:
    """Replace the file in one step, since a running gate may read it at any moment."""
    servers = {server: dict(pins) for server, pins in lock.pins.items()}
    texts = {name: pins.pop(INSTRUCTIONS).get("instructions") for name, pins in servers.items() if INSTRUCTIONS in pins}
    document = {"format": _FORMAT, "servers": servers, "instructions": texts}
    document |= {} if lock.is_reviewed else {"first_seen": True}
    text = json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False) + "\n"
    if len(data := text.encode(errors="backslashreplace")) > _MAX_BYTES:
        raise ConfigError(f"The lock file {path} would be over {_MAX_BYTES:,} bytes. Admit fewer tools with 'allow'.")
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise ConfigError(f"Can't write the lock file {path}: {error.strerror}.") from None


@contextmanager
def turn_to_write(path: Path) -> Iterator[None]:
    """Keep other writers of the file waiting, where the system can. The ledger decides between them in any case."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            folder = os.open(path.parent, os.O_RDONLY)
            stack.callback(os.close, folder)
            deadline = time.monotonic() + _TURN_SECONDS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # A child forked meanwhile would keep it.
                    break
                time.sleep(0.01)
        yield


def stamp_of(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes with the file, or None if there is no file."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    except OSError:
        return (0,)  # It may be there, so reading it must be tried, and fail.
    return found.st_mtime_ns, found.st_size, found.st_ino


def _is_table(tools: Any) -> bool:
    return isinstance(tools, dict) and all(isinstance(definition, dict) for definition in tools.values())
