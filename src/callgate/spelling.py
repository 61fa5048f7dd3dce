"""Telling that two texts are the same to a reader, such as `INV-7` and `inv-7 `."""

import re
import unicodedata
from typing import Any

# Unicode's default-ignorable characters that are not format characters, and the blank Braille pattern.
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


def plain_spelling(text: str) -> str:
    """Return a text without its letter case, character width, blanks and invisible characters."""
    if text.isascii():
        return "".join(text.lower().split())
    visible = _INVISIBLE.sub("", "".join(c for c in text if unicodedata.category(c) != "Cf"))
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", visible).casefold())
    return "".join(folded.split())


def plain_values(value: Any) -> Any:
    """Copy a JSON value with each string in its plain spelling."""
    if isinstance(value, dict):
        return {plain_spelling(key): plain_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_values(item) for item in value]
    return plain_spelling(value) if isinstance(value, str) else value
