"""Read a schema's `pattern` as JavaScript does, with or without its `u` flag. Nothing here matches any text."""

import re
import sys
from collections.abc import Iterator
from functools import lru_cache

_ESCAPE = (
    r"\\(?:[ux]\{[0-9a-fA-F]{1,6}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[pP]\{[\w =]{1,80}\}|c[a-zA-Z]"
    r"|[0-3][0-7]{0,2}|[4-7][0-7]?|.)"
)
_TOKEN = re.compile(
    r"\[\^?\](?:\\.|[^\]\\\[])*\]|"  # As in the linear engine, `[]a]` is one class, though `[]` is an empty one.
    r"\[(?:\\.|[^\]\\])*\]?"
    r"|\\k<[\w$]{1,80}>|\(\?P=\w{1,80}\)|\\[1-9][0-9]{0,8}|"
    rf"{_ESCAPE}"
    r"|\{[0-9]{1,18}(?:,[0-9]{0,18})?\}"
    r"|\((?:\?(?:[:=!>]|<[=!]|P?<[\w$]{1,80}>|[imsx-]{1,8}[:)]))?|.",
    re.DOTALL,
)
_CLASS_TOKEN = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_PORTABLE_ESCAPE = re.compile(r"\\(?:[dDwWsSbBfnrtv]|u(?![dD][89a-fA-F])....|x[^{].|[ -/:;=?@\[-`{-~])")
_SET_OPERATOR = re.compile(r"&&|--|~~|\|\|")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_CONTROLS = {"b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}
_BLANKS = [(9, 13), (32, 32), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A), (0x2028, 0x2029), (0x202F, 0x202F)]
_BLANKS += [(0x205F, 0x205F), (0x3000, 0x3000), (0xFEFF, 0xFEFF)]
_SETS = {"d": [(48, 57)], "w": [(48, 57), (65, 90), (95, 95), (97, 122)], "s": _BLANKS}
# JavaScript reads the last three as letters, but a server in another language means the ends of the text.
_ANCHORS = {r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", r"\A": r"\A", r"\Z": r"\Z", r"\z": r"\Z"}


@lru_cache(maxsize=1024)
def is_portable(pattern: str) -> bool:
    """Tell whether a pattern has only what all engines read alike: no look-around, back-reference or `\\p`."""
    for token in _TOKEN.findall(pattern):
        if token[0] == "[":
            parts = _CLASS_TOKEN.findall(token[1:].removeprefix("^"))
            if parts[:1] == ["]"] or "[" in parts or _SET_OPERATOR.search(token) or not all(map(_is_portable, parts)):
                return False
        elif token == "{" or (token[0] == "(" and token not in ("(", "(?:")) or not _is_portable(token):
            return False
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    return True


def _is_portable(token: str) -> bool:
    return token[0] != "\\" or bool(_PORTABLE_ESCAPE.fullmatch(token))


def unrolled_size(pattern: str, *, at_least: bool = False) -> int:
    """Count a pattern's parts with each `{n,m}` written out m times or, with `at_least`, n times."""
    sizes, last = [0], 0
    for token in _TOKEN.findall(pattern):
        if token[0] == "(" and token[-1] != ")":
            sizes.append(0)
        elif token[0] == "{" and len(token) > 1:
            counts = [int(count) for count in token[1:-1].split(",") if count]
            repeated = min(last * max(counts[0 if at_least else -1], 1), sys.maxsize)
            sizes[-1], last = sizes[-1] + repeated - last, repeated
        else:
            last = sizes.pop() if token == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)


def has_surrogates(pattern: str) -> bool:
    """Tell whether a pattern names halves of characters, and so must be matched against `as_utf16(text)`."""
    return bool(_SURROGATE.search(pattern))


def as_utf16(text: str) -> str:
    """Split each character past U+FFFF into two, as JavaScript stores it."""
    return "".join(map(chr, memoryview(text.encode("utf-16", "surrogatepass")).cast("H")[1:]))


def to_python(pattern: str) -> str:
    """Write a pattern so that the `regex` package gives it the meaning that it has in JavaScript."""
    tokens = _TOKEN.findall(as_utf16(pattern) if has_surrogates(pattern) else pattern)
    groups = [token for token in tokens if token == "(" or re.fullmatch(r"\(\?P?<[\w$]+>", token)]
    numbers = {str(number): number for number in range(1, len(groups) + 1)}
    numbers |= {group.partition("<")[2][:-1]: number for number, group in enumerate(groups, 1) if group != "("}
    flags = "".join(token.partition("-")[0] for token in tokens if re.fullmatch(r"\(\?[imsx-]+[:)]", token))
    known = _ANCHORS | dict.fromkeys(groups, "(") | {"{": r"\{"}
    known |= {".": "." if "s" in flags else r"[^\n\r\u2028\u2029]", "$": "$" if "m" in flags else r"\Z"}
    return "".join(known.get(token) or _translate(token, numbers) for token in tokens)


def _translate(token: str, groups: dict[str, int]) -> str:
    if token[0] == "[":
        return _translate_class(token)
    if reference := re.fullmatch(r"\\([1-9][0-9]*)|\\k<(.+)>|\(\?P=(.+)\)", token):
        if number := groups.get(reference[1] or reference[2] or reference[3]):
            return rf"(?({number})\g<{number}>)"  # A group that took no part matches the empty text.
        if not reference[1]:
            raise ValueError(f"{token} names no group")
    if token[0] != "\\" or token == "\\":
        return token
    return "".join(f"[{_members(_read(part))}]" for part in _CLASS_TOKEN.findall(token))


def _translate_class(token: str) -> str:
    sign = "^" * token.startswith("[^")
    parts = _CLASS_TOKEN.findall(token, 1 + len(sign))
    if parts[-1:] != ["]"]:
        raise ValueError("a [ is not closed")
    if parts == ["]"]:
        return "(?s:.)" if sign else "(?!)"
    return f"[{sign}{''.join(_ranges(parts[:-1]))}]"


def _ranges(parts: list[str]) -> Iterator[str]:
    """Yield the members of a class. A dash beside a set, as in `[\\w-.]`, stands for itself."""
    index = 0
    while index < len(parts):
        is_range = index + 2 < len(parts) and parts[index + 1] == "-"
        taken = [_read(part) for part in parts[index : index + (3 if is_range else 1)]]
        if is_range and isinstance(taken[0], int) and isinstance(taken[2], int):
            yield f"{_members(taken[0])}-{_members(taken[2])}"
        else:
            yield from map(_members, taken)
        index += len(taken)


def _read(part: str) -> int | str:
    """Return the code of the character that a part stands for, or the members of a set such as `\\d`."""
    if len(part) == 1:
        return ord(part)
    letter, rest = part[1], part[2:]
    if letter in "01234567":
        return int(part[1:], 8)
    if rest:
        return part if letter in "pP" else ord(rest) % 32 if letter == "c" else int(rest.strip("{}"), 16)
    if letter not in "dwsDWS":
        return _CONTROLS.get(letter, ord(letter))
    spans = _SETS[letter.lower()]
    if letter.isupper():
        starts, ends = [0, *(last + 1 for _, last in spans)], [*(first - 1 for first, _ in spans), sys.maxunicode]
        spans = list(zip(starts, ends, strict=True))
    return "".join(f"{_members(first)}-{_members(last)}" for first, last in spans)


def _members(read: int | str) -> str:
    return read if isinstance(read, str) else rf"\U{read:08x}"
