"""Tool names in a spelling that every provider accepts."""

import hashlib
import re
from collections.abc import Iterable

from callgate.errors import ConfigError

_LEGAL = re.compile(r"[a-zA-Z][a-zA-Z0-9_-]{0,63}")


def wire_names(names: Iterable[str]) -> dict[str, str]:
    """Each name's spelling on the wire. It depends on that name alone, so old histories stay right."""
    owners: dict[str, str] = {}
    for name in names:
        owner = owners.setdefault(_wire_name(name), name)
        if owner != name:
            raise ConfigError(f"The tools {owner!r} and {name!r} would reach a model under one name. Rename one.")
    return {name: wire for wire, name in owners.items()}


def _wire_name(name: str) -> str:
    if _LEGAL.fullmatch(name):
        return name
    stem = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    if not stem[:1].isalpha():
        stem = f"tool_{stem}"
    mark = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{stem[:55]}_{mark}"
