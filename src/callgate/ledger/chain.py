"""How audit events are hashed. The format is part of the ledger's: changing it breaks every old chain."""

import hashlib
import hmac
import os
from dataclasses import dataclass

from pydantic_core import to_json

from callgate.errors import LedgerError
from callgate.ledger.rows import EventRow


def key_id(link: str) -> str:
    """Which key a hash was made with; empty for none."""
    return link.rpartition(":")[0]


@dataclass(slots=True, eq=False, repr=False)
class Keys:
    current: str
    by_id: dict[str, bytes]

    @classmethod
    def from_environment(cls) -> "Keys":
        current = os.environ.get("CALLGATE_AUDIT_KEY", "")
        keys = [os.fsencode(key) for key in [*os.environ.get("CALLGATE_OLD_AUDIT_KEYS", "").split(), current] if key]
        ids = [hmac.digest(key, b"callgate key id", "sha256")[:4].hex() for key in keys]
        return cls(ids[-1] if current else "", dict(zip(ids, keys, strict=True)))

    def sign(self, event: EventRow, previous: str) -> None:
        """Give `event` its digest and its place after the hash `previous`."""
        if (used := key_id(previous)) and not (self.current and used in self.by_id):
            # Going on without the key would leave a chain that never verifies again.
            raise LedgerError(
                f"The audit log of run {event.run_id} is signed with a key that this process lacks. "
                "Set CALLGATE_AUDIT_KEY to it, or after a rotation add it to CALLGATE_OLD_AUDIT_KEYS."
            )
        if (event.ip, event.arguments, event.reason) != (None, None, None):
            event.salt = os.urandom(16).hex()
            event.digest = content_digest(event)
        event.hash = self.link(event, previous, self.current)

    def link(self, event: EventRow, previous: str, key: str) -> str:
        where = [previous, event.run_id, event.position, event.tenant, event.conversation, event.request_id]
        what = [
            event.kind,
            event.outcome,
            event.user_id,
            event.call_id,
            event.tool,
            event.rule,
            event.approver,
        ]
        # Whole microseconds, so that no database's spelling of a float matters.
        when = [round(event.time * 1e6), None if event.seconds is None else round(event.seconds * 1e6)]
        data = to_json([*where, *what, *when, event.digest])
        if key:
            return f"{key}:{hmac.digest(self.by_id[key], data, 'sha256').hex()}"
        return hashlib.sha256(data).hexdigest()


def content_digest(event: EventRow) -> str:
    """Salted, so that once the salt is purged with the content, guessing the content proves nothing."""
    return hashlib.sha256(to_json([event.salt, event.ip, event.arguments, event.reason])).hexdigest()
