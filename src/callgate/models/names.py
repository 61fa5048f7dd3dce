"""Spell tool names so that every provider accepts them."""

import hashlib
import re
from collections.abc import Iterable

from callgate.errors import ConfigError

_VALID_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_-]{0,63}")


def wire_names(names: Iterable[str]) -> dict[str, str]:
    """Map each tool's name to its wire name. A wire name depends on no other tool, so old histories stay valid."""
    owners: dict[str, str] = {}
    for name in names:
        owner = owners.setdefault(_wire_name(name), name)
        if owner != name:
            raise ConfigError(f"The tools {owner!r} and {name!r} would reach a model under one name. Rename one.")
    return {name: wire for wire, name in owners.items()}


def _wire_name(name: str) -> str:
    if _VALID_NAME.fullmatch(name):
        return name
    stem = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    if not stem[:1].isalpha():
        stem = f"tool_{stem}"
    suffix = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{stem[:55]}_{suffix}"
