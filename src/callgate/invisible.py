"""Spell out the characters that a reader can't see, or that a terminal or a page would obey, as JSON escapes."""

import json
import re
import unicodedata

_NOT_PLAIN = re.compile("[^ -~]")
# Letters, marks and symbols by category, which are drawn as nothing or as a space.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U0001d159\U000e0100-\U000e01ef]"
)
# Persian, Indic scripts and emoji are written with joiners and with these two variation selectors.
_PART_OF_PROSE = "\n\t\u200c\u200d\ufe0e\ufe0f"


def visible(text: str, keep: str = "") -> str:
    """Spell out every control, invisible or direction-changing character but those in `keep`.

    This is for text that a person decides on. JSON stays JSON, with the same value.
    """
    return _NOT_PLAIN.sub(lambda found: found[0] if found[0] in keep else _spell_if_hidden(found[0]), text)


def readable(text: str) -> str:
    """Do the same for prose, which keeps its lines, tabs, spaces of any width, joiners and emoji."""
    return _NOT_PLAIN.sub(lambda found: found[0] if _is_prose(found[0]) else _spell_if_hidden(found[0]), text)


def is_hidden(character: str) -> bool:
    """Tell whether a character is a control, a space or anything else that is not drawn."""
    return unicodedata.category(character)[0] in "CZ" or bool(_BLANK.match(character))


def _is_prose(character: str) -> bool:
    is_emoji = "\U0001f000" <= character <= "\U0001faff"  # One that is newer than Python counts as unassigned.
    return character in _PART_OF_PROSE or is_emoji or unicodedata.category(character) == "Zs"


def _spell_if_hidden(character: str) -> str:
    if not is_hidden(character):
        return character
    return "\\u007f" if character == "\x7f" else json.dumps(character)[1:-1]
