"""Read the files in a run's message, and hold them and the rest of the request to their limits."""

import string
from base64 import b64decode
from typing import Any

from fastapi import HTTPException, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from callgate.errors import ConfigError, located
from callgate.files import MAX_FILES, File, media_type_of
from callgate.jsontext import dumps
from callgate.service.limits import too_large
from callgate.service.shapes import FileIn, RunIn
from callgate.service.state import service_of

_BASE64_IN_JSON = f"{string.ascii_letters}{string.digits}+/=\\".encode()
_WITHOUT_BLANKS = str.maketrans("", "", string.whitespace)
_NOT_IN_A_PART = (
    "trusted belongs to your application, and a message's parts may come from its user. "
    'If your application made all of the files, send "files_trusted": true beside the message.'
)


async def refuse_large_json(request: Request) -> None:
    """Refuse a body that is too large even without its files, before parsing takes many times its size in memory."""
    body, service = await request.body(), service_of(request)
    if len(body) > service.max_body and len(body.translate(None, _BASE64_IN_JSON)) > service.max_body:
        raise too_large(service, takes_files=True)


async def read_message(request: Request, body: RunIn) -> str | list[str | File | dict[str, Any]]:
    """Return the message as an agent takes it."""
    service, parts = service_of(request), [body.message] if isinstance(body.message, str) else body.message
    if (count := sum(map(_is_upload, parts))) > MAX_FILES:
        raise ConfigError(f"The message has {count:,} files, and the limit is {MAX_FILES}. Split it.")
    uploads = {index: _upload(part, index) for index, part in enumerate(parts) if _is_upload(part)}
    if len(await request.body()) > service.max_body:
        rest = [body.model_dump(exclude={"message"}), *(part for part in parts if not _is_upload(part))]
        if not uploads or len(dumps(rest).encode()) > service.max_body:
            raise too_large(service, takes_files=True)
    files, room = {}, service.max_upload
    for index, upload in uploads.items():
        with located(f"message[{index}]"):
            data = _decode(upload.data)
            if (room := room - len(data)) < 0:
                raise HTTPException(413, f"The message's files have more than {service.max_upload:,} bytes together.")
            files[index] = File(data, upload.media_type, name=upload.name, trusted=body.files_trusted)
            _check_signature(files[index])
    if isinstance(body.message, str):
        return body.message
    return [files[index] if isinstance(part, FileIn) else files.get(index, part) for index, part in enumerate(parts)]


def _is_upload(part: object) -> bool:
    """Tell our own file from a provider's part. That of Chat Completions has the same type, and a member `file`."""
    is_meant_as_one = isinstance(part, dict) and part.get("type", "file") == "file" and "file" not in part
    return isinstance(part, FileIn) or is_meant_as_one


def _upload(part: object, index: int) -> FileIn:
    if isinstance(part, dict) and "trusted" in part:
        raise ConfigError(f"message[{index}]: {_NOT_IN_A_PART}")
    try:
        return FileIn.model_validate(part)
    except ValidationError as error:
        faults = [{**fault, "loc": ("body", "message", index, *fault["loc"])} for fault in error.errors()]
        raise RequestValidationError(faults) from None


def _decode(text: str) -> bytes:
    if text.startswith("data:"):
        raise ConfigError("data is a data: URL. Send only the base64 that follows its comma.")
    try:
        return b64decode(text.translate(_WITHOUT_BLANKS), validate=True)  # Many encoders break their lines.
    except ValueError:
        raise ConfigError("data must be the file's bytes in standard base64, with + and / and its padding.") from None


def _check_signature(file: File) -> None:
    """Refuse a file that isn't what it says, which a provider would refuse only once it is in the conversation."""
    found = media_type_of(file.data)
    if found is None:
        raise ConfigError(f"The file is sent as {file.media_type}, and its content is no PNG, JPEG, GIF, WebP or PDF.")
    if found != file.media_type:
        raise ConfigError(f"The file is sent as {file.media_type}, and its content is {found}. Correct media_type.")
