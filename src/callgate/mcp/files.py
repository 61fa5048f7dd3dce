"""Reading the two JSON files: the list of servers and its lock."""

import json
import re
from pathlib import Path
from typing import Any

from callgate.errors import ConfigError

_STRING = r'("(?:[^"\\\n]|\\.)*")'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])")


def read_json(path: Path, what: str) -> Any:
    """Comments and trailing commas pass, since the editors that keep such files allow them."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for extra in (_COMMENT, _LAST_COMMA):
            text = extra.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)
        return json.loads(text, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ConfigError(f"Can't read the {what} {path.absolute()}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"The {what} {path} is not valid JSON: {error}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} stands twice in one object")
        found[key] = value
    return found
