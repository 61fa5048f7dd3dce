"""The policy file: TOML whose tables are calls of `allow`, `ask`, `deny` and `limit`."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from callgate.errors import ConfigError, did_you_mean
from callgate.policy import entries
from callgate.policy.entries import Limit, Rule, Settings
from callgate.tomlfile import read_toml

log = logging.getLogger("callgate")
Entry = Rule | Limit | Settings
PolicySource = str | os.PathLike[str] | Entry | Iterable[str | os.PathLike[str] | Entry] | None


def read_policy(source: PolicySource) -> Iterator[Entry]:
    """The entries of a path, or of a list of entries and paths."""
    if isinstance(source, str | os.PathLike):
        yield from _read_file(os.fspath(source))
    elif isinstance(source, Entry):
        yield source
    elif isinstance(source, Iterable) and not isinstance(source, dict | bytes):
        for item in source:
            yield from read_policy(item)
    elif source is not None:
        raise ConfigError(
            "A policy is a path, or a list of allow(...), ask(...), deny(...) and limit(...), "
            f"not a {type(source).__name__}."
        )


def _read_file(path: str) -> Iterator[Entry]:
    document = read_toml(path, "policy file")
    if not document:  # As a failed copy leaves it, with its deny rules gone.
        log.warning("The policy file %s is empty, so every read runs and every write asks.", path)
    tables = {kind: document.pop(kind, []) for kind in ("rule", "limit")}
    where = path
    try:
        if document:
            yield entries.settings(**document)
        for kind, listed in tables.items():
            if not isinstance(listed, list) or not all(isinstance(table, dict) for table in listed):
                raise ConfigError(f"write each {kind} under [[{kind}]], with double brackets.")
            for number, table in enumerate(listed, 1):
                where = f"{path}, {kind} {number}"
                yield replace(_rule(table) if kind == "rule" else _limit(table), source=where)
            where = path
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None


def _rule(table: dict[str, Any]) -> Rule:
    _require(table, Rule, "tools", "then")
    then = entries.one_of("then", table.pop("then"), entries.ACTIONS)
    rule: Rule = getattr(entries, then)(**table)
    return rule


def _limit(table: dict[str, Any]) -> Limit:
    _require(table, Limit, "tools", "max")
    return entries.limit(**table)


def _require(table: dict[str, Any], entry: type, *required: str) -> None:
    known = entries.keys_of(entry)
    for key in sorted(table.keys() - known):
        if key in entries.keys_of(Settings):
            raise ConfigError(f"{key} belongs at the top of the file, above the first [[table]].")
        raise ConfigError(f"unknown key {key!r}.{did_you_mean(key, known) or ' Use ' + ', '.join(known) + '.'}")
    for key in required:
        if key not in table:
            raise ConfigError(f"{key} is missing.")
