"""Calls and runs as the application sees them: snapshots of ledger rows."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from operator import add
from typing import Any, ClassVar

from callgate.gate.outputs import output_of
from callgate.jsontext import dumps, loads
from callgate.ledger.rows import CallRow, RunRow
from callgate.models import Usage
from callgate.models.wire import counts
from callgate.policy import Ask

_STAGES = {
    "validate": ("invalid",),
    "decide": ("proposed", "denied"),
    "approve": ("waiting", "approved", "rejected", "expired"),
    "claim": ("repeat", "skipped"),
    "execute": ("running", "failed", "unknown"),
    "verify": ("no_effect",),
    "record": ("done",),
}
_STAGE_OF = {state: stage for stage, states in _STAGES.items() for state in states}


@dataclass(frozen=True, slots=True)
class Call:
    """One proposal to run a tool, and what became of it."""

    id: str
    tool: str
    arguments: Any = field(repr=False)
    """Validated, with defaults and bound values. For an invalid call, what came."""
    masked_arguments: Any
    """The same, less secrets: the form to show or log."""
    state: str
    reason: str | None
    result: Any = field(repr=False)
    """What the tool returned, as JSON values."""
    output: str = field(repr=False)
    """The text that the model gets."""
    rule: str | None
    """What decided it: a rule's or a limit's name, or a built-in one such as `default` or `untrusted`."""
    run_id: str
    conversation: str = field(repr=False)
    user: str = field(repr=False)
    tenant: str | None = field(repr=False)
    step: int = field(repr=False)
    asks: list[Ask] = field(repr=False)
    """What whoever answers for it must satisfy."""
    approver: str | None = field(repr=False)
    repeats: str | None = field(repr=False)
    """The id of the call that it repeats."""
    untrusted: str | None = field(repr=False)
    """The source of untrusted text that the model had read when it proposed the call."""
    created_at: datetime = field(repr=False)
    expires_at: datetime | None = field(repr=False)
    seconds: float | None = field(repr=False)

    @property
    def stage(self) -> str:
        """The stage at which it stands or stopped."""
        return _STAGE_OF[self.state]

    def as_dict(self) -> dict[str, Any]:
        """The call as JSON values. Its `arguments` are the masked ones."""
        return {
            "id": self.id,
            "tool": self.tool,
            "arguments": self.masked_arguments,
            "state": self.state,
            "stage": self.stage,
            "reason": self.reason,
            "rule": self.rule,
            "result": self.result,
            "output": self.output,
            "run_id": self.run_id,
            "conversation": self.conversation,
            "user": self.user,
            "tenant": self.tenant,
            "step": self.step,
            "asks": [ask._asdict() | {"approvers": list(ask.approvers)} for ask in self.asks],
            "approver": self.approver,
            "repeats": self.repeats,
            "untrusted": self.untrusted,
            "created_at": _iso(self.created_at),
            "expires_at": _iso(self.expires_at) if self.expires_at else None,
            "seconds": self.seconds,
        }


@dataclass(frozen=True, slots=True)
class Run:
    """The work that one user message starts."""

    type: ClassVar[str] = "run"
    """As the last event of a stream."""

    id: str
    status: str
    """`running`, `waiting`, `done`, `stopped` or `failed`."""
    reason: str | None
    text: str = field(repr=False)
    calls: list[Call]
    usage: Usage
    conversation: str
    user: str
    tenant: str | None
    steps: int
    seconds: float
    created_at: datetime = field(repr=False)
    output: Any = field(default=None, repr=False)
    """The final answer as an instance of the `output` type, where one was asked for."""

    @property
    def waiting(self) -> list[Call]:
        return [call for call in self.calls if call.state == "waiting"]

    def as_dict(self) -> dict[str, Any]:
        """The run as JSON values, with masked arguments. A typed answer is in `text`, as JSON."""
        return {
            "id": self.id,
            "status": self.status,
            "reason": self.reason,
            "text": self.text,
            "calls": [call.as_dict() for call in self.calls],
            "waiting": [call.as_dict() for call in self.waiting],
            "usage": asdict(self.usage) | {"total_tokens": self.usage.total_tokens},
            "conversation": self.conversation,
            "user": self.user,
            "tenant": self.tenant,
            "steps": self.steps,
            "seconds": self.seconds,
            "created_at": _iso(self.created_at),
        }


def asks_of(call: CallRow) -> list[Ask]:
    return [Ask(*ask) for ask in loads(call.asks)] if call.asks else []


def usage_of(stored: str | None) -> Usage:
    return Usage(*loads(stored)) if stored else Usage()


def plus_usage(stored: str | None, usage: Usage) -> str:
    """The stored form of the sum."""
    return dumps([*map(add, loads(stored), counts(usage))] if stored else counts(usage))


def call_view(row: CallRow) -> Call:
    arguments = _load(row.arguments or row.given)
    return Call(
        id=row.id,
        tool=row.tool,
        arguments=arguments,
        masked_arguments=_load(row.masked) if row.masked or not row.arguments else arguments,
        state=row.state,
        reason=row.reason,
        result=_load(row.result),
        output=output_of(row),
        rule=row.rule,
        run_id=row.run_id,
        conversation=row.conversation,
        user=row.user_id,
        tenant=row.tenant or None,
        step=row.step,
        asks=asks_of(row),
        approver=row.approver,
        repeats=row.repeats,
        untrusted=row.untrusted,
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        expires_at=datetime.fromtimestamp(row.expires_at, UTC) if row.expires_at else None,
        seconds=row.seconds,
    )


def run_view(row: RunRow, calls: Iterable[CallRow]) -> Run:
    return Run(
        id=row.id,
        status=row.status,
        reason=row.reason,
        text=row.text or "",
        calls=[call_view(call) for call in calls],
        usage=usage_of(row.usage),
        conversation=row.conversation,
        user=row.user_id,
        tenant=row.tenant or None,
        steps=row.steps,
        seconds=row.seconds,
        created_at=datetime.fromtimestamp(row.created_at, UTC),
    )


def _load(text: str | None) -> Any:
    return loads(text) if text else None


def _iso(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds")
