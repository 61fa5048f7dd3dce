"""The lock file: the definitions that a person has looked at, and how a server's differ from them."""

import difflib
import json
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from callgate.errors import ConfigError
from callgate.jsontext import digest
from callgate.mcp.config import Source
from callgate.mcp.files import read_json

Definition = dict[str, Any]
Pins = dict[str, dict[str, Definition]]
"""By server, then by the server's own name for the tool."""
PINNED = ("title", "description", "inputSchema", "outputSchema", "annotations")
MAX_LOCK_BYTES = 16_000_000
_FORMAT = 1
_BLANK = re.compile("VARIATION SELECTOR|FILLER|JOINER|BLANK")


def lock_path(source: Source, lock: str | os.PathLike[str] | None) -> Path | None:
    """The one that is named, else `mcp.lock.json` beside `mcp.json`."""
    if lock is not None:
        return Path(lock).expanduser().absolute()
    return None if isinstance(source, Mapping) else Path(source).expanduser().absolute().with_suffix(".lock.json")


def read_pins(path: Path) -> Pins:
    match read_json(path, "lock file", MAX_LOCK_BYTES):
        case {"format": number, "servers": dict(servers)} if number == _FORMAT and all(
            map(_is_table, servers.values())
        ):
            return servers
    raise ConfigError(f"{path} is no lock file of this version. Remove it and run `callgate pin`.")


def write_pins(path: Path, pins: Pins) -> None:
    """In one step, since a running gate may read it at any moment."""
    text = json.dumps({"format": _FORMAT, "servers": pins}, indent=2, sort_keys=True, ensure_ascii=False)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise ConfigError(f"Can't write the lock file {path}: {error.strerror}.") from None


def difference(pinned: Definition | None, present: Definition, *, annotations: bool) -> str:
    """A diff to show a person, or nothing. Annotations count only where they are believed."""
    old, new = ({k: v for k, v in d.items() if annotations or k != "annotations"} for d in (pinned or {}, present))
    if pinned is not None and digest(old) == digest(new):
        return ""
    return "\n".join(difflib.unified_diff(_lines(old), _lines(new), "pinned", "now", n=2, lineterm=""))


def visible(text: str) -> str:
    """With escape codes, direction marks and other characters that don't show spelt out. Line ends stay."""
    return "".join(c if c == "\n" or _shows(c) else ascii(c)[1:-1] for c in text)


def _shows(character: str) -> bool:
    return character.isprintable() and (character.isascii() or not _BLANK.search(unicodedata.name(character, "")))


def _lines(definition: Definition) -> list[str]:
    lines = []
    for key, value in sorted(definition.items()):
        if isinstance(value, str):
            # With the backslashes doubled, text that only looks like an escape differs from a real one.
            text = value.replace("\\", "\\\\")
        else:
            text = json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)
        lines += [f"{key}:", *(f"  {line}" for line in visible(text).split("\n"))]
    return lines


def _is_table(tools: Any) -> bool:
    return isinstance(tools, dict) and all(isinstance(definition, dict) for definition in tools.values())
