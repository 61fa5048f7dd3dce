"""Define `File`: an image or a PDF that a user sends or a tool returns."""

import hashlib
import os
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from callgate.errors import ConfigError
from callgate.forks import cached_property
from callgate.jsontext import storable

MAX_FILE_BYTES = 20_000_000
MAX_FILES = 20
"""How many files one message or one result may have. `MAX_FILE_BYTES` holds for them together too."""
PDF = "application/pdf"
MEDIA_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".pdf": PDF,
}
"""What all three wire formats can carry, by the ending of a file's name."""
_MAX_NAME = 255


@dataclass(frozen=True)
class File:
    """An image or a PDF, in a user's message or as a tool's result.

    It may hold a prompt injection, so it marks its conversation as untrusted unless `trusted` is True.
    """

    data: bytes = field(repr=False)
    media_type: str
    _: KW_ONLY
    name: str | None = None
    trusted: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes | bytearray | memoryview):
            kind = type(self.data).__name__
            raise ConfigError(f"A File's data must be bytes, not a {kind}. To read a path, use File.from_path(path).")
        object.__setattr__(self, "data", bytes(self.data))
        if not 0 < len(self.data) <= MAX_FILE_BYTES:
            raise ConfigError(f"A File must have from 1 to {MAX_FILE_BYTES:,} bytes.")
        media_type = str(self.media_type).partition(";")[0].strip().lower()
        if media_type not in MEDIA_TYPES.values():
            known = ", ".join(dict.fromkeys(MEDIA_TYPES.values()))
            raise ConfigError(f"A File's media type must be one of {known}, not {media_type[:80]!r}.")
        object.__setattr__(self, "media_type", media_type)
        if self.name is not None:
            if not isinstance(self.name, str) or len(self.name) > _MAX_NAME:
                raise ConfigError(f"A File's name must be text of at most {_MAX_NAME} characters.")
            object.__setattr__(self, "name", storable(self.name))
        if not isinstance(self.trusted, bool):
            raise ConfigError("A File's `trusted` must be True or False.")

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], *, trusted: bool = False) -> "File":
        """Read a file from the disk. The ending of its name gives the media type."""
        path = Path(path)
        if (media_type := MEDIA_TYPES.get(path.suffix.lower())) is None:
            raise ConfigError(
                f"The name {path.name!r} doesn't end in one of {', '.join(MEDIA_TYPES)}. "
                "If it is an image or a PDF, use File(data, media_type). Send a text file as text."
            )
        with path.open("rb") as file:
            return cls(file.read(MAX_FILE_BYTES + 1), media_type, name=path.name, trusted=trusted)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()
