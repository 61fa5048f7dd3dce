"""One conversation, opened in a transaction under its user's lock. Every change to it goes through here."""

from typing import Any

from callgate.errors import Conflict, NotFound, NotPermitted
from callgate.jsontext import dumps, loads, storable
from callgate.ledger.chain import Keys
from callgate.ledger.queries import COUNTED, OPEN
from callgate.ledger.rows import CallRow, ConversationRow, EventRow, MessageRow, RunRow, UserRow
from callgate.ledger.transaction import Transaction
from callgate.user import User

_HERE = "WHERE tenant = ? AND conversation = ?"


class Book:
    """A row is loaded once, so every reader in the transaction sees each change to it."""

    def __init__(self, tx: Transaction, keys: Keys, tenant: str, user_id: str, conversation: str) -> None:
        self.tx = tx
        self._keys = keys
        self._here = tenant, conversation
        self._runs: dict[str, RunRow] = {}
        self._calls: dict[str, CallRow] = {}
        self._origins: dict[str, tuple[str, str | None]] = {}
        self.user = self._lock_user(tenant, user_id)
        self.conversation = self._open_conversation(tenant, user_id, conversation)

    @property
    def now(self) -> float:
        return self.tx.now

    def close(self) -> None:
        """Write what changed in the user, the conversation and its runs. Calls are saved as they move."""
        self.tx.save(self.user)
        self.tx.save(self.conversation)
        for run in self._runs.values():
            self.tx.save(run)

    def find_run(self, run_id: str) -> RunRow | None:
        if run := self._runs.get(run_id):
            return run
        if run := self.tx.get(RunRow, run_id):
            if (run.tenant, run.conversation) != self._here:
                raise Conflict(f"The run id {run_id!r} is taken by another user or conversation. Use a new one.")
            self._runs[run_id] = run
        return run

    def run(self, run_id: str) -> RunRow:
        if run := self.find_run(run_id):
            return run
        raise NotFound(f"There is no run {run_id!r}.")

    def run_ended_by(self, reply_digest: str) -> RunRow | None:
        """The run of an application's own loop whose answer this reply was."""
        run_id = self.tx.value("SELECT id FROM callgate_runs WHERE door = 'loop' AND message_digest = ?", reply_digest)
        return self.run(run_id) if run_id else None

    def add_run(self, run_id: str, user: User, door: str) -> RunRow:
        run = RunRow(run_id, *self._here, user.id, dumps(user.as_dict()), door, self.now, self.now)
        self._runs[run_id] = run
        self.act_as(run_id, user)
        return run

    def act_as(self, run_id: str, user: User) -> None:
        """Record this transaction's events of the run under the user's present request id and address."""
        self._origins[run_id] = _origin(run_id, user.attributes)

    def find_call(self, call_id: str) -> CallRow | None:
        if call := self._calls.get(call_id) or self.tx.get(CallRow, call_id):
            self._calls[call_id] = call
        return call

    def call(self, call_id: str) -> CallRow:
        if call := self.find_call(call_id):
            return call
        raise NotFound(f"There is no call {call_id!r}.")

    def add_call(self, run: RunRow, call_id: str, tool: str) -> CallRow:
        """A proposed call. It is stored by the next `save_call`, in whatever state it has reached by then."""
        call = CallRow(call_id, run.id, run.calls, run.steps, *self._here, run.user_id, tool, self.now)
        run.calls += 1
        self._calls[call_id] = call
        return call

    def save_call(self, call: CallRow) -> None:
        self.tx.save(call, "state")

    def calls_of(self, run: RunRow, step: int | None = None) -> list[CallRow]:
        if step is None:
            return self._load("WHERE run_id = ? ORDER BY position", run.id)
        return self._load("WHERE run_id = ? AND step = ? ORDER BY position", run.id, step)

    def open_calls(self) -> list[CallRow]:
        found = self._load(f"{_HERE} AND {OPEN}", *self._here)
        return sorted(found, key=lambda call: (call.created_at, call.position))

    def same_in_run(self, call: CallRow) -> list[CallRow]:
        where = "WHERE run_id = ? AND fingerprint = ? AND id <> ? ORDER BY position"
        return self._load(where, call.run_id, call.fingerprint, call.id)

    def holder_of(self, business_key: str) -> CallRow | None:
        """The call, maybe another user's, that has used this key. It is not ours to change."""
        return self.tx.row(CallRow, "WHERE business_key = ? AND state IN ('running', 'unknown', 'done')", business_key)

    def has_provider_id(self, provider_id: str) -> bool:
        return bool(
            self.tx.value(f"SELECT 1 FROM callgate_calls {_HERE} AND provider_id = ?", *self._here, provider_id)
        )

    def counted(self, columns: str, call: CallRow, per: str, since: float) -> list[Any]:
        """`columns` of the calls that count against a limit on `call`."""
        scope, values = {
            "run": ("run_id = ?", [call.run_id]),
            "conversation": ("tenant = ? AND conversation = ?", self._here),
            "user": ("tenant = ? AND user_id = ?", [call.tenant, call.user_id]),
            "tenant": ("tenant = ?", [call.tenant]),
            "all": ("1 = 1", []),
        }[per]
        # For a run or a conversation, `|| ''` steers the planner off the index that spans all of a tool's calls.
        tool = "tool || ''" if per in ("run", "conversation") else "tool"
        sql = f"SELECT {columns} FROM callgate_calls WHERE {scope} AND {tool} = ? AND started_at > ? AND {COUNTED}"
        return self.tx.tuples(sql, *values, call.tool, since)

    def messages(self, start: int) -> list[MessageRow]:
        return self.tx.rows(MessageRow, f"{_HERE} AND position >= ? ORDER BY position", *self._here, start)

    def request_of(self, run_id: str) -> list[MessageRow]:
        """The user's message that began a run, and the note that went with it, if any."""
        first = self.tx.row(MessageRow, f"{_HERE} AND run_id = ? AND role = 'user'", *self._here, run_id)
        if first is None:
            return []
        where = f"{_HERE} AND position = ? AND run_id = ? AND role = 'note'"
        return [first, *self.tx.rows(MessageRow, where, *self._here, first.position + 1, run_id)]

    def last_message(self) -> MessageRow | None:
        return self.tx.row(MessageRow, f"{_HERE} ORDER BY position DESC LIMIT 1", *self._here)

    def record(self, run: RunRow, kind: str, outcome: str, **details: Any) -> EventRow:
        """Append an audit event to the run's chain."""
        if run.id not in self._origins:
            self._origins[run.id] = _origin(run.id, loads(run.actor))
        request_id, ip = self._origins[run.id]
        event = EventRow(
            None,
            run.id,
            run.events,
            self.now,
            kind,
            outcome,
            request_id,
            *self._here,
            run.user_id,
            ip=ip,
            **details,
        )
        self._keys.sign(event, run.head)
        run.events, run.head, run.updated_at = run.events + 1, event.hash, event.time
        self.tx.append(event)
        self.tx.events.append(event)
        return event

    def _load(self, where: str, *values: Any) -> list[CallRow]:
        return [self._calls.setdefault(call.id, call) for call in self.tx.rows(CallRow, where, *values)]

    def _lock_user(self, tenant: str, user_id: str) -> UserRow:
        while not (user := self.tx.get(UserRow, tenant, user_id, lock=True)):
            user = UserRow(tenant, user_id, started=0, recent="", alerted=0, blocked_until=None)
            if self.tx.insert(user, unless_taken=True):  # A new row is ours until we commit.
                break
        return user

    def _open_conversation(self, tenant: str, user_id: str, name: str) -> ConversationRow:
        while not (conversation := self.tx.get(ConversationRow, tenant, name)):
            conversation = ConversationRow(tenant, name, user_id, self.now)
            if self.tx.insert(conversation, unless_taken=True):
                break
        if conversation.user_id != user_id:
            raise NotPermitted(f"The conversation {name!r} belongs to another user.")
        return conversation

    def add_messages(self, messages: list[MessageRow]) -> list[MessageRow]:
        for message in messages:
            message.created_at = self.now
            self.tx.append(message)
        return messages


def _origin(run_id: str, attributes: dict[str, Any]) -> tuple[str, str | None]:
    request_id, ip = attributes.get("request_id"), attributes.get("ip")
    return storable(str(request_id))[:200] if request_id else run_id, None if ip is None else storable(str(ip))[:200]
