"""What `callgate pin` does: show how tools differ from their pins, and accept them in a lock file or a ledger."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from callgate.invisible import visible
from callgate.ledger import Ledger
from callgate.ledger.pins import accept_changes, changed_pins
from callgate.mcp.entry import Entry
from callgate.mcp.lockfile import Lock, read_lock, turn_to_write, write_lock
from callgate.mcp.pin_store import PinStore
from callgate.mcp.pins import INSTRUCTIONS, Definition, difference, label_of
from callgate.mcp.servers import Servers


@dataclass(slots=True)
class Survey:
    tools: int = 0
    changes: list[str] = field(default_factory=list)
    unavailable: dict[str, str] = field(default_factory=dict)


def pin_in_file(entries: list[Entry], path: Path, *, accept: bool) -> Survey:
    """Compare the servers' tools with a lock file. A server that is down or disabled keeps the pins that it had."""
    pins = read_lock(path).pins
    with Servers(entries, PinStore(None)) as servers:
        servers.start(None)
        servers.check()
        found = Survey(unavailable=servers.unavailable)
    for server in servers.members:
        if server.listing:
            found.changes += _changes(server.entry, pins.get(server.entry.name, {}), server.listing.to_pin)
            pins[server.entry.name] = server.listing.to_pin
    found.tools = sum(len(tools.keys() - {INSTRUCTIONS}) for tools in pins.values())
    if accept:
        with turn_to_write(path):
            write_lock(path, Lock(pins, is_reviewed=True))
    return found


def pin_in_ledger(ledger: Ledger, *, accept: bool) -> Survey:
    """Describe the changed tools that gates on this ledger have held back. No server is started."""
    rows = ledger.write_blocking(accept_changes, durable=True) if accept else ledger.read_blocking(changed_pins)
    found = Survey(len(rows))
    for row in rows:
        diff = difference(json.loads(row.pinned), json.loads(row.changed or ""), annotations=True)
        found.changes.append(visible(f"changed: {label_of(row.tool)} of {row.server}") + f"\n{diff}")
    return found


def _changes(entry: Entry, old: dict[str, Definition], new: dict[str, Definition]) -> list[str]:
    changes = [visible(f"gone: {entry.prefix}{label_of(name)}") for name in old if old[name] and name not in new]
    for name, definition in new.items():
        if diff := difference(old.get(name), definition, annotations=entry.trust_annotations):
            heading = visible(f"{'changed' if name in old else 'new'}: {entry.prefix}{label_of(name)}")
            # On a server's first pinning, the lock file itself is the thing to read.
            changes.append(f"{heading}\n{diff}" if old else heading)
    return changes
