"""Which pins are in force, and the pinning of tools that are seen for the first time.

A lock file that `callgate pin` wrote decides alone. Otherwise the ledger decides, since it outlasts a container and
needs no writable folder. The lock file then holds a copy, which is the starting point for a new ledger.
"""

import json
import logging
import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from callgate.errors import ConfigError, LedgerError
from callgate.forks import PerProcess
from callgate.ledger import Ledger
from callgate.ledger.pins import add_pins, pins_of, record_changes
from callgate.ledger.rows import PinRow
from callgate.mcp.entry import Entry
from callgate.mcp.lockfile import Lock, read_lock, stamp_of, turn_to_write, write_lock
from callgate.mcp.pins import INSTRUCTIONS, Definition, ServerPins, differs, label_of

log = logging.getLogger("callgate.mcp")
Definitions = Mapping[str, Definition]
_MAX_BYTES_OF_SERVER = 8_000_000
"""A server that keeps inventing tools must not fill the disk."""


class PinStore:
    """Keeps the pins of one configuration. All methods but `of` block."""

    def __init__(self, path: Path | None, *, is_named: bool = False) -> None:
        self._path, self._is_named = path, is_named
        self._stamp = stamp_of(path) if path else None
        self._lock = read_lock(path) if path else Lock({}, is_reviewed=False)
        self._ledger: Ledger | None = None
        self._first_seen: dict[str, Definitions] = {}
        self._listed: dict[str, tuple[Entry, Definitions]] = {}
        self._unchecked: set[str] = set()
        """The servers whose present tools could not be compared with the ledger."""
        self._mutex = PerProcess(threading.Lock)

    def of(self, server: str) -> ServerPins:
        tools = self._in_force(server)
        instructions = tools.pop(INSTRUCTIONS, None)
        return ServerPins(tools, self._is_reviewed, self._is_reviewed or self._stamp is not None, instructions)

    def see(self, entry: Entry, present: Definitions) -> None:
        """Take note of what a server lists now, and pin the tools that are new."""
        with self._mutex.get():
            self._listed[entry.name] = entry, present
            self._try_to_update(entry.name, is_new_list=True)

    def use_ledger(self, ledger: Ledger) -> None:
        with self._mutex.get():
            self._ledger = ledger
            for server in self._listed:
                self._update(server, is_new_list=True)

    def refresh(self) -> None:
        """Look for what `callgate pin` has accepted. The ledger is read only while a tool is held back."""
        with self._mutex.get():
            self._reread_lock()
            for server, (entry, present) in self._listed.items():
                if server in self._unchecked or (self._ledger and _changed(entry, present, self._in_force(server))):
                    self._try_to_update(server, is_new_list=server in self._unchecked)

    @property
    def _is_reviewed(self) -> bool:
        return self._is_named or self._lock.is_reviewed

    def _in_force(self, server: str) -> dict[str, Definition]:
        first_seen = {} if self._is_reviewed else self._first_seen.get(server, {})
        return {**self._lock.pins.get(server, {}), **first_seen}

    def _try_to_update(self, server: str, *, is_new_list: bool) -> None:
        try:
            self._update(server, is_new_list=is_new_list)
        except LedgerError as error:
            if server not in self._unchecked:
                log.error("MCP server %r: its new tools can't be pinned yet. %s", server, error)
            self._unchecked.add(server)
        else:
            self._unchecked.discard(server)

    def _update(self, server: str, *, is_new_list: bool) -> None:
        if self._is_reviewed:
            return
        entry, present = self._listed[server]
        known = self._in_force(server)
        pins = {**present, **known}
        if len(pins) > len(known) and len(json.dumps(pins)) > _MAX_BYTES_OF_SERVER:
            pins = dict(known)
        if self._ledger:
            pins = _agree_with_ledger(self._ledger, entry, pins, present, is_new_list=is_new_list)
        if self._path and pins != self._lock.pins.get(server, {}) and (is_new_list or pins != known):
            pins = self._copy_to_file(self._path, server, pins)
        if known and (added := [label_of(name) for name in sorted(pins.keys() - known.keys()) if pins[name]]):
            log.warning("MCP server %r has new tools, which are now pinned: %s", server, entry.quote(", ".join(added)))
        self._first_seen[server] = pins

    def _copy_to_file(self, path: Path, server: str, pins: dict[str, Definition]) -> dict[str, Definition]:
        """Return the pins that count. Without a ledger, those that another process has written come first."""
        try:
            with turn_to_write(path):
                lock = read_lock(path)
                in_file = lock.pins.get(server, {})
                pins = in_file | pins if self._ledger else pins | in_file
                if not (lock.is_reviewed or self._is_reviewed) and pins != in_file:
                    write_lock(path, Lock(lock.pins | {server: pins}, is_reviewed=False))
        except ConfigError as error:
            log.info("%s The pins are kept in the ledger alone.", error)
        self._reread_lock()
        return pins

    def _reread_lock(self) -> None:
        """Read the lock file if it has changed. One that vanishes or is spoilt leaves the last pins in force."""
        if self._path is None or (stamp := stamp_of(self._path)) in (None, self._stamp):
            return
        self._stamp = stamp
        try:
            lock = read_lock(self._path)
        except ConfigError as error:
            log.error("%s The earlier pins stay in force.", error)
        else:
            if lock.is_reviewed or not self._lock.is_reviewed:
                self._lock = lock


def _agree_with_ledger(
    ledger: Ledger, entry: Entry, pins: Definitions, present: Definitions, *, is_new_list: bool
) -> dict[str, Definition]:
    """Store the pins that the ledger lacks and the changes that are held back. Return the ledger's pins."""
    rows = ledger.read_blocking(partial(pins_of, server=entry.name))
    if missing := pins.keys() - {row.tool for row in rows}:
        new = [PinRow(entry.name, name, json.dumps(pins[name])) for name in missing]
        rows = ledger.write_blocking(partial(add_pins, server=entry.name, rows=new), durable=True)
    stored = {row.tool: json.loads(row.pinned) for row in rows}
    changed = {name: json.dumps(present[name]) for name in _changed(entry, present, stored)}
    # Processes that are shown different changes must not overwrite each other at every look.
    outdated = [row for row in rows if row.changed != changed.get(row.tool) and (is_new_list or not row.changed)]
    for row in outdated:
        row.changed = changed.get(row.tool)
    if outdated:
        ledger.write_blocking(partial(record_changes, rows=outdated))
    return stored


def _changed(entry: Entry, present: Definitions, pins: Definitions) -> list[str]:
    believed = entry.trust_annotations
    return [name for name in present if name in pins and differs(pins[name], present[name], annotations=believed)]
