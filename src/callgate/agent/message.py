"""Read a user's message: text, files, and a provider's own content parts."""

from collections.abc import Sequence
from typing import NamedTuple

from callgate.errors import ConfigError
from callgate.files import MAX_FILE_BYTES, MAX_FILES, File
from callgate.jsontext import storable
from callgate.models import attachments, untrusted
from callgate.models.wire import Api, Item

Message = str | File | Sequence[str | File | Item]
_FORMS = "A message must be text that isn't blank, or a list of texts, Files and the provider's content parts."


class UserMessage(NamedTuple):
    """A user's message, with what its run needs to remember."""

    content: str | list[Item]
    """The same whichever model will get it. Each file stands there as a reference."""
    files: list[File]
    options: str | None
    note: str | None
    """What callgate adds after the message."""

    @classmethod
    def of(cls, message: Message, options: str | None, note: str | None) -> "UserMessage":
        if isinstance(message, str) and message.strip():
            return cls(storable(message), [], options, note)
        given = [message] if isinstance(message, File) else message
        if not isinstance(given, list | tuple):
            raise ConfigError(_FORMS)
        files = [each for each in given if isinstance(each, File)]
        if len(files) > MAX_FILES or sum(len(file.data) for file in files) > MAX_FILE_BYTES:
            raise ConfigError(f"A message may have {MAX_FILES} files, of {MAX_FILE_BYTES:,} bytes together. Split it.")
        # An upload with no caption often comes with an empty text, which providers refuse.
        if not (parts := [_part(each) for each in given if not isinstance(each, str) or each.strip()]):
            raise ConfigError(_FORMS)
        return cls(parts, files, options, note)

    def written_for(self, api: Api) -> str | list[Item]:
        """Return the content in one format. A part that this format can't carry stays as it is, for another model."""
        if isinstance(self.content, str):
            return self.content
        return [attachments.in_format(part, api) or part for part in self.content]

    def untrusted_source(self) -> str | None:
        """Name the first attachment that may hold a prompt injection."""
        if isinstance(self.content, str):
            return None
        for file in self.files:
            if not file.trusted:
                return untrusted.attachment("image" if file.media_type.startswith("image/") else "pdf")
        return untrusted.in_message([part for part in self.content if not attachments.is_reference(part)])


def _part(given: object) -> Item:
    if isinstance(given, str):
        return {"type": "text", "text": storable(given)}
    if isinstance(given, File):
        return attachments.reference_to(given)
    if not isinstance(given, dict) or attachments.references_in([{"content": [given]}]):
        raise ConfigError(_FORMS)
    return given
