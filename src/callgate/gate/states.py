"""The lives of a call and of a run. Every change of a state or a status is checked against these tables."""

from enum import StrEnum, auto

from callgate.ledger.rows import CallRow, EventRow


class State(StrEnum):
    """Where a call stands."""

    PROPOSED = auto()
    WAITING = auto()
    APPROVED = auto()
    RUNNING = auto()
    DEFERRED = auto()
    UNKNOWN = auto()
    INVALID = auto()
    DENIED = auto()
    REPEAT = auto()
    SKIPPED = auto()
    REJECTED = auto()
    REPLACED = auto()
    EXPIRED = auto()
    DONE = auto()
    FAILED = auto()
    NO_EFFECT = auto()


MOVES: dict[str, tuple[State, ...]] = {
    State.PROPOSED: (State.INVALID, State.DENIED, State.WAITING, State.RUNNING, State.REPEAT, State.SKIPPED),
    State.WAITING: (State.APPROVED, State.REJECTED, State.REPLACED, State.EXPIRED, State.SKIPPED),
    State.APPROVED: (State.RUNNING, State.DENIED, State.WAITING, State.EXPIRED, State.SKIPPED),
    State.RUNNING: (State.DONE, State.FAILED, State.NO_EFFECT, State.UNKNOWN, State.DEFERRED),
    State.DEFERRED: (State.DONE, State.FAILED, State.NO_EFFECT, State.UNKNOWN),
    State.UNKNOWN: (State.DONE, State.FAILED, State.RUNNING),
    State.FAILED: (State.DONE,),  # Only when a write that a person resolved as not having happened returns.
}

UNSTARTED = (State.PROPOSED, State.WAITING, State.APPROVED)
UNDER_WAY = (State.RUNNING, State.DEFERRED)
OPEN = (*UNSTARTED, *UNDER_WAY, State.UNKNOWN)
"""A call in any other state has ended."""
PENDING = (State.WAITING, State.UNKNOWN)
"""A person has to look at a call in one of these states."""
FAULTS = (State.INVALID, State.DENIED, State.REJECTED, State.FAILED, State.NO_EFFECT, State.UNKNOWN)
"""A call in one of these states has failed or was refused, which counts toward its user's alert."""


class Cause(StrEnum):
    """Why a call moved. Code branches on this, and never on `rule`, which is a label that users choose."""

    ARGUMENTS = auto()  # The tool's name or its arguments are invalid.
    RULE = auto()  # The policy's rules, or the gate's defaults, allow, ask or deny.
    LIMIT = auto()
    FACTS = auto()  # The tool's `facts` raised `ToolError`, or failed.
    DEPS_FACTORY = auto()  # The gate's `deps_factory` could not be entered.
    EXCLUSIVE = auto()  # Another call holds the values that the tool's `exclusive` names.
    BLOCKED = auto()  # The user is blocked after an alert.
    HALTED = auto()  # The provider has stopped the conversation.
    CHANGED = auto()  # The tool, an argument or a fact is no longer what it was when the call was made or approved.
    LOAD_USER = auto()  # `load_user` no longer finds the user.
    REPEAT = auto()
    KEY = auto()  # Another user, or a call with other arguments, has taken the business key.
    APPROVAL = auto()  # The call asks again for an approved one, which runs in its place.
    BREAKER = auto()
    PAUSED = auto()
    BUDGET = auto()
    TOOL_CHOICE = auto()
    REPLY = auto()  # The reply was cut off or refused.
    EARLIER_WRITE = auto()  # A write before it in its reply needed a person's approval, and did not run.
    CANCELLED = auto()
    ANSWER = auto()  # A person approved, rejected or changed it.
    EXPIRY = auto()
    TOOL = auto()  # The tool returned, raised or timed out.
    VERIFY = auto()
    INTERRUPTED = auto()
    LEASE = auto()  # The lease of the process that ran it has expired.
    COMPLETION = auto()  # An outside system said how it ended, with `complete` or `fail`.
    OVERDUE = auto()  # It was deferred, and no completion came in time.
    IDEMPOTENT = auto()  # An unknown write is tried again with the same idempotency key.
    RESOLVED = auto()  # A person said what became of an unknown call.
    LATE_SUCCESS = auto()  # It returned after a person had resolved it as not having happened.


def cause_of(event: EventRow) -> str | None:
    """Return why a call moved. An event of ledger format 1 has callgate's own causes as its `rule`."""
    return event.cause or event.rule


def is_error(call: CallRow) -> bool:
    """Tell whether the model gets this call's output marked as an error."""
    return call.state in (*FAULTS, State.EXPIRED, State.SKIPPED) or call.cause == Cause.KEY


class Door(StrEnum):
    """The way by which a run's calls reach the gate."""

    AGENT = auto()
    LOOP = auto()  # `Gate.handle`
    CALL = auto()  # `Gate.call`, and the adapters


class Status(StrEnum):
    """Where a run stands."""

    RUNNING = auto()
    WAITING = auto()
    DEFERRED = auto()
    DONE = auto()
    STOPPED = auto()
    FAILED = auto()


SUSPENDED = (Status.WAITING, Status.DEFERRED)
"""An agent's run with one of these has no owner, and goes on once its calls are answered."""
RUN_MOVES: dict[str, tuple[Status, ...]] = {
    Status.RUNNING: (*SUSPENDED, Status.DONE, Status.STOPPED, Status.FAILED),
    Status.WAITING: (Status.RUNNING, Status.DEFERRED, Status.DONE, Status.STOPPED),
    Status.DEFERRED: (Status.RUNNING, Status.WAITING, Status.DONE, Status.STOPPED),
    Status.FAILED: (Status.RUNNING, Status.STOPPED),
    Status.DONE: (Status.RUNNING, *SUSPENDED),  # Only a run with no agent, when another call joins it.
}
