"""How an audit event is hashed into its run's chain."""

import hashlib
import hmac
import os
from dataclasses import dataclass

from pydantic_core import to_json

from callgate.errors import LedgerError
from callgate.ledger.rows import EventRow


def key_id(link: str) -> str:
    """Name the key that a hash was made with. The name is empty for none."""
    return str(link).rpartition(":")[0]


@dataclass(slots=True, eq=False, repr=False)
class ChainKeys:
    """Hashes audit events. How it does so is part of the ledger's format: a change breaks every old chain."""

    current: str
    by_id: dict[str, bytes]

    @classmethod
    def from_environment(cls) -> "ChainKeys":
        current = os.environ.get("CALLGATE_AUDIT_KEY", "")
        keys = [os.fsencode(key) for key in [*os.environ.get("CALLGATE_OLD_AUDIT_KEYS", "").split(), current] if key]
        ids = [hmac.digest(key, b"callgate key id", "sha256")[:4].hex() for key in keys]
        return cls(ids[-1] if current else "", dict(zip(ids, keys, strict=True)))

    def sign(self, event: EventRow, previous: str) -> None:
        """Give `event` its digest and its place after the hash `previous`."""
        self.check_may_follow(previous, event.run_id)
        if (event.ip, event.arguments, event.reason, event.vouches) != (None,) * 4:
            event.salt = event.salt or new_salt()
            event.digest = content_digest(event)
        event.hash = self.link(event, previous, self.current)

    def check_may_follow(self, link: str, run_id: str) -> None:
        """Refuse to add to a run without its key, which would leave a chain that never verifies again."""
        if (used := key_id(link)) and not (self.current and used in self.by_id):
            raise LedgerError(
                f"The audit log of run {run_id} is signed with a key that this process lacks. "
                "Set CALLGATE_AUDIT_KEY to it, or after a rotation add it to CALLGATE_OLD_AUDIT_KEYS."
            )

    def lacks_key_of(self, link: str) -> bool:
        return key_id(link) not in ("", *self.by_id)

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
        added = [event.cause, event.vouches] if event.vouches is not None else [event.cause] if event.cause else []
        return self.hash(to_json([*where, *what, *when, event.digest, *added]), key)

    def hash(self, data: bytes, key: str) -> str:
        if key:
            return f"{key}:{hmac.digest(self.by_id[key], data, 'sha256').hex()}"
        return hashlib.sha256(data).hexdigest()


def new_salt() -> str:
    return os.urandom(16).hex()


def content_digest(event: EventRow) -> str:
    """Digest what a purge erases. The salt is erased too, so that guessing the content afterwards proves nothing."""
    return hashlib.sha256(to_json([event.salt, event.ip, event.arguments, event.reason])).hexdigest()
