"""What `callgate pin` does: compare the servers' definitions with the lock file, and write it anew."""

from dataclasses import dataclass, field
from pathlib import Path

from callgate.mcp.config import Source, read_config
from callgate.mcp.pins import Definition, Pins, difference, read_pins, visible
from callgate.mcp.servers import Servers


@dataclass(slots=True)
class Survey:
    pins: Pins
    """The lock as it would be. A server that is down or disabled keeps what it had."""
    changes: list[str] = field(default_factory=list)
    unavailable: dict[str, str] = field(default_factory=dict)


def survey(config: Source, lock: Path) -> Survey:
    entries = read_config(config)
    found = Survey(read_pins(lock) if lock.exists() else {})
    with Servers(entries, None) as servers:
        servers.start(None)
        servers.check()
        found.unavailable = servers.unavailable
    for server in servers.members:
        if server.listing:
            entry, present = server.entry, server.listing.sound
            found.changes += _changes(entry.prefix, found.pins.get(entry.name, {}), present, entry.trust_annotations)
            found.pins[entry.name] = present
    return found


def _changes(prefix: str, old: dict[str, Definition], new: dict[str, Definition], annotations: bool) -> list[str]:
    changes = [visible(f"gone: {prefix}{name}") for name in old if name not in new]
    for name, definition in new.items():
        if diff := difference(old.get(name), definition, annotations=annotations):
            heading = visible(f"{'changed' if name in old else 'new'}: {prefix}{name}")
            # On a server's first pinning, the lock file itself is the thing to read.
            changes.append(f"{heading}\n{diff}" if old else heading)
    return changes
