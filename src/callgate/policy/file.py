"""The policy file: TOML whose tables are calls of `allow`, `ask`, `confirm`, `deny`, `limit` and `quota`."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from callgate.errors import ConfigError, located
from callgate.policy.entries import Limit, Quota, Rule, Settings, read_limit, read_quota, read_rule, settings
from callgate.tomlfile import read_toml

Entry = Rule | Limit | Quota | Settings
PolicySource = str | os.PathLike[str] | Entry | Iterable[str | os.PathLike[str] | Entry] | None
_READERS: dict[str, Callable[[dict[str, Any]], Rule | Limit | Quota]] = {
    "rule": read_rule,
    "limit": read_limit,
    "quota": read_quota,
}


def read_policy(source: PolicySource) -> Iterator[Entry]:
    """Yield the entries of a path, or of a list of entries and paths."""
    if isinstance(source, str | os.PathLike):
        yield from _read_file(os.fspath(source))
    elif isinstance(source, Entry):
        yield source
    elif isinstance(source, Iterable) and not isinstance(source, dict | bytes):
        for item in source:
            yield from read_policy(item)
    elif source is not None:
        raise ConfigError(
            "A policy is a path, or a list of allow(...), ask(...), confirm(...), deny(...), limit(...) "
            f"and quota(...), not a {type(source).__name__}."
        )


def _read_file(path: str) -> Iterator[Entry]:
    document = read_toml(path, "policy file")
    tables = {kind: document.pop(kind, []) for kind in _READERS}
    if not document and all(listed == [] for listed in tables.values()):
        # A failed copy leaves a file so, with its deny rules gone.
        raise ConfigError(
            f"The policy file {path} is empty: it has no rule, limit, quota or setting. "
            "Restore its content. To have only the defaults, give the gate no policy file."
        )
    if document:
        with located(path):
            yield settings(**document)
    for kind, listed in tables.items():
        if not isinstance(listed, list) or not all(isinstance(table, dict) for table in listed):
            raise ConfigError(f"{path}: write each {kind} under [[{kind}]], with double brackets.")
        for number, table in enumerate(listed, 1):
            with located(place := f"{path}, {kind} {number}"):
                yield replace(_READERS[kind](table), source=place)
