"""Spell out the characters that a reader can't see, or that a terminal or a page would obey, as JSON escapes."""

import json
import re
import unicodedata
from collections.abc import Callable
from itertools import groupby

_NOT_PLAIN = re.compile("[^ -~]")
# Letters, marks and symbols by category, which are drawn as nothing or as a space.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U0001d159\U000e0100-\U000e01ef]"
)
# Persian, Indic scripts and emoji are written with joiners and with these two variation selectors.
_PART_OF_PROSE = "\n\t\u200c\u200d\ufe0e\ufe0f"

ORDINARY_SPACES = "\u00a0\u2002-\u2005\u2007-\u2009\u202f\u205f\u3000"
"""The spaces other than ASCII's that are wide enough to see, as the inside of a character class."""
_EMOJI = (
    "[\u00a9\u00ae\u203c\u2049\u2122\u2139\u2194-\u21aa\u231a-\u23ff\u24c2\u25aa-\u27bf\u2934\u2935\u2b05-\u2b55"
    "\u3030\u303d\u3297\u3299\U0001f000-\U0001faff]"
)
_FLAGS = "|".join("".join(chr(0xE0000 + ord(letter)) for letter in flag) for flag in ("gbeng", "gbsct", "gbwls"))
# A character that is not drawn is ordinary only in its proper place, and only one at a time.
_ORDINARY = (
    f"\U0001f3f4(?:{_FLAGS})\U000e007f",  # Any other run of tags can spell a hidden message.
    f"{_EMOJI}[\ufe0e\ufe0f]?(?:\u200d{_EMOJI}\ufe0f?)*",
    "(?<=[#*0-9])\ufe0f\u20e3",
    r"(?<=[\u0620-\u06d3\u0900-\u0dff])(?<!\d)[\u200c\u200d](?![0-9A-Za-z])",  # Arabic and Indic scripts.
    "(?<=[\u3400-\u9fff])[\ufe00-\ufe02\U000e0100-\U000e010f]",  # The form of an ideograph, as in a Japanese name.
    "\r\n",
    f"[{ORDINARY_SPACES}]",
)


def visible(text: str, keep: str = "") -> str:
    """Spell out every control, invisible or direction-changing character but those in `keep`.

    This is for text that a person decides on. JSON stays JSON, with the same value.
    """
    return _NOT_PLAIN.sub(lambda found: found[0] if found[0] in keep else _spell_if_hidden(found[0]), text)


def readable(text: str) -> str:
    """Do the same for prose, which keeps its lines, tabs, spaces of any width, joiners and emoji."""
    return _NOT_PLAIN.sub(lambda found: found[0] if _is_prose(found[0]) else _spell_if_hidden(found[0]), text)


def replace_deceptive(text: str, spell: Callable[[str], str]) -> str:
    """Pass each run of characters that can deceive a reader through `spell`.

    Those are the hidden ones, less what ordinary writing needs: line ends, tabs, spaces, and the joiners and
    variation selectors of emoji and of some scripts.
    """
    hidden = set(filter(is_hidden, set(text))) - set(" \t\n")
    if not hidden:
        return text

    def spell_hidden(piece: str) -> str:
        runs = (("".join(run), deceives) for deceives, run in groupby(piece, hidden.__contains__))
        return "".join(spell(run) if deceives else run for run, deceives in runs)

    pieces = re.split(f"({'|'.join(_ORDINARY)})", text)  # Every second piece is ordinary.
    return "".join(
        piece if index % 2 or hidden.isdisjoint(piece) else spell_hidden(piece) for index, piece in enumerate(pieces)
    )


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
