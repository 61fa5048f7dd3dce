"""Vectors on disk, a file for each model and text, so that processes share them without a lock."""

import hashlib
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path

from callgate.jsontext import digest

_log = logging.getLogger("callgate.router")
_CHECKSUM_BYTES = 32


class VectorCache:
    """Only ever saves time: a damaged entry is a missing one, and a full disk is a warning."""

    def __init__(self, model: str) -> None:
        shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        base = os.environ.get("CALLGATE_CACHE") or Path(shared, "callgate")
        self._folder = Path(base, "vectors", digest(model))

    def get(self, text: str) -> bytes | None:
        name = digest(text)
        try:
            stored = (self._folder / name).read_bytes()
        except OSError:
            return None
        vector = stored[_CHECKSUM_BYTES:]
        return vector if stored[:_CHECKSUM_BYTES] == _checksum(name, vector) else None

    def put(self, vectors: dict[str, bytes]) -> None:
        draft = self._folder / f"{secrets.token_hex(8)}.tmp"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for text, vector in vectors.items():
                name = digest(text)
                draft.write_bytes(_checksum(name, vector) + vector)
                draft.replace(self._folder / name)
        except OSError as error:
            _log.warning("Vectors weren't cached (%s). Set CALLGATE_CACHE to a writable folder.", error)
            with suppress(OSError):
                draft.unlink()


def _checksum(name: str, vector: bytes) -> bytes:
    return hashlib.sha256(name.encode() + vector).digest()
