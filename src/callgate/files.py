"""Define `File`: an image or a PDF that a user sends or a tool returns."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationUnexpectedValue, core_schema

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


class File:  # Not a dataclass: Pydantic would write its data into the JSON of a result.
    """An image or a PDF, in a user's message or as a tool's result.

    It may hold a prompt injection, so it marks its conversation as untrusted unless `trusted` is True.
    """

    data: bytes
    media_type: str
    name: str | None
    trusted: bool

    def __init__(self, data: bytes, media_type: str, *, name: str | None = None, trusted: bool = False) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            kind = type(data).__name__
            raise ConfigError(f"A File's data must be bytes, not a {kind}. To read a path, use File.from_path(path).")
        if not 0 < len(data := bytes(data)) <= MAX_FILE_BYTES:
            raise ConfigError(f"A File must have from 1 to {MAX_FILE_BYTES:,} bytes.")
        media_type = str(media_type).partition(";")[0].strip().lower()
        if media_type not in MEDIA_TYPES.values():
            known = ", ".join(dict.fromkeys(MEDIA_TYPES.values()))
            raise ConfigError(f"A File's media type must be one of {known}, not {media_type[:80]!r}.")
        if name is not None and (not isinstance(name, str) or len(name) > _MAX_NAME):
            raise ConfigError(f"A File's name must be text of at most {_MAX_NAME} characters.")
        if not isinstance(trusted, bool):
            raise ConfigError("A File's `trusted` must be True or False.")
        vars(self).update(data=data, media_type=media_type, name=name and storable(name), trusted=trusted)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A File can't be changed. Make a new one.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __repr__(self) -> str:
        return f"File(media_type={self.media_type!r}, name={self.name!r}, trusted={self.trusted})"

    def _fields(self) -> tuple[object, ...]:
        return self.data, self.media_type, self.name, self.trusted

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        """Let a model have a field of this type, and hand its value to the serialiser's `fallback` as it is."""

        def as_it_is(value: Any) -> Any:
            if not isinstance(value, File):  # So that another member of a union is written by its own rules.
                raise PydanticSerializationUnexpectedValue("Expected a File.")
            return value

        serialiser = core_schema.plain_serializer_function_ser_schema(as_it_is, return_schema=core_schema.any_schema())
        return core_schema.is_instance_schema(cls, serialization=serialiser)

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
