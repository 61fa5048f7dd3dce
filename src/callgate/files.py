"""Define `File`: an image or a PDF that a user sends or a tool returns."""

import hashlib
import os
import re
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
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF.{4}WEBP",
    PDF: rb".{0,1024}%PDF-",
}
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
        """Read a file from the disk. Its first bytes give the media type, since a saved image is often misnamed."""
        path = Path(path)
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if (media_type := media_type_of(data) or MEDIA_TYPES.get(path.suffix.lower())) is None:
            raise ConfigError(f"{path.name!r} is no PNG, JPEG, GIF, WebP or PDF. Send a text file as text.")
        return cls(data, media_type, name=path.name, trusted=trusted)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


def media_type_of(data: bytes) -> str | None:
    """Tell from a file's first bytes which kind of image it is, or that it is a PDF."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def pdf_name(name: str | None) -> str:
    """Return a name that ends in .pdf. OpenAI requires a name, and reads the kind of file from its ending."""
    return re.sub(r"(?i)\.pdf$", "", name or "document") + ".pdf"
